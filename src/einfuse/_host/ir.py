"""The host's IR: all that a run does between its kernels.

Steps pass tensors to each other in numbered registers, of which the first hold the feeds. Sizes are variables: the
feeds' shapes set some, and steps set the others. All work on elements is in the plans that steps launch.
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
class LaunchPlan:
    """Check a plan's guards, allocate its results, and run those variants of its kernels that the sizes choose."""

    plan: int
    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class ReadSize:
    """Set `size` to a tensor's extent along `axis`, or else to its one element."""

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
class MakeRoom:
    """Put in `register` a tensor like `source` but of `length` along `axis`, whose first `kept` are those of `source`.

    It is the source's own memory where that is safe. Launches see it with the extent `capacity`, and write the rest.
    """

    register: int
    source: int
    axis: int
    kept: Index
    length: Index
    capacity: Size


@dataclass(frozen=True)
class DropAxes:
    """Put in `register` the tensor `source` with only its last `rank` axes. The others have one element."""

    register: int
    source: int
    rank: Index


@dataclass(frozen=True)
class Body:
    """`results` are registers."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class If:
    condition: Index
    then: Body
    otherwise: Body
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
    body: Body
    results: tuple[int, ...]


Step = LaunchPlan | ReadSize | Check | Draw | MakeRoom | DropAxes | If | Repeat


def bodies_of(step: Step) -> tuple[Body, ...]:
    return (step.then, step.otherwise) if isinstance(step, If) else (step.body,) if isinstance(step, Repeat) else ()


def walk(body: Body) -> Iterator[Step]:
    """Every step, each before those within it."""
    for step in body.steps:
        yield step
        for inner in bodies_of(step):
            yield from walk(inner)


@dataclass(frozen=True)
class Unpacking:
    """How one of several targets gets its `weight_bytes` from what they store together.

    Each of `copies` is a stored offset, an offset of its own, and a length. `program` makes the rest: its feeds lie at
    the stored offsets `sources`, its own weights at `program_weights`, and its results go to the offsets `targets`.
    """

    weight_bytes: int
    copies: tuple[tuple[int, int, int], ...]
    program: HostProgram | None = None
    program_weights: int = 0
    sources: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()


@dataclass(frozen=True)
class HostProgram:
    """Plan `k` has its weights from offset `starts[k]`. `guards` repeats those that concern only the feeds' shapes.

    `state` pairs feeds with the results that they may come back as. `overridable` names the inputs that were compiled
    with their defaults. `driver` is the object code of `lower.py`, or empty until that is made. One that
    `takes_all_cores` was given no number of threads, and once saved takes that of each host.
    """

    target: AnyTarget
    threads: int
    feeds: tuple[Port, ...]
    results: tuple[Port, ...]
    guards: tuple[Guard, ...]
    plans: tuple[Plan, ...]
    starts: tuple[int, ...]
    main: Body
    state: tuple[tuple[str, str], ...] = ()
    overridable: tuple[str, ...] = ()
    driver: bytes = b""
    takes_all_cores: bool = False
    unpacking: Unpacking | None = None

    @staticmethod
    def of(plan: Plan) -> HostProgram:
        """The program that only launches this plan."""
        feeds, results = len(plan.feeds), len(plan.results)
        launch = LaunchPlan(0, tuple(range(feeds)), tuple(range(feeds, feeds + results)))
        main = Body((launch,), launch.results)
        return HostProgram(plan.target, plan.threads, plan.feeds, plan.results, plan.guards, (plan,), (0,), main)

    @cached_property
    def is_one_launch(self) -> bool:
        return (
            len(self.plans) == 1
            and self.main == HostProgram.of(self.plans[0]).main
            and (self.feeds == self.plans[0].feeds)
        )

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple(walk(self.main))

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        """Those that the feeds set."""
        return sizes_of(self.feeds)

    @cached_property
    def all_sizes(self) -> tuple[Size, ...]:
        found = (
            x.size if isinstance(x, ReadSize) else x.capacity for x in self.steps if isinstance(x, ReadSize | MakeRoom)
        )
        return tuple(dict.fromkeys([*self.sizes, *found]))

    @cached_property
    def all_guards(self) -> tuple[Guard, ...]:
        lists = [self.guards, *(x.guards for x in self.plans), *(x.guards for x in self.steps if isinstance(x, Check))]
        return tuple(dict.fromkeys(itertools.chain(*lists)))

    @cached_property
    def foreseen(self) -> tuple[bool, ...]:
        """For each result, whether the feeds' shapes settle its own."""
        ranked = {step.register for step in self.steps if isinstance(step, DropAxes)}
        return tuple(
            register not in ranked and all(extent.vars.issubset(self.sizes) for extent in port.shape)
            for port, register in zip(self.results, self.main.results, strict=True)
        )

    @property
    def records(self) -> RecordUse:
        uses = [plan.records for plan in self.plans]
        return RecordUse(sum(x.hits for x in uses), sum(x.misses for x in uses), sum((x.stale for x in uses), ()))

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


def _outermost_loops(body: Body, around: Repeat | None) -> Iterator[tuple[int, Repeat | None]]:
    for step in body.steps:
        if isinstance(step, LaunchPlan):
            yield step.plan, around
        for inner in bodies_of(step):
            yield from _outermost_loops(inner, around or (step if isinstance(step, Repeat) else None))
