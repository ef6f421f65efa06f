"""Where each temporary lies in the arena, and from which phase to which."""

from xml.etree.ElementTree import Element

from einfuse._cli.page.markup import Chart, add
from einfuse._cli.terminal import amount, counted
from einfuse._runtime.plan import Plan
from einfuse._runtime.sizing import Sized

_TICKS = 4


def draw(parent: Element, plan: Plan, sized: Sized) -> None:
    if not sized.arena_bytes:
        add(parent, "p", "No tensor passes through the arena.")
        return
    chart, phases = Chart.make(parent, "The arena", "phase"), 1 + max(call.phase for call in plan.calls)
    for tick in range(_TICKS + 1):
        chart.y_tick(tick / _TICKS, amount(sized.arena_bytes * tick / _TICKS, "B"))
    for phase in range(0, phases, -(-phases // (2 * _TICKS))):
        chart.x_tick((phase + 0.5) / phases, str(phase))
    sizes = sized.temporary_bytes
    for temporary, size, offset in zip(plan.temporaries, sizes, sized.offsets, strict=True):
        if size:
            left, right = chart.x(temporary.first / phases), chart.x((temporary.last + 1) / phases)
            top, bottom = (chart.y(place / sized.arena_bytes) for place in (offset + size, offset))
            box = add(chart.svg, "rect", x=left, y=top, width=right - left, height=bottom - top, class_="buffer")
            add(box, "title", f"{amount(size, 'B')}, from phase {temporary.first} to {temporary.last}")
    held = f"{counted(sum(map(bool, sizes)), 'tensor')} of {amount(sum(sizes), 'B')} in all"
    add(parent, "p", f"{amount(sized.arena_bytes, 'B')} hold {held}.")
