"""Lists of tensors. One whose length is known when compiling is a Python list, and costs nothing.

Any other is two tensors, which branches and loops carry like the rest: all the elements end to end, and a table with a
row for each element, of where it starts, its rank and its extents.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._base.limits import MOST_AXES_IN_A_SEQUENCE
from einfuse._expr import build
from einfuse._expr.build import apply, index_value
from einfuse._expr.index import ONE, ZERO, Index, as_index, ceil_div, minimum, product
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import concat
from einfuse._ops.builder import Builder, axis_of, is_positive, replaced
from einfuse._ops.generators import full, vector
from einfuse._ops.indexing import checked_position, gather
from einfuse._ops.scalars import add, div, mul, sub
from einfuse._ops.scans import cumulative
from einfuse._ops.values import DependsOnData, Values
from einfuse._ops.views import narrow, reshape, squeeze, transpose, unsqueeze
from einfuse._tensor.ir import Constant, Input, Reducer, Scatter, Shape, Tensor, ancestors, make_axes

_START, _RANK, _EXTENTS = range(3)
_WIDTH = _EXTENTS + MOST_AXES_IN_A_SEQUENCE
Outline = tuple[Index | None, ...]  # None for an extent that only the run can tell


@dataclass(frozen=True)
class Listed:
    dtype: DType
    items: tuple[Tensor, ...] = ()

    @property
    def count(self) -> Index:
        return as_index(len(self.items))


@dataclass(frozen=True)
class Ragged:
    """`outlines` has one entry for each rank that an element may have. It is None if they may have any."""

    data: Tensor
    table: Tensor
    outlines: frozenset[Outline] | None

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def count(self) -> Index:
        return self.table.shape[0]


@dataclass(frozen=True)
class _Chunks(Ragged):
    """The pieces of one tensor, which are read straight from it."""

    whole: Tensor
    axis: int
    size: Index
    keeps_axis: bool


List = Listed | Ragged


def merged(*groups: frozenset[Outline] | None) -> frozenset[Outline] | None:
    """What the elements of all these lists have in common."""
    by_rank: dict[int, Outline] = {}
    for group in groups:
        if group is None:
            return None
        for outline in group:
            pairs = zip(by_rank.get(len(outline), outline), outline, strict=True)
            by_rank[len(outline)] = tuple(m if m is n else None for m, n in pairs)
    return frozenset(by_rank.values())


def _row(start: Index, shape: Sequence[Index]) -> list[Index]:
    if len(shape) > MOST_AXES_IN_A_SEQUENCE:
        raise UnsupportedError(f"an element of a sequence may have at most {MOST_AXES_IN_A_SEQUENCE} axes")
    return [start, as_index(len(shape)), *shape, *[ZERO] * (MOST_AXES_IN_A_SEQUENCE - len(shape))]


def ragged(g: Builder, x: List, first: Index = ZERO) -> Ragged:
    """`first` is where a Python list's elements will start."""
    if isinstance(x, Ragged):
        return x
    if not x.items:
        return Ragged(full(g, [0], build.const(0, x.dtype)), full(g, [0, _WIDTH], index_value(0)), frozenset())
    starts = itertools.accumulate((item.size for item in x.items), initial=first)
    rows = [unsqueeze(g, vector(g, _row(at, item.shape)), [0]) for item, at in zip(x.items, starts, strict=False)]
    data = concat(g, [reshape(g, item, [item.size]) for item in x.items], 0)
    return Ragged(data, concat(g, rows, 0), merged(*(frozenset([g.resolve(item.shape)]) for item in x.items)))


def from_tensors(g: Builder, data: Tensor, table: Tensor, outlines: frozenset[Outline] | None) -> List:
    if not isinstance(table, Constant):
        return Ragged(data, table, outlines)
    shapes = [(row[_START], row[_EXTENTS:][: row[_RANK]]) for row in table.array.tolist()]
    return Listed(data.dtype, tuple(reshape(g, narrow(g, data, 0, at, int(np.prod(n))), n) for at, n in shapes))


def chunks(g: Builder, x: Tensor, axis: int, size: Index, keeps_axis: bool) -> List:
    """Pieces of `size` along an axis; the last may be shorter. Only those of size 1 can lose the axis."""
    g.require(size - 1, "the size of a piece must be positive, not {}", size)
    n, size = g.resolve([x.shape[axis], size])
    count, inner, slab = ceil_div(n, size), product(x.shape[axis + 1 :]), product(replaced(x.shape, axis))
    if count.value is not None:
        pieces = (_chunk(g, x, axis, size, keeps_axis, as_index(place)) for place in range(count.value))
        return Listed(x.dtype, tuple(pieces))

    def length(place: Index) -> Index:
        return ONE if size is ONE else minimum(size, n - place * size)

    def entry(i: Shape) -> Expr:
        row = _row(i[0] * size * slab, replaced(x.shape, axis, *[length(i[0])] * keeps_axis))
        value = index_value(0)
        for place in reversed(range(_WIDTH)):
            value = build.select(build.less(i[1], place + 1), index_value(row[place]), value)
        return value

    def element(i: Shape) -> Expr:
        place, offset = i[0] // (size * slab), index_value(i[0] % (size * slab))
        run = index_value(length(place) * inner)
        start = add(mul(div(offset, run), index_value(n * inner)), index_value(place * size * inner))
        return flat[build.lookup(add(start, apply("rem", offset, run)), x.size)]

    flat, shape = reshape(g, x, [x.size]), g.resolve(x.shape)
    outline = (*shape[:axis], *[ONE if size is ONE else None] * keeps_axis, *shape[axis + 1 :])
    data, table = g.compute("chunks", [x.size], element), g.compute("table", [count, _WIDTH], entry)
    return _Chunks(data, table, frozenset([outline]), x, axis, size, keeps_axis)


def _chunk(g: Builder, x: Tensor, axis: int, size: Index, keeps_axis: bool, place: Index) -> Tensor:
    piece = narrow(g, x, axis, place * size, ONE if size is ONE else minimum(size, x.shape[axis] - place * size))
    return piece if keeps_axis else squeeze(g, piece, [axis])


def _place(g: Builder, values: Values, position: Expr, count: Index, may_end: bool = False) -> Index:
    """A negative position counts from the end."""
    given = values.offset(position)
    message = "position {} is out of range for a sequence of {}"
    for room in (given + count, count - given - (not may_end)):
        g.require(room, message, given, count)
    return g.resolve([given + count * is_positive(-given)])[0]


def _outline(x: Ragged) -> Outline:
    if x.outlines is None:
        raise DependsOnData(sorted(source.name for source in ancestors([x.table]) if isinstance(source, Input)))
    if len(x.outlines) != 1:
        reason = "its elements differ in rank" if x.outlines else "nothing has been put in it yet"
        raise UnsupportedError(f"the rank of an element of the sequence is not known when compiling: {reason}")
    return next(iter(x.outlines))


def element_at(g: Builder, values: Values, x: List, position: Expr) -> Tensor:
    if x.count is ZERO:
        raise ProgramError("the sequence is empty")
    if isinstance(x, _Chunks) and x.size is ONE and position.sources:
        return gather(g, x.whole, full(g, [1] * x.keeps_axis, position), x.axis)
    if isinstance(x, _Chunks):
        return _chunk(g, x.whole, x.axis, x.size, x.keeps_axis, _place(g, values, position, x.count))
    if isinstance(x, Listed) and (known := values.known(position)) and known.value is not None:
        return x.items[_place(g, values, position, x.count).offset]
    x = ragged(g, x)
    row = checked_position(position, x.count)
    shape = [extent or g.measure(x.table[row, _EXTENTS + axis]) for axis, extent in enumerate(_outline(x))]
    start, size = g.measure(x.table[row, _START]), product(shape)
    g.require(x.data.size - start - size, "an element lies outside its sequence")
    return reshape(g, narrow(g, x.data, 0, start, size), shape)


def _start(g: Builder, x: Ragged, place: Index) -> Index:
    ends = concat(g, [narrow(g, x.table, 1, _START, 1), full(g, [1, 1], index_value(x.data.size))], 0)
    start = g.measure(ends[build.lookup(index_value(place), x.count + 1), 0])
    g.require(x.data.size - start, "an element lies outside its sequence")
    return start


def spliced(g: Builder, values: Values, x: List, position: Expr | None, new: Tensor | None) -> List:
    """With `new` inserted at `position`, or else without the element there. No position means the end."""
    if new is not None and new.dtype is not x.dtype:
        raise ProgramError(f"a sequence of {x.dtype} cannot take a tensor of {new.dtype}")
    items, lost = () if new is None else (new,), int(new is None)
    place = _place(g, values, position or index_value(x.count - lost), x.count, not lost)
    if isinstance(x, Listed) and place.value is not None:
        return Listed(x.dtype, (*x.items[: place.value], *items, *x.items[place.value + lost :]))
    x = ragged(g, x)
    if position is None and items:
        added = ragged(g, Listed(x.dtype, items), x.data.size)
        data, table = concat(g, [x.data, added.data], 0), concat(g, [x.table, added.table], 0)
        return Ragged(data, table, merged(x.outlines, added.outlines))
    start, end = _start(g, x, place), _start(g, x, place + lost)
    added, later = ragged(g, Listed(x.dtype, items), start), narrow(g, x.table, 0, place + lost, x.count - place - lost)
    shift = start + added.data.size - end
    moved = g.compute("table", later.shape, lambda i: add(later[i], index_value(shift * is_positive(_RANK - i[1]))))
    data = concat(g, [narrow(g, x.data, 0, 0, start), added.data, narrow(g, x.data, 0, end, x.data.size - end)], 0)
    table = concat(g, [narrow(g, x.table, 0, 0, place), added.table, moved], 0)
    return Ragged(data, table, merged(x.outlines, added.outlines))


def joined(g: Builder, x: List, axis: int, stacks: bool) -> Tensor:
    """The elements concatenated, along a new axis if `stacks`."""
    g.require(x.count - 1, "the sequence is empty")
    if isinstance(x, Listed):
        return concat(g, [unsqueeze(g, item, [axis]) if stacks else item for item in x.items], axis)
    outline = _outline(x)
    axis = axis_of(axis, len(outline) + stacks)

    def over_rows(reducer: Reducer, place: int) -> Expr:
        return g.reduce("extent", [], [x.count], reducer, lambda _, k: x.table[k[0], _EXTENTS + place])[()]

    def extent(place: int) -> Index:
        if place == axis and not stacks:
            return g.measure(over_rows(Reducer.SUM, place))
        most = over_rows(Reducer.MAX, place)
        g.insist(apply("eq", over_rows(Reducer.MIN, place), most), f"the elements differ along axis {place}")
        return g.measure(most)

    shape = [known or extent(place) for place, known in enumerate(outline)]
    if stacks or outline[axis] is not None:
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
        stack = transpose(g, reshape(g, x.data, [x.count, *shape]), order)
        return stack if stacks else reshape(g, stack, replaced(shape, axis, x.count * shape[axis]))
    if product(shape[:axis]) is ONE:
        return reshape(g, x.data, shape)
    return reshape(g, _interleaved(g, x, axis, product(shape[:axis]), shape[axis], product(shape[axis + 1 :])), shape)


def _interleaved(g: Builder, x: Ragged, axis: int, outer: Index, total: Index, inner: Index) -> Tensor:
    """Each place along the axis finds its element by a running count of those that have started."""
    firsts = g.compute("firsts", [x.count], lambda i: div(x.table[i[0], _START], index_value(outer * inner)))
    (each,) = make_axes([x.count])
    position, zeros = [build.lookup(firsts[each.index], total + 1)], full(g, [total + 1], index_value(0))
    counts = cumulative(
        g, Scatter("marks", zeros, [each], position, index_value(1), Reducer.SUM), 0, Reducer.SUM, False, False
    )

    def start(i: Shape) -> Expr:
        owner = build.lookup(sub(counts[i[1]], 1), x.count)
        row = add(mul(index_value(i[0]), x.table[owner, _EXTENTS + axis]), sub(index_value(i[1]), firsts[owner]))
        return add(mul(firsts[owner], index_value(outer)), row)

    starts, rows = g.compute("starts", [outer, total], start), reshape(g, x.data, [outer * total, inner])
    return g.compute("concat", [outer, total, inner], lambda i: rows[build.lookup(starts[i[:2]], outer * total), i[2]])
