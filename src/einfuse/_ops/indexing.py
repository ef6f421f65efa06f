"""Reads and writes at positions that come from data. A negative index counts from the end; the run checks the rest."""

from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.scalars import add
from einfuse._tensor.ir import Reducer, Scatter, Shape, Tensor, indices_of, make_axes


def _from_front(value: Expr, extent: Index) -> Expr:
    value = build.cast(value, DType.INT64)
    return build.select(build.apply("lt", value, 0), add(value, build.index_value(extent)), value)


def _position(value: Expr, extent: Index) -> Index:
    return build.lookup(_from_front(value, extent), extent)


def gather(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`numpy.take`: the axes of `indices` take the place of `axis`."""
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank
    return g.compute(
        "gather",
        replaced(x.shape, axis, *indices.shape),
        lambda i: x[(*i[:axis], _position(indices[i[axis:end]], x.shape[axis]), *i[end:])],
    )


def _along_axis(g: Builder, x: Tensor, indices: Tensor, axis: int, i: Shape) -> Shape:
    check_rank(indices, x.rank, x.rank)
    axis = axis_of(axis, x.rank)
    for used, extent in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        g.require(extent - used, "the indices have an extent of {} where the data has only {}", used, extent)
    return replaced(i, axis, _position(indices[i], x.shape[axis]))


def gather_elements(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`numpy.take_along_axis`, without broadcasting."""
    return g.compute("gather", indices.shape, lambda i: x[_along_axis(g, x, indices, axis, i)])


def scatter_elements(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reducer: Reducer | None
) -> Tensor:
    """A copy of `x` with `updates` at the places that `gather_elements` reads."""
    axes = make_axes(g.equate_shapes(indices.shape, updates.shape, "indices and updates"))
    i = indices_of(axes)
    return Scatter("scatter", x, axes, _along_axis(g, x, indices, axis, i), updates[i], _on(reducer, x.dtype))


def _on(reducer: Reducer | None, dtype: DType) -> Reducer | None:
    logical: dict[Reducer | None, Reducer] = {Reducer.SUM: Reducer.ANY, Reducer.PRODUCT: Reducer.ALL}
    return logical.get(reducer, reducer) if dtype is DType.BOOL else reducer


def _tuple_length(x: Tensor, indices: Tensor, batch: int) -> int:
    check_rank(indices, batch + 1)
    length = indices.shape[-1].value
    if length is None or batch < 0 or batch + length > x.rank:
        raise ProgramError(f"index tuples of length {indices.shape[-1]} do not suit data of shape {list(x.shape)}")
    return length


def _by_tuple(x: Tensor, indices: Tensor, batch: int, i: Sequence[Index]) -> Shape:
    outer, inner = i[: indices.rank - 1], i[indices.rank - 1 :]
    looked_up = x.shape[batch : x.rank - len(inner)]
    return (*i[:batch], *(_position(indices[(*outer, k)], n) for k, n in enumerate(looked_up)), *inner)


def gather_nd(g: Builder, x: Tensor, indices: Tensor, batch: int) -> Tensor:
    """The last axis of `indices` holds subscripts of `x`, after the `batch` leading axes that the two share."""
    length = _tuple_length(x, indices, batch)
    g.equate_shapes(x.shape[:batch], indices.shape[:batch], "the batch axes of data and indices")
    shape = (*indices.shape[:-1], *x.shape[batch + length :])
    return g.compute("gather", shape, lambda i: x[_by_tuple(x, indices, batch, i)])


def scatter_nd(g: Builder, x: Tensor, indices: Tensor, updates: Tensor, reducer: Reducer | None) -> Tensor:
    """A copy of `x` with `updates` at the places that `gather_nd` reads."""
    shape = (*indices.shape[:-1], *x.shape[_tuple_length(x, indices, 0) :])
    axes = make_axes(g.equate_shapes(shape, updates.shape, "the indexed slices and the updates"))
    i = indices_of(axes)
    return Scatter("scatter", x, axes, _by_tuple(x, indices, 0, i), updates[i], _on(reducer, x.dtype))


def one_hot(g: Builder, indices: Tensor, depth: Index, axis: int, off: Expr, on: Expr) -> Tensor:
    """A new axis that holds `on` at each index and `off` elsewhere; an index out of range selects nothing."""
    axis = axis_of(axis, indices.rank + 1)
    g.require(depth, "the depth cannot be {}", depth)

    def body(i: Shape) -> Expr:
        wanted = _from_front(indices[replaced(i, axis)], depth)
        return build.select(build.apply("eq", wanted, build.index_value(i[axis])), on, off)

    return g.compute("one_hot", (*indices.shape[:axis], depth, *indices.shape[axis:]), body)
