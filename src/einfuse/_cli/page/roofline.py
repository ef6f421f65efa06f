"""Each kernel's rate against its operations a byte, under the limits that were measured on this machine."""

import math
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from einfuse._cli.page.graph import operators
from einfuse._cli.page.markup import Chart, add, link_to_kernel
from einfuse._cli.subject import Report
from einfuse._cli.terminal import amount, duration


class _Decades:
    """A logarithmic axis over the whole powers of ten that enclose some values."""

    def __init__(self, values: Iterable[float]) -> None:
        powers = list(map(math.log10, values))
        self.powers = range(math.floor(min(powers)), math.floor(max(powers)) + 2)

    def share(self, value: float) -> float:
        return (math.log10(value) - self.powers[0]) / (len(self.powers) - 1)


def draw(parent: Element, kernels: Sequence[Report], peak: float, bandwidths: Mapping[int, float]) -> None:
    counted = [kernel for kernel in kernels if kernel["flops"] and kernel["bytes"] and kernel["seconds"]]
    if not counted:
        add(parent, "p", "No kernel does floating-point arithmetic.")
        return
    points = [(kernel["flops"] / kernel["bytes"], kernel["flops"] / kernel["seconds"]) for kernel in counted]
    slopes = {size: bandwidths[size] for size in (min(bandwidths), max(bandwidths))}
    across = _Decades([*(x for x, _ in points), *(peak / rate for rate in slopes.values())])
    leftmost = 10.0 ** across.powers[0]
    up = _Decades([*(y for _, y in points), peak, *(leftmost * rate for rate in slopes.values())])
    chart = Chart.make(parent, "Roofline", "operations a byte")
    for power in across.powers:
        chart.x_tick(across.share(10.0**power), f"{10.0**power:g}")
    for power in up.powers:
        chart.y_tick(up.share(10.0**power), amount(10.0**power, "FLOP/s").replace(".0", ""))
    for rate in slopes.values():
        ridge = across.share(peak / rate), up.share(peak)
        chart.line((0, up.share(leftmost * rate)), ridge, "roof")
        chart.line(ridge, (1, ridge[1]), "roof")
    longest = max(kernel["seconds"] for kernel in counted)
    for kernel, (x, y) in sorted(zip(counted, points, strict=True), key=lambda pair: -pair[0]["seconds"]):
        tooltip = f"{kernel['kernel']} {operators(kernel)}: {duration(kernel['seconds'])}, {amount(y, 'FLOP/s')}"
        radius = 2 + 6 * math.sqrt(kernel["seconds"] / longest)
        link = link_to_kernel(chart.svg, kernel["kernel"], tooltip)
        add(link, "circle", cx=chart.x(across.share(x)), cy=chart.y(up.share(y)), r=radius, class_="point")
    rates = " and ".join(f"{amount(rate, 'B/s')} over {amount(size, 'B')}" for size, rate in slopes.items())
    add(parent, "p", f"Larger dots take longer. The roof is {amount(peak, 'FLOP/s')}, and its slope {rates}.")
