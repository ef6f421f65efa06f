"""Sums of products."""

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import broadcast_shapes, elementwise, elementwise_onto, subscripts
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.scalars import add, mul
from einfuse._tensor.ir import Reducer, Shape, Tensor


def matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """`numpy.matmul`."""
    check_rank(a, 1)
    check_rank(b, 1)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    depth = g.equate(a.shape[-1], b.shape[-min(b.rank, 2)], "cannot multiply rows of length {} by columns of length {}")
    batch = broadcast_shapes(g, a.shape[:-2], b.shape[:-2])

    def term(i: Shape, k: Shape) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) :][: len(rows)], i[len(batch) + len(rows) :]
        left, right = (subscripts(g, operand.shape[:-2], batch, outer) for operand in (a, b))
        return mul(a[left + row + k], b[right + k + column])

    return g.reduce("matmul", batch + rows + columns, [depth], Reducer.SUM, term)


def _scaled(value: Expr, factor: float) -> Expr:
    if value.dtype.is_float or factor.is_integer():
        return mul(value, factor if value.dtype.is_float else int(factor))
    return build.cast(mul(build.cast(value, DType.FLOAT64), factor), value.dtype)


def gemm(g: Builder, a: Tensor, b: Tensor, c: Tensor | None, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """`alpha * a @ b + beta * c` for a matrix `b`. As in BLAS, `c` is not read when `beta` is 0."""
    check_rank(b, 2, 2)
    y = matmul(g, a, b)
    if alpha != 1:
        y = elementwise(g, "scale", lambda value: _scaled(value, alpha), y)
    if c is None or beta == 0:
        return y
    return elementwise_onto(g, "bias", lambda value, bias: add(value, _scaled(bias, beta)), y, c)


def squared_distances(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """Between each row of `a` and each of `b`. Expanding the square would lose the digits of near pairs."""
    check_rank(a, 2, 2)
    check_rank(b, 2, 2)
    depth = g.equate(a.shape[1], b.shape[1], "cannot compare rows of length {} with rows of length {}")

    def term(i: Shape, k: Shape) -> Expr:
        difference = build.apply("sub", a[i[0], k[0]], b[i[1], k[0]])
        return mul(difference, difference)

    return g.reduce("distances", [a.shape[0], b.shape[0]], [depth], Reducer.SUM, term)
