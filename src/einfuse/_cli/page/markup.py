"""The page is built as a tree, never pasted together, so a name from a model cannot become markup."""

from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from einfuse._cli.terminal import plain_lines


def add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    """In an attribute's name `_` stands for `-`, except at the end, where it is dropped."""
    child = SubElement(parent, tag)
    for name, value in attributes.items():
        child.set(name.rstrip("_").replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value))
    child.text = plain_lines(text)
    return child


def drawing(parent: Element, label: str, width: int, height: int) -> Element:
    return add(parent, "svg", viewBox=f"0 0 {width} {height}", aria_label=label)


def link_to_kernel(parent: Element, number: int, tooltip: str) -> Element:
    link = add(parent, "a", href=f"#kernel-{number}")
    add(link, "title", tooltip)
    return link


class Chart(NamedTuple):
    """A drawing with room for axes. `x` and `y` turn shares of its plotting area, from 0 to 1, into coordinates."""

    svg: Element

    @staticmethod
    def make(parent: Element, label: str, x_label: str) -> "Chart":
        chart = Chart(drawing(parent, label, 480, 290))
        add(chart.svg, "text", x_label, x=chart.x(0.5), y=285, class_="middle")
        return chart

    @staticmethod
    def x(share: float) -> float:
        return 78.0 + 388 * share

    @staticmethod
    def y(share: float) -> float:
        return 250.0 - 240 * share

    def line(self, start: tuple[float, float], end: tuple[float, float], kind: str) -> None:
        add(
            self.svg,
            "line",
            x1=self.x(start[0]),
            y1=self.y(start[1]),
            x2=self.x(end[0]),
            y2=self.y(end[1]),
            class_=kind,
        )

    def x_tick(self, share: float, label: str) -> None:
        self.line((share, 0), (share, 1), "grid")
        add(self.svg, "text", label, x=self.x(share), y=self.y(0) + 15, class_="middle")

    def y_tick(self, share: float, label: str) -> None:
        self.line((0, share), (1, share), "grid")
        add(self.svg, "text", label, x=self.x(0) - 6, y=self.y(share) + 4, class_="end")
