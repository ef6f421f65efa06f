"""Cuts a program at its measures, branches and loops into plain programs, and the host's steps between them.

Work is done in rounds: one launch, then every branch, loop and measure that it makes possible. A launch computes only
what its round needs, so as much as possible is fused in the last.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from einfuse._backends.registry import backend_for
from einfuse._base.dtypes import Array
from einfuse._base.errors import UnsupportedError
from einfuse._base.limits import ALIGNMENT
from einfuse._build import pipeline
from einfuse._build.settings import Settings
from einfuse._build.workers import shared_workers
from einfuse._expr.guard import Guard
from einfuse._expr.index import Size
from einfuse._expr.scalar import Read
from einfuse._host.ir import Body, Check, Draw, DropAxes, HostProgram, If, LaunchPlan, MakeRoom, ReadSize, Repeat, Step
from einfuse._host.lower import with_driver
from einfuse._rewrite.state import appending_pairs, grow_in_place, with_fixed_extents
from einfuse._runtime.memory import allocate
from einfuse._runtime.plan import Plan, Port
from einfuse._tensor.control import (
    Control,
    Key,
    Outcome,
    Rebuilder,
    Recurrence,
    Room,
    comes_from_host,
    sizes_in,
    sizes_used,
)
from einfuse._tensor.ir import Input, Output, Program, Reserve, Scatter, Stage, Tensor, ancestors


def build(
    program: Program,
    settings: Settings,
    build_plain: Callable[[Program, Settings], tuple[Plan, Array]] | None = None,
) -> tuple[HostProgram, Array]:
    """The host program, with its driver, and the weights."""
    build_plain = build_plain or pipeline.build
    grows_state = backend_for(settings.target).grows_state
    if settings.state and not grows_state:
        raise UnsupportedError("state grows in place only on a CPU")
    if settings.finds_state and grows_state:
        settings = replace(settings, state=appending_pairs(with_fixed_extents(program)))
    program = with_fixed_extents(program) if settings.state else program
    main, pieces = _split(program, settings)
    with shared_workers():
        built = [build_plain(piece, settings) for piece in pieces]
    starts = list(itertools.accumulate((-(-x.size // ALIGNMENT) * ALIGNMENT for _, x in built), initial=0))
    size, plans = starts.pop(), tuple(plan for plan, _ in built)
    weights = built[0][1] if len(built) == 1 else allocate(size)
    for start in reversed(starts if len(built) > 1 else []):
        block = built.pop()[1]
        np.copyto(weights[start : start + block.size], block)
    measured = {measure.size for measure in program.measures}
    guards = tuple(guard for guard in program.guards if measured.isdisjoint(sizes_in([guard.nonneg, *guard.shown])))
    ports = tuple(Port(x.name, x.dtype, x.shape) for x in program.inputs), _ports(program.outputs)
    state = tuple(settings.state.items())
    target = settings.target.using({unit for plan in plans for code in plan.codes for unit in code.units})
    whole = HostProgram(target, settings.threads, *ports, guards, plans, tuple(starts), main, state)
    return with_driver(whole), weights


def plain_programs(program: Program, settings: Settings) -> list[Program]:
    """The programs that the other passes are given."""
    return _split(program, settings)[1]


def _split(program: Program, settings: Settings) -> tuple[Body, list[Program]]:
    """The host's steps, and the programs that they launch."""
    if backend_for(settings.target).grows_state:
        program = grow_in_place(program, settings.state)
    feeds, splitter = tuple(range(len(program.inputs))), _Splitter(len(program.inputs))
    if program.measures or any(isinstance(tensor, Key | Room | Control) for tensor in program.tensors):
        return splitter.body(program, feeds, ()), splitter.pieces
    results = splitter.fresh(len(program.outputs))
    return Body((LaunchPlan(0, feeds, results),), results), [program]


def _ports(outputs: Sequence[Output]) -> tuple[Port, ...]:
    return tuple(Port(output.name, output.tensor.dtype, output.shape) for output in outputs)


@dataclass
class _Round:
    """Its launch reads `given` and stores `kept`; `controls` run after it."""

    guards: list[Guard] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    kept: dict[Tensor, None] = field(default_factory=dict)
    given: list[Tensor] = field(default_factory=list)


def _levels(program: Program) -> dict[Tensor | Size, int]:
    """The first round that can use each tensor and measured size."""
    levels: dict[Tensor | Size, int] = {}

    def visit(root: Tensor) -> int:
        for tensor in ancestors([root], levels.__contains__):
            if isinstance(tensor, Outcome):
                levels[tensor] = levels[tensor.control] + 1
            elif tensor not in levels:
                needs: list[Tensor | Size] = [*tensor.operands, *sizes_used(tensor)]
                levels[tensor] = max((levels.get(need, 0) for need in needs), default=0)
        return levels[root]

    for measure in program.measures:
        levels[measure.size] = visit(measure.tensor) + (measure.axis is None)
    for output in program.outputs:
        visit(output.tensor)
    return levels


def _is_view(tensor: Tensor) -> bool:
    return (
        isinstance(tensor, Stage)
        and tensor.reducer is None
        and isinstance(tensor.body, Read)
        and len(tensor.reads) == 1
    )


def _rounds(program: Program, levels: Mapping[Tensor | Size, int]) -> list[_Round]:
    rounds = [_Round() for _ in range(max(levels.values(), default=0) + 1)]
    for guard in program.guards:
        needs = sizes_in([guard.nonneg, *guard.shown])
        rounds[max((levels.get(size, 0) for size in needs), default=0)].guards.append(guard)
    for measure in program.measures:
        if measure.axis is None:
            rounds[levels[measure.tensor]].kept[measure.tensor] = None
    rounds[-1].kept |= dict.fromkeys(x.tensor for x in program.outputs if not comes_from_host(x.tensor))
    fed: set[Tensor] = set()
    for tensor in program.tensors:
        if comes_from_host(tensor) or not fed.isdisjoint(tensor.operands):
            fed.add(tensor)
        if isinstance(tensor, Control):
            rounds[levels[tensor]].controls.append(tensor)
            rounds[levels[tensor]].kept |= dict.fromkeys(x for x in tensor.operands if not comes_from_host(x))
    makers: dict[Tensor, _Round] = {}

    def is_given(tensor: Tensor) -> bool:
        return comes_from_host(tensor) or tensor in makers

    for this in rounds:
        for tensor in ancestors(list(this.kept), is_given):
            if is_given(tensor):
                this.given.append(tensor)
                if tensor in makers:
                    makers[tensor].kept[tensor] = None
            elif tensor in fed and not _is_view(tensor):  # the others cost less to compute again than to store
                makers[tensor] = this
        for tensor in this.given:
            this.kept.pop(tensor, None)
    return rounds


class _Splitter:
    def __init__(self, feeds: int) -> None:
        self.pieces: list[Program] = []
        self._registers = itertools.count(feeds)

    def fresh(self, count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(self._registers, count))

    def body(self, program: Program, arguments: Sequence[int], known: Sequence[Guard]) -> Body:
        """`known` are the guards that have been checked. An output that is already in a register stays there."""
        levels = _levels(program)
        places: dict[Tensor, int] = dict(zip(program.inputs, arguments, strict=True))
        places |= {x: next(self._registers) for x in program.tensors if isinstance(x, Key | Room)}
        steps: list[Step] = [Draw(places[x], x.seed) for x in program.tensors if isinstance(x, Key)]
        for level, this in enumerate(_rounds(program, levels)):
            steps += [ReadSize(m.size, places[m.tensor], m.axis) for m in program.measures if levels[m.size] == level]
            steps += [
                MakeRoom(places[x], places[x.operands[0]], x.axis, x.kept, x.length, x.capacity)
                for x in program.tensors
                if isinstance(x, Room) and levels[x] == level
            ]
            if this.kept:
                steps.append(self._launch(this, places, known))
            elif this.guards:
                steps.append(Check(tuple(this.guards)))
            known = [*known, *this.guards]
            for control in this.controls:
                written = self.fresh(len(control.bodies[0].outputs))
                steps.append(self._control(control, [places[operand] for operand in control.operands], written, known))
                places |= {
                    x: written[x.place] for x in program.tensors if isinstance(x, Outcome) and x.control is control
                }
        results = [places[output.tensor] for output in program.outputs]
        for place, output in enumerate(program.outputs):
            if output.rank is not None:
                steps.append(DropAxes(register := next(self._registers), results[place], output.rank))
                results[place] = register
        return Body(tuple(steps), tuple(results))

    def _launch(self, this: _Round, places: dict[Tensor, int], known: Sequence[Guard]) -> LaunchPlan:
        rooms = {x: x.base for x in this.kept if isinstance(x, Scatter) and isinstance(x.base, Room)}
        feeds = {x: (Reserve if x in rooms.values() else Input)(x.name, x.shape, x.dtype) for x in this.given}
        outputs = tuple(Output(x.name, x.shape, x) for x in this.kept)
        held = (x.base if isinstance(x, Scatter) else x for x in this.given)
        facts = [Guard(x.capacity.index - x.length, "a state has no room to grow") for x in held if isinstance(x, Room)]
        piece = Program(tuple(feeds.values()), outputs, (*this.guards, *facts), checked=tuple(known))
        self.pieces.append(Rebuilder(feeds).program(piece))
        places |= {x: places[rooms[x]] if x in rooms else next(self._registers) for x in this.kept}
        operands, results = tuple(places[x] for x in this.given), tuple(places[x] for x in this.kept if x not in rooms)
        return LaunchPlan(len(self.pieces) - 1, operands, results)

    def _control(
        self, control: Control, operands: Sequence[int], results: tuple[int, ...], known: Sequence[Guard]
    ) -> Step:
        if isinstance(control, Recurrence):
            (body,), count = control.bodies, control.states
            counter, states = next(self._registers), self.fresh(count)
            steps = self.body(body, [counter, *states, *operands[count:]], known)
            initial, slices = tuple(operands[:count]), _ports(body.outputs[count:])
            return Repeat(control.count, control.is_conditional, counter, initial, states, slices, steps, results)
        then, otherwise = control.bodies
        sides = (
            self.body(then, operands[: len(then.inputs)], known),
            self.body(otherwise, operands[len(then.inputs) :], known),
        )
        return If(control.count, *sides, results)
