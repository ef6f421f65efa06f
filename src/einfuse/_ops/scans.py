"""Running sums and products, as reductions over blocks. The work is linear, where one triangle would be quadratic."""

from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO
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


def _inclusive(g: Builder, x: Tensor, axis: int, reducer: Reducer, levels: int) -> Tensor:
    n = x.shape[axis]
    is_last = n.hi <= 2 * _BLOCK or not levels

    def earlier(i: Shape, k: Shape) -> Expr:
        place = k[0] if is_last else i[axis] // _BLOCK * _BLOCK + k[0]
        return build.when(build.nonneg(i[axis] - place), x[replaced(i, axis, place)], reducer.identity(x.dtype))

    local = g.reduce("scan", x.shape, [n if is_last else _BLOCK], reducer, earlier)
    if is_last:
        return local
    shape = replaced(x.shape, axis, n // _BLOCK)
    blocks = g.reduce("blocks", shape, [_BLOCK], reducer, lambda i, k: x[replaced(i, axis, i[axis] * _BLOCK + k[0])])
    carried = _inclusive(g, blocks, axis, reducer, levels - 1)

    def with_carry(i: Shape) -> Expr:
        carry = carried[replaced(i, axis, i[axis] // _BLOCK - 1)]
        return build.when(build.less(i[axis], _BLOCK), local[i], reducer.combine(carry, local[i]))

    return g.compute("carry", x.shape, with_carry)
