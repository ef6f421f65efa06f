"""Cuts a program at its measures, branches and loops into plain programs, and the host's steps between them.

Work is done in rounds: one launch, then every branch, loop and measure that it makes possible. A launch computes only
what its round needs, so as much as possible is fused in the last.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.limits import ALIGNMENT
from einfuse._build import pipeline
from einfuse._build.settings import Settings
from einfuse._build.workers import shared_workers
from einfuse._expr.guard import Guard
from einfuse._expr.index import Size
from einfuse._expr.scalar import Read
from einfuse._runtime.memory import allocate
from einfuse._runtime.plan import Plan, Port
from einfuse._runtime.steps import Block, Check, Draw, HostPlan, If, Launch, ReadSize, Repeat, Step
from einfuse._tensor.control import (
    Control,
    Key,
    Loop,
    Outcome,
    Rebuilder,
    comes_from_host,
    free_sizes,
    sizes_in,
    sizes_used,
)
from einfuse._tensor.ir import Input, Output, Program, Stage, Tensor, ancestors


def build(
    program: Program,
    settings: Settings,
    build_plain: Callable[[Program, Settings], tuple[Plan, Array]] | None = None,
) -> tuple[Plan | HostPlan, Array]:
    """The plan and its weights. A program that needs no host keeps its single native call."""
    build_plain = build_plain or pipeline.build
    if _is_plain(program):
        return build_plain(program, settings)
    main, pieces = _split(program)
    with shared_workers():
        plans, blocks = zip(*(build_plain(piece, settings) for piece in pieces), strict=True)
    starts = list(itertools.accumulate((-(-block.size // ALIGNMENT) * ALIGNMENT for block in blocks), initial=0))
    weights = allocate(starts.pop())
    for start, block in zip(starts, blocks, strict=True):
        np.copyto(weights[start : start + block.size], block)
    measured = {measure.size for measure in program.measures}
    guards = tuple(guard for guard in program.guards if measured.isdisjoint(guard.nonneg.vars))
    feeds, results = tuple(Port(x.name, x.dtype, x.shape) for x in program.inputs), _ports(program.outputs)
    return HostPlan(settings.target, settings.threads, feeds, results, guards, plans, tuple(starts), main), weights


def plain_programs(program: Program) -> list[Program]:
    """The programs that the other passes are given."""
    return [program] if _is_plain(program) else _split(program)[1]


def _is_plain(program: Program) -> bool:
    return not program.measures and not any(isinstance(tensor, Key | Control) for tensor in program.tensors)


def _split(program: Program) -> tuple[Block, list[Program]]:
    """The host's steps, and the programs that they launch."""
    splitter = _Splitter(len(program.inputs))
    return splitter.block(program, range(len(program.inputs))), splitter.pieces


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
        roots = [output.tensor for output in program.outputs] if this is rounds[-1] else list(this.kept)
        for tensor in ancestors(roots, is_given):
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

    def _fresh(self, count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(self._registers, count))

    def block(self, program: Program, arguments: Sequence[int]) -> Block:
        levels = _levels(program)
        places: dict[Tensor, int] = dict(zip(program.inputs, arguments, strict=True))
        steps: list[Step] = []
        for key in program.tensors:
            if isinstance(key, Key):
                places[key] = next(self._registers)
                steps.append(Draw(places[key], key.seed))
        rounds, results = _rounds(program, levels), tuple[int, ...]()
        for level, this in enumerate(rounds):
            steps += [ReadSize(m.size, places[m.tensor], m.axis) for m in program.measures if levels[m.size] == level]
            outputs = program.outputs if this is rounds[-1] else tuple(Output(x.name, x.shape, x) for x in this.kept)
            if outputs:
                results = self._fresh(len(outputs))
                steps.append(self._launch(Program((), outputs, tuple(this.guards)), this.given, places, results))
                places |= zip(this.kept, results, strict=False)
            elif this.guards:
                steps.append(Check(tuple(this.guards)))
            for control in this.controls:
                written = self._fresh(len(control.bodies[0].outputs))
                steps.append(self._control(control, [places[operand] for operand in control.operands], written))
                places |= {
                    x: written[x.place] for x in program.tensors if isinstance(x, Outcome) and x.control is control
                }
        return Block(tuple(steps), results)

    def _launch(
        self, part: Program, given: Sequence[Tensor], places: Mapping[Tensor, int], results: tuple[int, ...]
    ) -> Launch:
        feeds = {tensor: Input(tensor.name, tensor.shape, tensor.dtype) for tensor in given}
        part = Rebuilder(feeds).program(part)
        bound = {extent.atom for tensor in given for extent in tensor.shape}
        used = free_sizes(part) | sizes_in(extent for output in part.outputs for extent in output.shape)
        sizes = sorted(used - bound, key=lambda size: size.name)
        inputs = (*feeds.values(), *(Input("", [0, size.index], DType.BOOL) for size in sizes))
        self.pieces.append(Program(inputs, part.outputs, part.guards))
        return Launch(len(self.pieces) - 1, tuple(places[tensor] for tensor in given), tuple(sizes), results)

    def _control(self, control: Control, operands: Sequence[int], results: tuple[int, ...]) -> Step:
        if isinstance(control, Loop):
            (body,), count = control.bodies, control.states
            counter, states = next(self._registers), self._fresh(count)
            block = self.block(body, [counter, *states, *operands[count:]])
            initial, slices = tuple(operands[:count]), _ports(body.outputs[count:])
            return Repeat(control.count, control.is_conditional, counter, initial, states, slices, block, results)
        then, otherwise = control.bodies
        sides = self.block(then, operands[: len(then.inputs)]), self.block(otherwise, operands[len(then.inputs) :])
        return If(control.count, *sides, results)
