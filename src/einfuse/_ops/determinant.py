"""Determinants, by Gaussian elimination with partial pivoting: one column to a trip of a loop."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.control import loop
from einfuse._ops.generators import full
from einfuse._ops.reductions import arg_extreme
from einfuse._ops.scalars import div, mul, sub
from einfuse._tensor.ir import Reducer, Shape, Tensor


def determinant(g: Builder, x: Tensor) -> Tensor:
    """Of the matrices in the last two axes."""
    check_rank(x, 2)
    batch, n = x.shape[:-2], g.equate(x.shape[-2], x.shape[-1], "a matrix of {} rows and {} columns has no determinant")

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (a, so_far), done = states, trip[()]
        column = build.lookup(done, n)

        def size(i: Shape) -> Expr:
            return select(apply("le", done, build.index_value(i[-1])), apply("abs", a[(*i, column)]), -1)

        best = arg_extreme(g, g.compute("size", [*batch, n], size), -1, Reducer.MAX, last=False)

        def pivot_row(matrix: Shape, place: Index) -> Expr:
            return a[(*matrix, build.lookup(best[(*matrix, 0)], n), place)]

        def eliminated(i: Shape) -> Expr:
            """The pivot's place is taken by the row that it replaces. Rows that are done are never read again."""
            matrix, here = i[:-2], build.index_value(i[-2])
            source = build.lookup(select(apply("eq", here, best[(*matrix, 0)]), done, here), n)
            pivot = pivot_row(matrix, column)
            factor = select(apply("eq", pivot, 0), 0, div(a[(*matrix, source, column)], pivot))
            return sub(a[(*matrix, source, i[-1])], mul(factor, pivot_row(matrix, i[-1])))

        def extended(i: Shape) -> Expr:
            value = mul(so_far[i], pivot_row(i, column))
            return select(apply("eq", best[(*i, 0)], done), value, apply("neg", value))

        return [g.compute("eliminate", a.shape, eliminated), g.compute("determinant", batch, extended)]

    one = full(g, batch, build.const(1, x.dtype.accumulator))
    return cast(g, one if n.value == 0 else loop(g, n, [widen(g, x), one], step)[1], x.dtype)
