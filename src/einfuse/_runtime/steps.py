"""The host program of a model that branches, loops, draws random numbers or reads sizes from data, as plain data.

Steps pass arrays to each other in numbered registers, of which the first hold the feeds. All work on tensors is in the
plans that they launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from einfuse._expr.guard import Guard
from einfuse._expr.index import Index, Size
from einfuse._runtime.plan import Call, Code, Plan, Port, RecordUse, sizes_of
from einfuse._target.gpu import AnyTarget


@dataclass(frozen=True)
class Launch:
    """Run a plan. Its feeds are the registers `operands`, and then an array of shape [0, size] for each of `sizes`."""

    plan: int
    operands: tuple[int, ...]
    sizes: tuple[Size, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class ReadSize:
    """Set `size` to an array's extent along `axis`, or else to its one element."""

    size: Size
    register: int
    axis: int | None


@dataclass(frozen=True)
class Check:
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class Draw:
    """Put 64 new bits in a register: the next of the series that `seed` starts, or else unpredictable ones."""

    register: int
    seed: int | None


@dataclass(frozen=True)
class Block:
    """`results` are registers that the last step writes."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class If:
    condition: Index
    then: Block
    otherwise: Block
    results: tuple[int, ...]


@dataclass(frozen=True)
class Repeat:
    """Run `body` up to `trips` times, with the trip's number in `counter`; if `is_conditional`, while state 0 holds.

    `states` start as `initial` and become the body's first results. Its others, described by `slices`, are stacked.
    """

    trips: Index
    is_conditional: bool
    counter: int
    initial: tuple[int, ...]
    states: tuple[int, ...]
    slices: tuple[Port, ...]
    body: Block
    results: tuple[int, ...]


Step = Launch | ReadSize | Check | Draw | If | Repeat


@dataclass(frozen=True)
class HostPlan:
    """Plan `k` has its weights from offset `starts[k]`. `guards` repeats those that concern only the feeds' shapes."""

    target: AnyTarget
    threads: int
    feeds: tuple[Port, ...]
    results: tuple[Port, ...]
    guards: tuple[Guard, ...]
    plans: tuple[Plan, ...]
    starts: tuple[int, ...]
    main: Block
    overridable: tuple[str, ...] = ()

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        return sizes_of(self.feeds)

    @property
    def records(self) -> RecordUse:
        hits, misses, stale = zip(*(plan.records for plan in self.plans), strict=True)
        return RecordUse(sum(hits), sum(misses), sum(stale, ()))

    @cached_property
    def codes(self) -> tuple[Code, ...]:
        return tuple(code for plan in self.plans for code in plan.codes)

    @cached_property
    def first_calls(self) -> list[int]:
        """Where each plan's calls start in `calls`."""
        return list(itertools.accumulate((len(plan.calls) for plan in self.plans), initial=0))

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """Those of all plans, numbered as if they were one. A whole loop counts as one phase."""
        loops = dict(_outermost_loops(self.main, None))
        calls: list[Call] = []
        codes, phase = 0, 0
        for number, plan in enumerate(self.plans):
            loop = loops[number]
            if calls and (loop is None or loop is not loops[number - 1]):
                phase = 1 + max(call.phase for call in calls)
            calls += [replace(x, code=codes + x.code, phase=phase + x.phase * (loop is None)) for x in plan.calls]
            codes += len(plan.codes)
        return tuple(calls)


def _outermost_loops(block: Block, around: Repeat | None) -> Iterator[tuple[int, Repeat | None]]:
    for step in block.steps:
        if isinstance(step, Launch):
            yield step.plan, around
        elif isinstance(step, If):
            yield from itertools.chain(_outermost_loops(step.then, around), _outermost_loops(step.otherwise, around))
        elif isinstance(step, Repeat):
            yield from _outermost_loops(step.body, around or step)
