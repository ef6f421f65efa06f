"""Gives each loop of a launch its counter, and each stage its point and the conditions under which that exists.

Nothing is peeled: a loop runs as often in every thread, and a point past the end of a tile fails its conditions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, as_index, ceil_div, is_nonneg, minimum, product
from einfuse._schedule.nest import Block, Fusion, Kind, Loop, Nest, Site
from einfuse._schedule.regions import Span, Spans, Use, fixed_box, regions_inside, whole

_THREAD_KINDS = (Kind.THREAD_X, Kind.THREAD_Y, Kind.THREAD_Z)
_MOST_WALKS = 3
_LONGEST_BOUND = 1 << 12
Claims = tuple[Index, ...]  # each must not be negative


@dataclass(frozen=True)
class Level:
    """A visible loop. `var` counts it, unless it runs once or is bound to blocks or threads."""

    name: str
    kind: Kind
    trips: Index
    var: Axis | None
    reduces: bool
    guests: tuple[Placed, ...]


@dataclass(frozen=True)
class Placed:
    """A stage in a launch. `exists` holds for the outputs that are computed, and `counts` for the terms of each.

    `virtual` are the virtual threads that it depends on, and `across` the threads that share its reduction.
    """

    block: Block
    box: Spans
    levels: tuple[Level, ...]
    point: tuple[Index, ...]
    exists: Claims
    counts: Claims
    virtual: tuple[Axis, ...]
    across: tuple[Axis, ...]

    @property
    def guests(self) -> list[Placed]:
        return [guest for level in self.levels for guest in level.guests]

    @property
    def tile(self) -> Spans:
        return self.box[: self.block.stage.rank]

    @property
    def room(self) -> list[Index]:
        """The extents of its scratch: those of its tile, or where one is symbolic but short, the most it can be."""
        return [as_index(x.extent.hi) if x.extent.hi <= _LONGEST_BOUND else x.extent for x in self.tile]

    @property
    def output_vars(self) -> set[Var]:
        return {var for index in self.point[: self.block.stage.rank] for var in index.vars}

    def family(self) -> Iterator[Placed]:
        yield self
        for guest in self.guests:
            yield from guest.family()

    def moved(self, values: Mapping[Axis, Index]) -> Placed:
        """The same stage, without guests, in another iteration of the loops around it."""
        point, exists = (tuple(index.substitute(values) for index in part) for part in (self.point, self.exists))
        box = tuple(Span.exactly(span.start.substitute(values), span.extent) for span in self.box)
        return replace(self, box=box, point=point, exists=exists)


@dataclass(frozen=True)
class Placement:
    """One launch. In `grid` and `threads`, the first changes fastest."""

    root: Placed
    grid: tuple[Axis, ...]
    threads: tuple[Axis, ...]

    @property
    def trips(self) -> dict[tuple[str, str], Index]:
        return {
            (placed.block.name, level.name): level.trips for placed in self.root.family() for level in placed.levels
        }


def is_shared(block: Block) -> bool:
    """Whether the threads of a block hold one copy of the stage between them."""
    cooperates = any(loop.kind.is_thread and not block.reduces(loop) for loop in block.visible)
    return block.is_in_scratch and (block.scope == "shared" or cooperates)


def place(nest: Nest, root: Block) -> Placement:
    """A block has as many threads along a dimension as the longest loop bound to it."""
    extents = dict.fromkeys(_THREAD_KINDS, 1)
    for _ in range(_MOST_WALKS):
        placer = _Placer(nest, extents)
        placed = placer.stage(root, whole(root), (), None, ())
        if all(axis.extent.hi == placer.extents[Kind(axis.name)] for axis in placer.bound):
            break
        extents = placer.extents
    else:
        raise ScheduleError(f"the stages in {root.name} need more threads, the more threads it has")
    threads = tuple(Axis(str(kind), as_index(count)) for kind, count in placer.extents.items() if count > 1)
    return Placement(placed, tuple(sorted(placer.grid, key=lambda axis: axis.name)), threads)


class _Placer:
    """`extents` grows with each bound loop, so a walk holds only if all in `bound` had the final ones."""

    def __init__(self, nest: Nest, extents: Mapping[Kind, int]) -> None:
        self.nest, self.extents = nest, dict(extents)
        self.grid, self.bound = list[Axis](), list[Axis]()
        self.threads: dict[Axis, None] = {}  # virtual ones too

    def stage(
        self,
        block: Block,
        box: Spans,
        outer: Sequence[Mapping[str, Spans]],
        host: _Walk | None,
        virtual: Sequence[Axis],
    ) -> Placed:
        """`outer` has the boxes at the sites around it. Its point must lie in each, or its operands might be absent."""
        walk, levels, across, virtual = _Walk(block, box, host), list[Level](), list[Axis](), list(virtual)
        for loop in block.visible:
            var = self._counter(block, loop, trips := walk.trips(loop))
            if loop.kind.is_thread and block.follows and any(var in span.start.vars for span in box):
                raise ScheduleError(f"{block.name}.{loop.name} is bound to {loop.kind}, as a loop around it already is")
            walk.enter(loop, ZERO if var is None else var.index)
            virtual += [var] if var and loop.kind is Kind.VIRTUAL_THREAD else []
            across += [var] if var and loop.kind.is_thread and block.reduces(loop) else []
            fusion, guests = block.fusion_of(loop.name), list[Placed]()
            if fusion is None or loop is fusion.pieces[-1]:
                site = Site(block.name, block.body_of(loop.name))
                attached = self.nest.attached(site)
                boxes = regions_inside(self.nest, site, tuple(walk.spans), self._cover) if attached else {}
                around = outer if not attached else [*outer, boxes]
                for guest in attached:
                    guests.append(self.stage(guest, boxes[guest.name], around, walk, virtual))
                outer = around
            counted = None if loop.kind.is_thread or loop.kind.is_block else var
            levels.append(Level(loop.name, loop.kind, trips, counted, block.reduces(loop), tuple(guests)))
        point, rank = tuple(span.start for span in walk.spans), block.stage.rank
        exists, counts = walk.claims(range(rank)), walk.claims(range(rank, len(point)))
        for known in (known for known in outer if next(iter(known)) != block.name):
            for at, span in zip(point[:rank], known[block.name], strict=False):
                exists += [at - span.start, span.last - at]
        exists, counts = ([x for x in dict.fromkeys(claims) if not is_nonneg(x)] for claims in (exists, counts))
        used = {var for index in (*point[:rank], *exists) for var in index.vars}
        if used.intersection(across):
            raise ScheduleError(f"the threads that share a reduction of {block.name} hold different outputs of it")
        own = tuple(axis for axis in virtual if axis in used and not is_shared(block))
        return Placed(block, box, tuple(levels), point, tuple(exists), tuple(counts), own, tuple(across))

    def _cover(self, block: Block, uses: Sequence[Use], extent: Index) -> Span:
        return fixed_box(uses, extent, list(self.threads) if is_shared(block) else [])

    def _counter(self, block: Block, loop: Loop, trips: Index) -> Axis | None:
        name = f"{block.name}.{loop.name}"
        if (loop.kind.is_thread or loop.kind is Kind.VIRTUAL_THREAD) and trips.value is None:
            raise ScheduleError(f"{name} runs {trips} times; split it by a number before you bind it to {loop.kind}")
        if loop.kind.is_thread:
            self.extents[loop.kind] = max(self.extents[loop.kind], trips.hi)
            trips = as_index(self.extents[loop.kind])
            self.bound.append(Axis(str(loop.kind), trips))
        if trips is ONE:
            return None
        var = Axis(str(loop.kind) if loop.kind.is_thread or loop.kind.is_block else name, trips)
        if loop.kind.is_thread or loop.kind is Kind.VIRTUAL_THREAD:
            self.threads[var] = None
        self.grid += [var] * loop.kind.is_block
        return var


class _Walk:
    """The spans of a stage's axes as its loops are entered, and the ends that its point must stay below."""

    def __init__(self, block: Block, box: Spans, host: _Walk | None) -> None:
        self.block, self.spans = block, list(box)
        self._ends = [[axis.extent, x.start + x.extent] for axis, x in zip(block.stage.all_axes, box, strict=True)]
        self._overruns: list[tuple[int, Index]] = []  # of the pieces of fused loops, by the axis of the first member
        self._count, self._left, self._limits = ZERO, ZERO, list[Index]()
        if host is not None and block.follows is not None:  # it must store each element once, as its host does
            self._overruns += [(0, claim) for _, claim in host._overruns]
            for ends, lead in zip(self._ends, block.follows, strict=False):
                ends += [] if lead is None else host._ends[lead]

    def trips(self, loop: Loop) -> Index:
        fusion = self.block.fusion_of(loop.name)
        if fusion is None:
            return ceil_div(self.spans[loop.axis].extent, loop.step)
        return ceil_div(product(self._radices(fusion)) if loop is fusion.pieces[0] else self._left, loop.step)

    def enter(self, loop: Loop, counter: Index) -> None:
        fusion = self.block.fusion_of(loop.name)
        if fusion is None:
            return self._narrow(loop, counter)
        if loop is fusion.pieces[0]:
            self._count, self._limits = ZERO, [product(self._radices(fusion))]
        self._count, self._left = self._count + counter * loop.step, loop.step
        self._limits.append(self._count + loop.step)
        if loop is fusion.pieces[-1]:
            self._overruns += [(loop.axis, limit - 1 - self._count) for limit in self._limits]
            radices = self._radices(fusion)
            for place, member in enumerate(self._members(fusion)):
                self._narrow(member, self._count // product(radices[place + 1 :]) % radices[place])
        return None

    def claims(self, axes: Sequence[int]) -> list[Index]:
        found = [claim for axis, claim in self._overruns if axis in axes]
        for axis in axes:
            at = self.spans[axis].start
            found += [at, *(end - 1 - at for end in self._ends[axis])]
        return found

    def _members(self, fusion: Fusion) -> list[Loop]:
        return [self.block.loops[self.block.position(member)] for member in fusion.members]

    def _radices(self, fusion: Fusion) -> list[Index]:
        extents, radices = [span.extent for span in self.spans], []
        for member in self._members(fusion):
            radices.append(ceil_div(extents[member.axis], member.step))
            extents[member.axis] = self._tile(member, extents[member.axis])
        return radices

    def _tile(self, loop: Loop, extent: Index) -> Index:
        """A whole axis is padded to whole tiles, so that one which is short keeps its shape among the threads."""
        is_first = loop is next(other for other in self.block.loops if other.axis == loop.axis)
        is_whole = is_first and extent is self.block.stage.all_axes[loop.axis].extent
        return loop.step if is_whole or (loop.step.value and extent.value is None) else minimum(loop.step, extent)

    def _narrow(self, loop: Loop, counter: Index) -> None:
        span = self.spans[loop.axis]
        self.spans[loop.axis] = span = Span.exactly(span.start + counter * loop.step, self._tile(loop, span.extent))
        self._ends[loop.axis].append(span.start + span.extent)
