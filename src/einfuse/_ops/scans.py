"""Running sums and products, as reductions over blocks. The work is linear, where one triangle would be quadratic."""

from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, ceil_div
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import pad
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder, axis_of, replaced
from einfuse._ops.views import narrow
from einfuse._tensor.ir import Reducer, Shape, Tensor

_BLOCK = 16
_LEVELS = 4  # what is left after these is one triangle, over a 65,536th of the axis


def cumulative(g: Builder, x: Tensor, axis: int, reducer: Reducer, exclusive: bool, reverse: bool) -> Tensor:
    """Each element combined with all before it, or after it if `reverse`; `exclusive` leaves itself out."""
    axis = axis_of(axis, x.rank)
    n, y = x.shape[axis], widen(g, x)
    if reverse:
        y = narrow(g, y, axis, n - 1, n, -1)
    y = _inclusive(g, y, axis, reducer, _LEVELS)
    if exclusive:
        y = pad(g, y, [(ONE, -ONE) if a == axis else (ZERO, ZERO) for a in range(x.rank)], reducer.identity(y.dtype))
    return cast(g, narrow(g, y, axis, n - 1, n, -1) if reverse else y, x.dtype)


def _triangle(g: Builder, x: Tensor, axis: int, reducer: Reducer) -> Tensor:
    def earlier(i: Shape, k: Shape) -> Expr:
        return build.select(build.nonneg(i[axis] - k[0]), x[replaced(i, axis, *k)], reducer.identity(x.dtype))

    return g.reduce("scan", x.shape, [x.shape[axis]], reducer, earlier)


def _inclusive(g: Builder, x: Tensor, axis: int, reducer: Reducer, levels: int) -> Tensor:
    n, identity = x.shape[axis], reducer.identity(x.dtype)
    if n.hi <= 2 * _BLOCK or not levels:
        return _triangle(g, x, axis, reducer)

    def blocked(i: Shape) -> Expr:
        place = i[axis] * _BLOCK + i[axis + 1]
        return build.when(build.less(place, n), x[(*i[:axis], place, *i[axis + 2 :])], identity)

    shape = replaced(x.shape, axis, ceil_div(n, _BLOCK), _BLOCK)
    local = _triangle(g, g.compute("blocks", shape, blocked), axis + 1, reducer)
    totals = g.compute("totals", replaced(shape, axis + 1), lambda i: local[replaced(i, axis, i[axis], _BLOCK - 1)])
    carried = _inclusive(g, totals, axis, reducer, levels - 1)

    def with_carry(i: Shape) -> Expr:
        carry = carried[(*i[:axis], i[axis] - 1, *i[axis + 2 :])]
        return reducer.combine(build.when(build.less(0, i[axis]), carry, identity), local[i])

    whole = g.compute("carry", shape, with_carry)
    return g.compute("scan", x.shape, lambda i: whole[replaced(i, axis, i[axis] // _BLOCK, i[axis] % _BLOCK)])
