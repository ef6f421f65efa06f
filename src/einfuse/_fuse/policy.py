"""Decides which stages share a kernel, from their access patterns and the traffic that merging saves.

Edges are tried in order of the bytes that they carry. A merge is kept if what one task works on still fits the cache,
memory is still walked in order, and there are still tasks for every thread. A refusal only ends the kernel there.
"""

from collections import defaultdict
from dataclasses import replace
from math import prod

from einfuse._cost.cycles import CACHE_SHARE, SHARE_OF_AN_OPERAND, SHARE_THAT_STAYS, STREAMS, balance, repays_refetching
from einfuse._cost.units import speed_over_vectors
from einfuse._expr import build
from einfuse._expr.index import product
from einfuse._expr.scalar import Read, Source
from einfuse._fuse.groups import Alignment, Group, Partition, paired
from einfuse._fuse.layout import Layouts
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.contraction import block_dots_of, contraction_of, epilogue_of
from einfuse._tensor.ir import Constant, Decide, Stage, Tensor, tensor_of
from einfuse._tensor.patterns import (
    carried_stage,
    estimate,
    has_conditions,
    in_step,
    instructions,
    is_read_in_place,
    modest_estimate,
    points,
)

_MOST_STAGES, _MOST_INSTRUCTIONS = 24, 4000  # LLVM's time grows faster than the length of a function
_MOST_CONTRACTIONS_IN_A_TILE = 2  # they take turns in the registers, and share the cache for their panels
_PIXELS_FOR_A_HALO = 256  # for each thread, beside which the borders of its tile are few
_DEEPEST_HALO = 160  # terms of a sum that cost about as much as storing it and reading it back
_FEWEST_TAPS = 2  # reads of one stage, beyond which they count as a window
_SHARED_CACHE = 8  # times the second level, roughly
_TINY_WORK = 512  # instructions that every task can afford to repeat


def partition_stages(layouts: Layouts, target: AnyTarget, threads: int, decide: Decide) -> Partition:
    return _Fuser(layouts, target, threads).run(decide)


def _bytes(tensor: Tensor) -> int:
    return modest_estimate(tensor.size) * tensor.dtype.bytes


class _Fuser:
    def __init__(self, layouts: Layouts, target: AnyTarget, threads: int) -> None:
        self.layouts, self.target, self.threads = layouts, target, threads
        self.partition = Partition(layouts.program)
        self.stages = [tensor for tensor in layouts.program.tensors if isinstance(tensor, Stage)]

    def run(self, decide: Decide) -> Partition:
        partition = self.partition
        edges = [(x, stage) for stage in self.stages for x in stage.operands if isinstance(x, Stage)]
        for stage in self.stages:
            if carried_stage([stage]):
                self._gather_blocks(stage)
        for producer, consumer in edges:
            if self._is_padding_for(producer, consumer) and not partition.group_of[producer].attached:
                partition.attach(partition.group_of[producer], partition.group_of[consumer])
        edges.sort(key=lambda edge: (not self._is_epilogue(*edge), -_bytes(edge[0])))
        usual = self.target
        for edge in edges:
            # A search may keep the two apart, or merge them as if the cache were larger.
            if scale := 1 if self._is_epilogue(*edge) else decide("fusion", edge, 1, (1, 0, 4)):
                self.target = replace(usual, l2_bytes=usual.l2_bytes * scale)
                self._try_edge(*edge)
        self.target = usual
        self._join_siblings()
        for producer, consumer in sorted(edges, key=lambda edge: -partition.position[edge[0]]):
            if self._makes_strips(partition.group_of[producer], partition.group_of[consumer]):
                partition.attach(partition.group_of[producer], partition.group_of[consumer])
        for producer, consumer in reversed(edges):
            self._try_attaching(partition.group_of[producer], partition.group_of[consumer])
        for producer, consumer in edges:
            group = partition.group_of[producer]
            if group is not partition.group_of[consumer] and not group.boundary:
                group.boundary = self._refusal(group, partition.group_of[consumer]) or "its readers were grouped first"
        return partition

    def _gather_blocks(self, carried: Stage) -> None:
        """The stages that have an axis for its blocks are computed a block at a time, and its reader row by row."""
        partition, pending = self.partition, [(carried, carried.reduce_axes[0])]
        while pending:
            reader, block = pending.pop(0)
            for read in reader.reads:
                if isinstance(source := read.source, Stage) and block.index in read.indices:
                    producer, group = partition.group_of[source], partition.group_of[carried]
                    if producer is not group and partition.only_feeds(producer, group):
                        partition.attach(producer, group)
                        pending.append((source, source.axes[read.indices.index(block.index)]))
        last, *others = partition.consumers[carried]
        if not others and isinstance(last, Stage) and last.reducer is None:
            a, b = partition.group_of[carried], partition.group_of[last]
            if (alignment := partition.alignment(a, b)) and len(alignment[carried]) == carried.rank - 1:
                partition.join(a, b, alignment)

    def _is_padding_for(self, producer: Stage, consumer: Stage) -> bool:
        private = self.partition.consumers[producer] == [consumer] and producer not in self.partition.results
        reads = [read for read in consumer.reads if read.source is producer]
        found = contraction_of(consumer)
        windows = (found is not None and any(map(found.slides, reads))) or len(reads) > _FEWEST_TAPS
        return private and windows and producer.reducer is None and has_conditions(producer.body)

    def _is_epilogue(self, producer: Stage, consumer: Stage) -> bool:
        return epilogue_of(producer, self.partition.consumers[producer], in_order=False) is consumer

    def _try_edge(self, producer: Stage, consumer: Stage) -> None:
        a, b = self.partition.group_of[producer], self.partition.group_of[consumer]
        if a is b:
            return
        if consumer in b.attached and self._can_recompute_halo(a, b):
            self.partition.attach(a, b)
        elif not self._refusal(a, b):
            alignment = self.partition.alignment(a, b)
            assert alignment is not None
            self.partition.join(a, b, alignment)

    def _can_recompute_halo(self, a: Group, b: Group) -> bool:
        """Whether a lone contraction can be computed tile by tile for a window that only it feeds.

        The window's tasks can be cut by channel, which repeats nothing, or by rows, which repeats a few.
        """
        contractions = [stage for stage in a.stages if stage in self.layouts.roles]
        one_shape = all(stage.rank == group.shared for group in (a, b) for stage in group.aligned)
        if len(contractions) != 1 or not one_shape or any(stage in self.layouts.roles for stage in b.stages):
            return False
        (core,) = contractions
        depth = estimate(points(core)) // max(estimate(core.size), 1)
        cheap = (
            depth <= _DEEPEST_HALO
            or self._pixels(core) * depth * core.dtype.bytes <= self.target.l2_bytes * SHARE_THAT_STAYS
        )
        return cheap and not _is_too_long(a, b) and self._has_weights(core) and self.partition.only_feeds(a, b)

    def _pixels(self, stage: Stage) -> int:
        return estimate(stage.size, 1) // max(estimate(stage.shape[self.layouts[stage].order[-1]]), 1)

    def _against_chaining(self, a: Group, b: Group, alignment: Alignment) -> str:
        """Contractions run best alone, so two share a kernel only if what passes between would leave the cache."""
        sides = [[stage for stage in group.stages if stage in self.layouts.roles] for group in (a, b)]
        for group, contractions in zip((a, b), sides, strict=True):
            for stage in contractions:
                if stage in group.attached and self._pixels(stage) < _PIXELS_FOR_A_HALO * self.threads:
                    return "its rows are too few to recompute their borders"
                if stage in group.aligned and self._loses_batch(stage, group.aligned[stage], alignment[stage]):
                    return "its reader needs several of its batches at once"
        if not all(sides) or any(not self._has_weights(stage) for stage in sides[0] + sides[1]):
            return ""
        if all(map(block_dots_of, sides[0] + sides[1])):
            return ""  # they share a tile, and with a single row a barrier would cost as much as either
        passed = [x for stage in b.stages for x in stage.operands if self.partition.group_of.get(x) is a]
        room = self.threads * self.target.l2_bytes
        if any(stage in a.attached for stage in sides[0]):
            # Alone, the window's tasks are cut by channel. Joined, they are cut by rows, and repeat their borders.
            return "its borders would be computed twice" * (max(map(_bytes, passed), default=0) < room * _SHARED_CACHE)
        return "it stays in cache until the next kernel" * (
            max(map(_bytes, passed), default=0) < room * SHARE_THAT_STAYS
        )

    def _panels(self, stage: Stage) -> tuple[Read, ...]:
        return self.layouts.roles[stage].panels

    def _has_weights(self, stage: Stage) -> bool:
        return any(isinstance(read.source, Constant) for read in self._panels(stage))

    def _loses_batch(self, stage: Stage, before: tuple[int, ...], after: tuple[int, ...]) -> bool:
        lost = [stage.axes[axis] for axis in before if axis not in after and axis != self.layouts.roles[stage].column]
        return not self._has_weights(stage) and any(axis in read.vars for axis in lost for read in self._panels(stage))

    def _refusal(self, a: Group, b: Group) -> str:
        """Why the groups should not share loops; empty if they should."""
        if _is_too_long(a, b):
            return "a larger kernel would compile slowly"
        if any(map(_is_apart, a.stages + b.stages)):
            return "one of them is computed in parts, by a kernel of its own"
        alignment = self.partition.alignment(a, b)
        if alignment is None:
            return "its reader needs overlapping windows of it"
        contractions = [stage for stage in alignment if stage in self.layouts.roles]
        if all(len(axes) == stage.rank for stage, axes in alignment.items()):
            reason = self._against_tiles(alignment, contractions)
        else:
            reason = self._against_rows(alignment, a, b) or self._against_contractions(alignment, contractions)
        reason = reason or self._against_chaining(a, b, alignment)
        if not reason and self.partition.would_cycle(a, b):
            return "its reader also needs it by way of another kernel"
        return reason

    def _innermost_loop(self, stage: Stage, alignment: Alignment) -> int:
        return alignment[stage].index(self.layouts[stage].order[-1])

    def _against_tiles(self, alignment: Alignment, contractions: list[Stage]) -> str:
        """All the stages have one shape."""
        reductions = [stage for stage in alignment if stage.reducer is not None]
        if contractions and len({self._innermost_loop(stage, alignment) for stage in alignment}) > 1:
            return "its reader is laid out in another order"
        if contractions and (len(contractions) > _MOST_CONTRACTIONS_IN_A_TILE or len(reductions) > len(contractions)):
            return self._against_contractions(
                {stage: self._rows(stage, alignment) for stage in alignment}, contractions
            )
        return ""

    def _rows(self, stage: Stage, alignment: Alignment) -> tuple[int, ...]:
        return tuple(axis for axis in alignment[stage] if axis != self.layouts[stage].order[-1])

    def _against_rows(self, alignment: Alignment, a: Group, b: Group) -> str:
        """The stages share their outer axes only, and each task holds whole rows of all of them."""
        first, axes = next(iter(alignment.items()))
        rows = prod(estimate(first.shape[axis]) for axis in axes)
        total = sum(_bytes(stage) for stage in alignment)
        if not axes:
            single_row = all(len(group.aligned) == 1 or all(x.rank <= 1 for x in group.aligned) for group in (a, b))
            reduces = any(stage.rank == 0 and stage.reducer for stage in alignment)
            small = sum(points(stage).hi * stage.dtype.bytes for stage in alignment) <= self.target.l1_bytes
            return "" if small or (single_row and reduces) else "its reader needs all of it at once"
        for stage, shared in alignment.items():
            order = self.layouts[stage].order
            streams = product(stage.shape[x] for x in order[: max(map(order.index, shared))] if x not in shared)
            if streams.hi > STREAMS and _bytes(stage) > self.target.l1_bytes:
                return "its reader would walk it across rows"
        loses_loops = any(len(group.aligned) > 1 and group.shared > len(axes) for group in (a, b))
        crowded = total > rows * self.target.l2_bytes or (
            rows < 2 * self.threads and total > self.target.l2_bytes * SHARE_THAT_STAYS
        )
        return "its reader needs too much of it at once" if loses_loops and crowded else ""

    def _against_contractions(self, alignment: Alignment, contractions: list[Stage]) -> str:
        """Each block of rows passes over all of a contraction's other operand, which must therefore stay in cache."""
        weights = 0
        for stage in contractions:
            column = stage.axes[self.layouts.roles[stage].column]
            panels = self._panels(stage)
            shared = [stage.axes[axis] for axis in alignment[stage]]
            rows = [axis for axis in shared if all(axis not in read.vars for read in panels)]
            if column in shared or not rows or block_dots_of(stage):
                return "its reader needs whole columns of it"
            used = [axis for axis in stage.all_axes if axis not in shared and any(axis in r.vars for r in panels)]
            size = prod(estimate(axis.extent) for axis in used) * stage.dtype.bytes
            fewest = self._rows_to_share(stage)
            if len(shared) > len(rows) or not self._has_weights(stage):
                weights += size // _SHARED_CACHE  # beside a stored product, computed panels may come from further
            elif self._is_batch_worth_refetching(stage) and prod(estimate(x.extent) for x in rows) >= fewest:
                continue
            elif prod(estimate(axis.extent, 1) for axis in rows) < fewest:
                return "it has too few rows to share among the threads"
            else:
                weights += size
        return "the weights would not stay in cache" if weights > self.target.l2_bytes * SHARE_OF_AN_OPERAND else ""

    def _is_batch_worth_refetching(self, stage: Stage) -> bool:
        """Each matrix of a batch stays in cache while it is used, though all of them would not."""
        roles = self.layouts.roles[stage]
        size = prod(estimate(stage.shape[axis]) for axis in roles.batch) * stage.dtype.bytes
        depth, columns = prod(estimate(axis.extent) for axis in stage.reduce_axes), estimate(stage.shape[roles.column])
        return bool(roles.batch) and repays_refetching(self.target, size, depth, columns)

    def _rows_to_share(self, stage: Stage) -> float:
        """With so many, each thread takes as long to use all the weights as to fetch them."""
        return balance(self.target) * speed_over_vectors(self.target, stage) * self.threads

    def _join_siblings(self) -> None:
        """Element-wise groups of one shape that read the same tensor read it once together."""
        partition = self.partition
        readers: dict[tuple[object, ...], list[Stage]] = defaultdict(list)
        for stage in self.stages:
            for read in stage.reads if stage.reducer is None else ():
                if not isinstance(tensor_of(read), Constant):
                    readers[read, stage.shape, self.layouts[stage].order].append(stage)
        for first, *others in readers.values():
            for other in others:
                a, b = partition.group_of[first], partition.group_of[other]
                plain = all(stage.reducer is None for stage in a.stages + b.stages)
                if a is b or not plain or _is_too_long(a, b) or first in a.attached:
                    continue
                if other in b.aligned and sorted(a.aligned[first]) == sorted(b.aligned[other]) and a.shared:
                    pairs = [(x, b.aligned[other].index(axis)) for x, axis in enumerate(a.aligned[first])]
                    if not partition.are_adjacent(a, b) and not partition.would_cycle(a, b):
                        partition.join(a, b, paired(a, b, pairs))

    def _makes_strips(self, a: Group, b: Group) -> bool:
        """Whether the two reduce and reuse axes that lie outside one which they could share, and fit the cache."""
        stages = sorted(a.stages + b.stages, key=self.partition.position.__getitem__)
        if (
            a is b
            or not any(stage.reducer for stage in stages)
            or not self.partition.only_feeds(a, b)
            or _is_too_long(a, b)
        ):
            return False
        reads = [read for stage in stages for read in stage.reads if read.source in stages]
        if any(stage in self.layouts.roles or _is_apart(stage) for stage in stages) or not all(
            map(is_read_in_place, reads)
        ):
            return False

        def same(tensor: Source) -> Source:
            return tensor

        largest = max(stages, key=lambda stage: estimate(points(stage)))
        loops = [in_step(stages, {same(x): axes[n] for x, axes in b.aligned.items()}, same) for n in range(b.shared)]
        common = [largest.shape[places[largest]] for places in loops if len(places) == len(stages)]
        length = estimate(points(largest)) // max(prod(map(estimate, common)), 1)
        return bool(common) and length * largest.dtype.bytes <= self.target.l2_bytes * CACHE_SHARE

    def _try_attaching(self, producer: Group, consumer: Group) -> None:
        """A producer too small for a launch of its own is recomputed by each task of its only reader."""
        if producer is consumer or _is_too_long(producer, consumer):
            return
        static = all(points(stage).value is not None for stage in producer.stages)
        work = sum(points(stage).hi * (1 + instructions(stage.body)) for stage in producer.stages)
        plain = not any(stage in self.layouts.roles for stage in consumer.stages)
        if static and plain and work <= _TINY_WORK and self.partition.only_feeds(producer, consumer):
            self.partition.attach(producer, consumer)


def _is_apart(stage: Stage) -> bool:
    """Whether it is taken in blocks of keys, or only where it is wanted."""
    return bool(carried_stage([stage])) or build.marked(stage.body, "wanted") is not build.TRUE


def _is_too_long(a: Group, b: Group) -> bool:
    stages = a.stages + b.stages
    return len(stages) > _MOST_STAGES or sum(instructions(stage.body) for stage in stages) > _MOST_INSTRUCTIONS
