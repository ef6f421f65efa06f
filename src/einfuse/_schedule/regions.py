"""Which part of each stage is needed inside a loop. Legality and allocation use this one analysis, on every target.

Bounds come from interval arithmetic on the subscripts as written. A `Cover` makes a region of them. On a CPU that is
clipped to the stage, and the region found for an inner loop always lies within the one found for an outer loop. On a
GPU it is a box, which has the same extents in every thread and iteration, so that loops around barriers agree and
registers have fixed numbers. A box may therefore overhang its stage, and each point is guarded instead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einfuse._expr.build import conjuncts, marked
from einfuse._expr.index import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Atom,
    Axis,
    Binary,
    FloorDiv,
    Index,
    Mod,
    as_index,
    ceil_div,
    is_nonneg,
    maximum,
    minimum,
    product,
)
from einfuse._expr.scalar import Lookup
from einfuse._schedule.nest import Block, Nest, Site


class Interval(NamedTuple):
    """The first and last value. `spread` bounds their distance by sizes alone, if anything does."""

    first: Index
    last: Index
    spread: Index | None


@dataclass(frozen=True)
class Span:
    """`extent` values from `start`. `capacity` bounds the extent by sizes alone; `choices` may list its values."""

    start: Index
    extent: Index
    capacity: Index
    choices: frozenset[int] | None = None

    @staticmethod
    def exactly(start: Index, extent: Index) -> Span:
        return Span(start, extent, extent, None if extent.value is None else frozenset([extent.value]))

    @property
    def last(self) -> Index:
        return self.start + self.extent - 1


Spans = tuple[Span, ...]  # one for each of a stage's `all_axes`
Use = tuple[Index, Mapping[Axis, Span]]  # a subscript, and the spans of the stage that reads with it
Cover = Callable[[Block, Sequence[Use], Index], Span]  # for one axis of a block, given its uses and its extent


def whole(block: Block) -> Spans:
    return tuple(Span.exactly(ZERO, axis.extent) for axis in block.stage.all_axes)


def clipped(block: Block, uses: Sequence[Use], extent: Index) -> Span:
    """A CPU's cover: the least span that holds all that is used of the axis."""
    return _hull([_span_of(index, spans, extent) for index, spans in uses], extent)


def fixed_box(uses: Sequence[Use], extent: Index, sharers: Sequence[Axis]) -> Span:
    """A GPU's cover: a span of fixed extent, which holds what is used at every value of the `sharers`."""
    everyone, reaches = {axis: Span.exactly(ZERO, axis.extent) for axis in sharers}, []
    for index, spans in uses:
        own = _interval(index, spans, follows_remainders=True)
        starts = own and _interval(own.first, everyone, follows_remainders=True)
        if not (own and own.spread and starts and starts.spread):
            return Span.exactly(ZERO, extent)
        reaches.append((starts.first, starts.spread + own.spread))
    if not reaches or any((first - reaches[0][0]).value is None for first, _ in reaches):
        return Span.exactly(ZERO, extent)
    start, length = min((first for first, _ in reaches), key=lambda first: first.offset), ZERO
    for first, spread in reaches:
        length = maximum(length, first - start + spread + 1)
    return Span.exactly(start, length)


def regions_inside(nest: Nest, site: Site, host_spans: Spans, cover: Cover = clipped) -> dict[str, Spans]:
    """The spans of the host, and of each block within `site`, during one iteration of that loop."""
    regions = {site.stage: host_spans}
    for block in reversed(nest.blocks):
        if not nest.is_inside(block, site):
            continue
        full = whole(block)
        if block.follows is None:
            spatial = needed(nest, block, regions, cover)
        else:
            spatial = [full[axis] if lead is None else host_spans[lead] for axis, lead in enumerate(block.follows)]
        regions[block.name] = with_terms(block, spatial) if cover is clipped else (*spatial, *full[len(spatial) :])
    return regions


def with_terms(block: Block, spans: Sequence[Span]) -> Spans:
    """The spans of a block's output axes, and of the terms that those need: all but what is `skippable` for each."""
    stage = block.stage
    result = [*spans[: stage.rank], *whole(block)[stage.rank :]]
    for claim in conjuncts(marked(stage.body, "skippable")):
        places = [place for place in range(stage.rank, len(result)) if stage.all_axes[place] in claim.vars]
        if len(places) == 1:
            outputs = dict(zip(stage.axes, spans, strict=False))
            result[places[0]] = _where_possible(claim, stage.all_axes[places[0]], result[places[0]], outputs)
    return tuple(result)


def _where_possible(claim: Index, axis: Axis, span: Span, outputs: Mapping[Axis, Span]) -> Span:
    """The part of the axis's span where `slope * (axis // size) + rest >= 0` holds for some of the outputs."""
    atom = next(atom for atom in claim.atoms() if axis in atom.vars)
    slope, rest = claim.separate(atom)
    size = ONE if atom is axis else atom.b if isinstance(atom, FloorDiv) and atom.a is axis.index else ZERO
    is_signed = (slope.lo > 0 or slope.hi < 0) and _is_of_sizes(slope)
    if not is_signed or not size.value or axis in rest.vars or (interval := _interval(rest, outputs)) is None:
        return span
    start, end = span.start, span.start + span.extent
    if slope.lo > 0:
        start = minimum(maximum(start, ceil_div(-interval.last, slope) * size), end)
    else:
        end = maximum(minimum(end, (interval.last // -slope + 1) * size), start)
    extent = maximum(end - start, 0)
    return Span(start, extent, span.capacity) if extent.value is None else Span.exactly(start, extent)


def tight_trips(nest: Nest) -> dict[tuple[str, str], Index]:
    """The most iterations of each visible loop, by stage and loop, given the region that its stage computes."""
    trips: dict[tuple[str, str], Index] = {}

    def visit(block: Block, region: Spans) -> None:
        spans = list(region)
        for loop in block.loops:
            span = spans[loop.axis]
            count = trips[block.name, loop.name] = minimum(loop.trips, ceil_div(span.capacity, loop.step))
            start = span.start + Axis(f"{block.name}.{loop.name}", count).index * loop.step
            spans[loop.axis] = Span.exactly(start, minimum(loop.step, span.capacity))
            if guests := nest.attached(site := Site(block.name, loop.name)):
                regions = regions_inside(nest, site, tuple(spans))
                for guest in guests:
                    visit(guest, regions[guest.name])
        for fusion in block.fusions:
            rest = product(trips[block.name, member] for member in fusion.members)
            for piece in fusion.pieces:
                trips[block.name, piece.name], rest = ceil_div(rest, piece.step), minimum(rest, piece.step)

    for root in nest.blocks:
        if root.site is None:
            visit(root, whole(root))
    return trips


def needed(nest: Nest, block: Block, regions: Mapping[str, Spans], cover: Cover = clipped) -> list[Span]:
    """The region around all that the blocks in `regions` read of `block`."""
    uses: list[list[Use]] = [[] for _ in block.stage.axes]
    for reader in nest.readers(block.name):
        if reader.name in regions:
            spans = dict(zip(reader.stage.all_axes, regions[reader.name], strict=True))
            subscripts = [read.indices for read in reader.stage.reads if read.source.name == block.name]
            for found, indices in zip(uses, zip(*subscripts, strict=True), strict=True):
                found += [(index, spans) for index in dict.fromkeys(indices)]
    return [cover(block, found, extent) for found, extent in zip(uses, block.stage.shape, strict=True)]


def _span_of(index: Index, spans: Mapping[Axis, Span], extent: Index) -> Span:
    if isinstance(index.atom, Axis) and index.atom.extent is extent:
        return spans[index.atom]
    interval = _interval(index, spans)
    if interval is None:
        return Span.exactly(ZERO, extent)
    # What is proved of the subscript says nothing of the ends of an empty span.
    occupied = all(is_nonneg(spans[var].extent - 1) for var in index.vars if isinstance(var, Axis))
    inside = occupied and is_nonneg(index) and is_nonneg(extent - 1 - index) and _once(index)
    return _clipped(interval.first, interval.last, extent, inside)


def _once(index: Index) -> bool:
    """Interval arithmetic is exact when no axis occurs twice."""
    axes = [atom for atom in index.atoms() if isinstance(atom, Axis)]
    return len(axes) == len(set(axes)) and not any(isinstance(atom, Mod | Lookup) for atom in index.atoms())


def _clipped(first: Index, last: Index, extent: Index, inside: bool) -> Span:
    length = last - first + 1
    capacity = extent if length.hi >= min(extent.hi, LARGEST_SIZE) else minimum(extent, max(length.hi, 0))
    if _is_of_sizes(length) and is_nonneg(length) and is_nonneg(extent - length):
        capacity = length
    if not inside:
        first = maximum(first, 0)
        length = maximum(minimum(last, extent - 1) - first + 1, 0)
        first = minimum(first, extent)  # even an empty span must lie within the spans of outer loops
    elif not is_nonneg(length):
        length = maximum(length, 0)
    return Span.exactly(first, length) if length.value is not None else Span(first, length, capacity)


def _is_of_sizes(index: Index) -> bool:
    return not any(isinstance(var, Axis) for var in index.vars)


def _hull(spans: Sequence[Span], extent: Index) -> Span:
    if not spans:
        return Span.exactly(ZERO, ZERO)
    hull = spans[0]
    for span in spans[1:]:
        if span != hull:
            hull = _clipped(minimum(hull.start, span.start), maximum(hull.last, span.last), extent, inside=False)
    return hull


def _interval(index: Index, spans: Mapping[Axis, Span], follows_remainders: bool = False) -> Interval | None:
    """None if nothing is known but that the subscript is in range. Axes that have no span stay as they are.

    If it `follows_remainders`, one that does not wrap keeps its narrow range. That may be provable for an outer loop
    and not for an inner one, so the intervals then need not nest.
    """
    first = last = as_index(index.offset)
    spread: Index | None = ZERO
    for monomial, coefficient in index.terms:
        low, high, width = ONE, ONE, ZERO
        for atom in monomial:
            own = _atom_interval(atom, spans, follows_remainders)
            if own is None or (len(monomial) > 1 and not is_nonneg(atom.index)):
                return None
            if own.spread is None or (own.spread is not ZERO and width is not ZERO):
                spread = None
            else:
                width = width * own.first + low * own.spread
            low, high = low * own.first, high * own.last
        if coefficient < 0:
            low, high = high, low
        first, last = first + low * coefficient, last + high * coefficient
        spread = spread + width * abs(coefficient) if spread and _is_of_sizes(width) else None
    return Interval(first, last, spread)


def _atom_interval(atom: Atom, spans: Mapping[Axis, Span], follows_remainders: bool) -> Interval | None:
    if isinstance(atom, Axis) and atom in spans:
        return Interval(spans[atom].start, spans[atom].last, maximum(spans[atom].capacity, 1) - 1)
    if isinstance(atom, Lookup):
        return _below(atom.extent)
    if not isinstance(atom, Binary) or (atom.vars.isdisjoint(spans) and not atom.lookups):
        return Interval(atom.index, atom.index, ZERO)
    is_division = isinstance(atom, FloorDiv | Mod)
    anywhere = _below(atom.b) if isinstance(atom, Mod) and _is_of_sizes(atom.b) else None
    if isinstance(atom, Mod) and not follows_remainders:
        return anywhere
    a, b = _interval(atom.a, spans, follows_remainders), _interval(atom.b, spans, follows_remainders)
    if a is None or b is None or (is_division and b.first is not b.last):
        return anywhere
    first, last = atom.build(a.first, b.first), atom.build(a.last, b.last)
    if not is_division or a.spread is ZERO:
        return Interval(first, last, a.spread and b.spread and maximum(a.spread, b.spread))
    if a.spread is None or not _is_of_sizes(b.first):
        return anywhere if isinstance(atom, Mod) else Interval(first, last, None)
    wraps = (a.first + a.spread) // b.first - a.first // b.first
    if isinstance(atom, Mod):
        return Interval(first, first + a.last - a.first, a.spread) if wraps is ZERO else anywhere
    return Interval(first, last, wraps if wraps.value is not None else ceil_div(a.spread, maximum(b.first, 1)))


def _below(extent: Index) -> Interval:
    return Interval(ZERO, extent - 1, maximum(extent, 1) - 1)
