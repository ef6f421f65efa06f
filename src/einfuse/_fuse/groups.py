"""Groups of stages, and the two ways in which they merge. What is worth merging is decided in `policy`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from einfuse._expr.index import Axis
from einfuse._tensor.ir import Program, Scatter, Stage, Tensor
from einfuse._tensor.patterns import consumers_of, switch_axes

Alignment = dict[Stage, tuple[int, ...]]  # for each stage, its axis for each shared loop


@dataclass(eq=False)
class Group:
    """`aligned` stages share loops; `attached` ones are computed inside them, for as much as is read there."""

    aligned: Alignment
    attached: list[Stage] = field(default_factory=list)
    boundary: str = ""  # why it does not go on into its readers

    @property
    def stages(self) -> list[Stage]:
        return [*self.aligned, *self.attached]

    @property
    def shared(self) -> int:
        return len(next(iter(self.aligned.values())))


Node = Group | Tensor


class Partition:
    """Assigns every stage of a program to a group, and keeps the groups free of cycles."""

    def __init__(self, program: Program) -> None:
        self.position = {tensor: place for place, tensor in enumerate(program.tensors)}
        self.consumers = consumers_of(program.tensors)
        self.results = {output.tensor for output in program.outputs}
        stages = [tensor for tensor in program.tensors if isinstance(tensor, Stage)]
        self.group_of: dict[Tensor, Group] = {stage: Group({stage: _tileable(stage)}) for stage in stages}
        # A topological order of the groups and scatters, which bounds the search for cycles.
        self._rank: dict[Node, int] = {
            self.group_of.get(tensor, tensor): place
            for tensor, place in self.position.items()
            if isinstance(tensor, Stage | Scatter)
        }

    @property
    def nodes(self) -> list[Node]:
        """The groups and scatters, each after those that it reads."""
        return sorted(self._rank, key=self._rank.__getitem__)

    def is_stored(self, stage: Stage) -> bool:
        group = self.group_of[stage]
        return stage in self.results or any(self.group_of.get(reader) is not group for reader in self.consumers[stage])

    def only_feeds(self, producer: Group, consumer: Group) -> bool:
        """Whether nothing outside the two groups needs any stage of the first."""
        return all(
            stage not in self.results
            and all(self.group_of.get(x) in (producer, consumer) for x in self.consumers[stage])
            for stage in producer.stages
        )

    def alignment(self, a: Group, b: Group) -> Alignment | None:
        """The loops that the two groups could share; None if one reads the other from an attached stage."""
        pairs = {(x, y) for x in range(a.shared) for y in range(b.shared)}
        for producers, readers, flip in ((a, b, False), (b, a, True)):
            for reader in readers.stages:
                for read in reader.reads:
                    if isinstance(source := read.source, Stage) and self.group_of[source] is producers:
                        if reader not in readers.aligned:
                            return None
                        subscripts = [read.indices[axis].atom for axis in producers.aligned[source]]
                        loops = [reader.axes[axis] for axis in readers.aligned[reader]]
                        matches = [
                            (x, loops.index(axis))
                            for x, axis in enumerate(subscripts)
                            if isinstance(axis, Axis) and axis in loops
                            if axis.extent is source.shape[producers.aligned[source][x]] and subscripts.count(axis) == 1
                        ]
                        pairs &= {(y, x) if flip else (x, y) for x, y in matches}
        return paired(a, b, sorted(pairs))

    def join(self, a: Group, b: Group, alignment: Alignment) -> None:
        self._replace(a, b, Group(alignment, a.attached + b.attached))

    def attach(self, producer: Group, consumer: Group) -> None:
        self._replace(producer, consumer, Group(consumer.aligned, consumer.attached + producer.stages))

    def _replace(self, a: Group, b: Group, merged: Group) -> None:
        """What lies between the two moves before the merged group if it leads to it, and after it if it follows."""
        early, late = sorted((a, b), key=self._rank.__getitem__)
        before, after = (
            sorted(self._between(start, early, late, step) - {early, late}, key=self._rank.__getitem__)
            for start, step in ((late, self._sources), (early, self._readers))
        )
        ranks = sorted(self._rank.pop(node) for node in (*before, *after, early, late))
        self._rank.update(zip([*before, merged], ranks, strict=False))
        self._rank.update(zip(reversed(after), reversed(ranks), strict=False))
        for stage in merged.stages:
            self.group_of[stage] = merged

    def are_adjacent(self, a: Group, b: Group) -> bool:
        return b in self._sources(a) or a in self._sources(b)

    def would_cycle(self, a: Group, b: Group) -> bool:
        """Whether one group needs the other by way of a third."""
        early, late = sorted((a, b), key=self._rank.__getitem__)
        following = self._between(early, early, late, self._readers) - {early, late}
        return any(source in following for source in self._sources(late))

    def _between(self, start: Node, early: Node, late: Node, step: Callable[[Node], Iterator[Node]]) -> set[Node]:
        """What `step` leads to from `start`, without passing either of the two in the order."""
        found, pending = {start}, [start]
        while pending:
            for node in step(pending.pop()):
                if node not in found and self._rank[early] < self._rank[node] < self._rank[late]:
                    found.add(node)
                    pending.append(node)
        return found

    def _readers(self, node: Node) -> Iterator[Node]:
        for member in node.stages if isinstance(node, Group) else [node]:
            for consumer in self.consumers[member]:
                yield self.group_of.get(consumer, consumer)

    def _sources(self, node: Node) -> Iterator[Node]:
        for member in node.stages if isinstance(node, Group) else [node]:
            for operand in member.operands:
                if isinstance(operand, Stage | Scatter):
                    yield self.group_of.get(operand, operand)


def _tileable(stage: Stage) -> tuple[int, ...]:
    unrolled = switch_axes(stage) if stage.reducer is None else []
    return tuple(place for place, axis in enumerate(stage.axes) if axis not in unrolled)


def paired(a: Group, b: Group, pairs: list[tuple[int, int]]) -> Alignment:
    """The alignment in which loop `x` of `a` is loop `y` of `b`, for each pair."""
    return {stage: tuple(axes[x] for x, _ in pairs) for stage, axes in a.aligned.items()} | {
        stage: tuple(axes[y] for _, y in pairs) for stage, axes in b.aligned.items()
    }
