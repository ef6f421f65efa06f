"""Schedules as the search holds them: in a normal form, checked, and described."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from einfuse._schedule.legality import verify
from einfuse._schedule.nest import Kind, Nest
from einfuse._schedule.steps import Annotate, ComputeAt, ComputeRoot, ComputeWith, Reorder, Step, runnable
from einfuse._search.features import Describer
from einfuse._search.task import Task

_MOST_REMEMBERED = 4000


@dataclass(frozen=True, eq=False)
class Candidate:
    """`structure` makes the stages and loops, and `layout` orders, marks and places them.

    Candidates with the same `identity` differ only in loops that run once.
    """

    structure: tuple[Step, ...]
    layout: tuple[Step, ...]
    nest: Nest
    identity: object
    features: list[float]

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.structure + self.layout


class Space:
    """Makes the candidates of one task. Relatives share their first steps, which are applied once."""

    def __init__(self, task: Task) -> None:
        self.task, self._describe, self._plain = task, Describer(task), Nest.of(task.kernel)
        self._applied: dict[tuple[int, Step], tuple[Nest, Nest]] = {}

    def trace(self, steps: Iterable[Step]) -> Iterator[Nest]:
        """The nest before each step, and after the last."""
        nest = self._plain
        for step in steps:
            yield nest
            if (id(nest), step) not in self._applied:
                self._applied[id(nest), step] = nest, step.apply(nest)
            nest = self._applied[id(nest), step][1]
        yield nest

    def candidate(self, steps: Iterable[Step]) -> Candidate:
        """Raises a `ScheduleError` unless the steps are legal."""
        if len(self._applied) > _MOST_REMEMBERED:
            self.forget()
        steps = tuple(steps)
        *_, nest = self.trace(steps)
        verify(nest)
        if any(block.tensorized for block in nest.blocks):
            runnable(nest, self.task.target)
        placing = Annotate | Reorder | ComputeAt | ComputeWith | ComputeRoot
        structure = tuple(step for step in steps if not isinstance(step, placing))
        features = self._describe(nest)
        loops = [
            (block.name, len(block.hints) and block.hints[-1].address, *((x.axis, x.step, x.kind) for x in turning))
            for block in nest.blocks
            for turning in [[loop for loop in block.loops if loop.trips.hi > 1]]
        ]
        return Candidate(structure, tuple(_layout(nest)), nest, (*loops, *features), features)

    def forget(self) -> None:
        self._applied.clear()


def _layout(nest: Nest) -> Iterator[Step]:
    for block in nest.blocks:
        if sorted(block.loops, key=lambda loop: loop.axis) != list(block.loops):
            yield Reorder(block.name, tuple(loop.name for loop in block.loops))
        yield from (Annotate(block.name, loop.name, loop.kind) for loop in block.loops if loop.kind is not Kind.SERIAL)
        if block.site is not None:
            place = block.name, block.site.stage, block.site.loop
            yield ComputeAt(*place) if block.follows is None else ComputeWith(*place, block.follows)
