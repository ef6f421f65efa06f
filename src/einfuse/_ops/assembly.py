"""Operators whose elements come from one place or another, by position."""

import itertools
from collections.abc import Sequence
from typing import Literal

from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder, axis_of, check_rank, clamp, replaced
from einfuse._tensor.ir import Shape, Tensor

Border = Literal["edge", "reflect", "wrap"]


def concat(g: Builder, pieces: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_of(axis, pieces[0].rank)
    others = replaced(pieces[0].shape, axis)
    for piece in pieces:
        check_rank(piece, len(others) + 1, len(others) + 1)
        others = g.equate_shapes(others, replaced(piece.shape, axis), "the pieces' other axes")
    pieces = [piece for piece in pieces if piece.shape[axis] is not ZERO] or pieces[:1]
    starts = list(itertools.accumulate(g.resolve(piece.shape[axis] for piece in pieces), initial=ZERO))

    def choose(i: Shape, first: int, end: int) -> Expr:
        if end - first == 1:
            return pieces[first][replaced(i, axis, i[axis] - starts[first])]
        middle = (first + end) // 2
        return build.when(build.less(i[axis], starts[middle]), choose(i, first, middle), choose(i, middle, end))

    return g.compute("concat", (*others[:axis], starts[-1], *others[axis:]), lambda i: choose(i, 0, len(pieces)))


def _padded_shape(g: Builder, x: Tensor, widths: Sequence[tuple[Index, Index]]) -> list[Index]:
    shape = [extent + before + after for extent, (before, after) in zip(x.shape, widths, strict=True)]
    for extent in shape:
        g.require(extent, "negative padding leaves an extent of {}", extent)
    return shape


def pad(g: Builder, x: Tensor, widths: Sequence[tuple[Index, Index]], fill: Expr) -> Tensor:
    """Add `fill` before and after each axis. A negative width removes elements."""
    if all(before is ZERO and after is ZERO for before, after in widths):
        return x

    def body(i: Shape) -> Expr:
        position = [index - before for index, (before, _) in zip(i, widths, strict=True)]
        return build.when(build.all_of(map(build.within, position, g.resolve(x.shape))), x[position], fill)

    return g.compute("pad", _padded_shape(g, x, widths), body)


def extend(g: Builder, x: Tensor, widths: Sequence[tuple[Index, Index]], border: Border) -> Tensor:
    """Pad with elements of `x` itself: of those that are left, when a negative width removes some."""
    shape = _padded_shape(g, x, widths)

    def source(index: Index, extent: Index, padded: Index, width: tuple[Index, Index]) -> Index:
        before, after = width
        if before.hi <= 0 and after.hi <= 0:
            return index - before
        kept = extent + minimum(before, 0) + minimum(after, 0)
        g.require(kept - minimum(padded, 1), "an axis of {} elements has none to pad with", kept)
        return fold_back(index - maximum(before, 0), kept, border) + maximum(-before, 0)

    return g.compute("pad", shape, lambda i: x[list(map(source, i, x.shape, shape, widths))])


def fold_back(index: Index, extent: Index, border: Border) -> Index:
    """The place in `range(extent)` that stands for an index outside it."""
    if border == "edge":
        return clamp(index, 0, extent - 1)
    if border == "wrap":
        return index % extent
    period = 2 * extent - 2
    is_one_reflection = build.within(index + extent - 1, 3 * extent - 2) is build.TRUE
    phase = maximum(index, -index) if is_one_reflection else index % maximum(period, 1)
    return minimum(phase, period - phase)


def triangle(g: Builder, x: Tensor, diagonal: Expr, upper: bool) -> Tensor:
    """Zero all that lies below (if `upper`) or above a diagonal of the last two axes."""
    check_rank(x, 2)

    def body(i: Shape) -> Expr:
        offset = build.index_value(i[-1] - i[-2])
        return build.select(build.apply("le", *((diagonal, offset) if upper else (offset, diagonal))), x[i], 0)

    return g.compute("triangle", x.shape, body)
