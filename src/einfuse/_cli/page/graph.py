"""The fused graph: a row for each kernel, in the order of a run, and an arc for each tensor that passes between two."""

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from einfuse._cli.page.markup import add, drawing, link_to_kernel
from einfuse._cli.subject import Report, Subject

_WIDTH, _ROW, _SPINE = 360, 20, 64
_LONGEST_LABEL = 44


def edges(subject: Subject) -> Iterator[tuple[int, int]]:
    """Each writer and reader of a buffer, by their kernel numbers. The parts of a host program share no buffers."""
    places = {number: place for place, number in enumerate(subject.launched)}
    for first, plan, sized, _ in subject._launches:
        writers: dict[int, int] = {}
        for work in sorted(sized.works, key=lambda work: work.phase):
            call, place = plan.calls[work.call], places[first + work.call]
            yield from ((writers[slot], place) for slot in call.slots if slot in writers)
            writers |= dict.fromkeys(call.written, place)


def operators(kernel: Report) -> str:
    """The first word of each of its nodes, which for a model is the operator."""
    return " ".join(dict.fromkeys(node.partition(" ")[0] for node in kernel["nodes"]))


def draw(parent: Element, kernels: Sequence[Report], arcs: set[tuple[int, int]], weight: str) -> None:
    svg = drawing(parent, "The fused graph", _WIDTH, _ROW * len(kernels) + 4)
    for writer, reader in sorted(arcs):
        top, bottom = (_ROW * (place + 0.5) for place in (writer, reader))
        reach = _SPINE - min(16 * math.sqrt(abs(reader - writer) - 1), 1.25 * _SPINE)
        path = f"M{_SPINE} {top}C{reach:.1f} {top} {reach:.1f} {bottom} {_SPINE} {bottom}"
        add(svg, "path", d=path, class_="edge", data_ends=f"{writer} {reader}")
    most = max(kernel[weight] for kernel in kernels) or 1
    for place, kernel in enumerate(kernels):
        link, y = link_to_kernel(svg, place, "\n".join(kernel["nodes"])), _ROW * (place + 0.5)
        length = (_WIDTH - _SPINE - 10) * kernel[weight] / most
        add(link, "rect", x=_SPINE + 10, y=y - 8, width=length, height=16, rx=2, class_="bar")
        add(link, "circle", cx=_SPINE, cy=y, r=4, class_="node")
        label = f"{place} {operators(kernel)}"
        add(link, "text", label[:_LONGEST_LABEL] + "…" * (len(label) > _LONGEST_LABEL), x=_SPINE + 14, y=y + 4)
