"""All that a run needs to know of a plan, as places on a tape."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from einfuse._base.limits import ALIGNMENT
from einfuse._expr.guard import Guard
from einfuse._expr.index import LARGEST_SIZE, ONE, ZERO, Index, Var, maximum, minimum, product, round_up
from einfuse._runtime import arena
from einfuse._runtime.export.tape import Operation, Step, Tape
from einfuse._runtime.plan import Call, Plan


@dataclass(frozen=True)
class Layout:
    """The first `checked_steps` of the tape give the `guards`, which must not be negative, and the `shapes`."""

    steps: list[Step]
    checked_steps: int
    guards: list[tuple[int, str]]  # each with its complaint
    shapes: list[list[int]]  # of the inputs and then the outputs
    offsets: list[int]
    arena_bytes: int
    scratch_bytes: int
    cycles: int
    phases: list[list[tuple[Call, int, int]]]  # each call with its tasks and its cycles


def lay_out(plan: Plan, usual: Mapping[Var, int]) -> Layout:
    """It is right at all sizes, and the arena is as small as Python's at the `usual` ones."""
    tape, ports = Tape(plan.sizes), (*plan.feeds, *plan.results)
    guards = [Guard(size.index, f"size {size} is negative") for size in plan.sizes] + list(plan.guards)
    guards += [
        Guard(LARGEST_SIZE - product(port.shape) * port.dtype.bytes, f"{port.name!r} would be too large for memory")
        for port in ports
    ]
    checks = [(tape.index(guard.nonneg), guard.filled(map(str, guard.shown))) for guard in guards]
    shapes = [[tape.index(extent) for extent in port.shape] for port in ports]
    checked_steps = len(tape.steps)

    offsets, arena_bytes = _arena(plan, usual, tape)
    calls = sorted(plan.calls, key=lambda call: (call.phase, -call.cycles.evaluate(usual.__getitem__)))
    phases = [
        [(call, tape.index(call.tasks), tape.index(call.cycles)) for call in phase]
        for _, phase in itertools.groupby(calls, lambda call: call.phase)
    ]

    def if_launched(call: Call, value: Index) -> int:
        return tape.apply(Operation.MULTIPLY, map(tape.index, (minimum(maximum(call.tasks, ZERO), ONE), value)))

    scratch = tape.apply(Operation.MAX, [tape.number(0), *(if_launched(x, x.scratch_bytes) for x in calls)])
    scratch = tape.apply(Operation.ADD, [scratch, tape.number(2 * ALIGNMENT)])
    cycles = tape.apply(Operation.ADD, [tape.number(0), *(if_launched(x, x.cycles) for x in calls)])
    return Layout(list(tape.steps), checked_steps, checks, shapes, offsets, arena_bytes, scratch, cycles, phases)


def _arena(plan: Plan, usual: Mapping[Var, int], tape: Tape) -> tuple[list[int], int]:
    """Temporaries keep the order that they have at the usual sizes. Each rests on those below it in its lifetime."""
    sizes = [round_up(maximum(temporary.bytes, ZERO), ALIGNMENT) for temporary in plan.temporaries]
    usual_sizes = [size.evaluate(usual.__getitem__) for size in sizes]
    usual_offsets, _ = arena.pack(plan.temporaries, usual_sizes)
    offsets, floor = [0] * len(sizes), tape.number(0)
    tops: dict[int, int] = {}  # of each phase
    for place in sorted(range(len(sizes)), key=lambda place: (not usual_sizes[place], usual_offsets[place])):
        life = range(plan.temporaries[place].first, plan.temporaries[place].last + 1)
        offsets[place] = tape.apply(Operation.MAX, sorted({tops.get(phase, floor) for phase in life}))
        tops |= dict.fromkeys(life, tape.apply(Operation.ADD, [offsets[place], tape.index(sizes[place])]))
    return offsets, tape.apply(Operation.MAX, sorted({floor, *tops.values()}))
