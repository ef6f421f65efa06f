"""Which part of each stage is needed inside a loop. Legality and allocation both use this one analysis.

Bounds come from interval arithmetic on the subscripts as written, so the region found for an inner loop always lies
within the one found for an outer loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from einfuse._expr.build import marked
from einfuse._expr.index import (
    ONE,
    ZERO,
    Atom,
    Axis,
    FloorDiv,
    Index,
    Max,
    Min,
    Mod,
    Var,
    as_index,
    ceil_div,
    is_nonneg,
    maximum,
    minimum,
    product,
)
from einfuse._expr.scalar import Expr, Lookup, NonNeg, Op
from einfuse._schedule.nest import Block, Nest, Site

Interval = tuple[Index, Index]  # the first and last value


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


def whole(block: Block) -> Spans:
    return tuple(Span.exactly(ZERO, axis.extent) for axis in block.stage.all_axes)


def regions_inside(nest: Nest, site: Site, host_spans: Spans) -> dict[str, Spans]:
    """The spans of the host, and of each block within `site`, during one iteration of that loop."""
    regions = {site.stage: host_spans}
    for block in reversed(nest.blocks):
        if not nest.is_inside(block, site):
            continue
        full = whole(block)
        if block.follows is None:
            spatial = needed(nest, block, regions)
        else:
            spatial = [full[axis] if lead is None else host_spans[lead] for axis, lead in enumerate(block.follows)]
        regions[block.name] = with_terms(block, spatial)
    return regions


def with_terms(block: Block, spans: Sequence[Span]) -> Spans:
    """The spans of a block's output axes, and of the terms that those need: all but what is `skippable` for each."""
    stage = block.stage
    result = [*spans[: stage.rank], *whole(block)[stage.rank :]]
    for claim in _conjuncts(marked(stage.body, "skippable")):
        places = [place for place in range(stage.rank, len(result)) if stage.all_axes[place] in claim.vars]
        if len(places) == 1:
            outputs = dict(zip(stage.axes, spans, strict=False))
            result[places[0]] = _where_possible(claim, stage.all_axes[places[0]], result[places[0]], outputs)
    return tuple(result)


def _conjuncts(condition: Expr) -> list[Index]:
    """Indices that are not negative wherever the condition holds."""
    if isinstance(condition, Op) and condition.name == "and":
        return [claim for arg in condition.args for claim in _conjuncts(arg)]
    return [condition.index] if isinstance(condition, NonNeg) and not condition.index.lookups else []


def _where_possible(claim: Index, axis: Axis, span: Span, outputs: Mapping[Axis, Span]) -> Span:
    """The part of the axis's span where `slope * (axis // size) + rest >= 0` holds for some of the outputs."""
    atom = next(atom for atom in claim.atoms() if axis in atom.vars)
    slope, rest = claim.separate(atom)
    size = ONE if atom is axis else atom.b if isinstance(atom, FloorDiv) and atom.a is axis.index else ZERO
    if not slope.value or not size.value or axis in rest.vars or (interval := _interval(rest, outputs)) is None:
        return span
    start, end = span.start, span.start + span.extent
    if slope.value > 0:
        start = minimum(maximum(start, ceil_div(-interval[1], slope) * size), end)
    else:
        end = maximum(minimum(end, (interval[1] // -slope + 1) * size), start)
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


def needed(nest: Nest, block: Block, regions: Mapping[str, Spans]) -> list[Span]:
    """The box around all that the blocks in `regions` read of `block`."""
    wanted: list[list[Span]] = [[] for _ in block.stage.axes]
    for reader in nest.readers(block.name):
        if reader.name in regions:
            spans = dict(zip(reader.stage.all_axes, regions[reader.name], strict=True))
            for read in reader.stage.reads:
                if read.source.name == block.name:
                    for found, index, extent in zip(wanted, read.indices, block.stage.shape, strict=True):
                        found.append(_span_of(index, spans, extent))
    return [_hull(found, extent) for found, extent in zip(wanted, block.stage.shape, strict=True)]


def _span_of(index: Index, spans: Mapping[Axis, Span], extent: Index) -> Span:
    if isinstance(index.atom, Axis) and index.atom.extent is extent:
        return spans[index.atom]
    interval = _interval(index, spans)
    if interval is None:
        return Span.exactly(ZERO, extent)
    # What is proved of the subscript says nothing of the ends of an empty span.
    occupied = all(is_nonneg(spans[var].extent - 1) for var in index.vars if isinstance(var, Axis))
    inside = occupied and is_nonneg(index) and is_nonneg(extent - 1 - index) and _once(index)
    return _clipped(*interval, extent, inside)


def _once(index: Index) -> bool:
    """Interval arithmetic is exact when no axis occurs twice."""
    axes = [atom for atom in index.atoms() if isinstance(atom, Axis)]
    return len(axes) == len(set(axes)) and not any(isinstance(atom, Mod | Lookup) for atom in index.atoms())


def _clipped(first: Index, last: Index, extent: Index, inside: bool) -> Span:
    length = last - first + 1
    capacity = extent if length.hi >= extent.hi else minimum(extent, max(length.hi, 0))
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


def _interval(index: Index, spans: Mapping[Axis, Span]) -> Interval | None:
    first = last = as_index(index.offset)
    for monomial, coefficient in index.terms:
        low = high = ONE
        for atom in monomial:
            bounds = _atom_interval(atom, spans)
            if bounds is None or (len(monomial) > 1 and not is_nonneg(atom.index)):
                return None
            low, high = low * bounds[0], high * bounds[1]
        if coefficient < 0:
            low, high = high, low
        first, last = first + low * coefficient, last + high * coefficient
    return first, last


def _atom_interval(atom: Atom, spans: Mapping[Axis, Span]) -> Interval | None:
    if isinstance(atom, Axis):
        return spans[atom].start, spans[atom].last
    if isinstance(atom, Lookup):
        return ZERO, atom.extent - 1
    if isinstance(atom, Var) or (_is_of_sizes(atom.index) and not atom.lookups):
        return atom.index, atom.index
    assert isinstance(atom, FloorDiv | Mod | Min | Max)
    if isinstance(atom, Mod):
        return (ZERO, atom.b - 1) if _is_of_sizes(atom.b) else None
    a, b = _interval(atom.a, spans), _interval(atom.b, spans)
    if a is None or b is None or (isinstance(atom, FloorDiv) and b[0] is not b[1]):
        return None
    return atom.build(a[0], b[0]), atom.build(a[1], b[1])
