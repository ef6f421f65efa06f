"""Reads and writes at positions that come from data. A negative index counts from the end; the run checks the rest."""

from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder, axes_of, axis_of, check_rank, replaced
from einfuse._ops.generators import full
from einfuse._ops.scalars import add, div, sub
from einfuse._ops.views import reshape
from einfuse._tensor.ir import Reducer, Scatter, Shape, Tensor, indices_of, make_axes


def _from_front(value: Expr, extent: Index) -> Expr:
    value = build.cast(value, DType.INT64)
    return build.select(build.apply("lt", value, 0), add(value, build.index_value(extent)), value)


def checked_position(value: Expr, extent: Index) -> Index:
    return build.lookup(_from_front(value, extent), extent)


def gather(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`numpy.take`: the axes of `indices` take the place of `axis`."""
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank
    return g.compute(
        "gather",
        replaced(x.shape, axis, *indices.shape),
        lambda i: x[(*i[:axis], checked_position(indices[i[axis:end]], x.shape[axis]), *i[end:])],
    )


def row(g: Builder, x: Tensor, place: Tensor) -> Tensor:
    """`x[place]` for a scalar that is not negative, such as the number of a loop's trip."""
    return g.compute("row", x.shape[1:], lambda i: x[(build.lookup(place[()], x.shape[0]), *i)])


def _along_axis(g: Builder, x: Tensor, indices: Tensor, axis: int, i: Shape) -> Shape:
    check_rank(indices, x.rank, x.rank)
    axis = axis_of(axis, x.rank)
    for used, extent in zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True):
        g.require(extent - used, "the indices have an extent of {} where the data has only {}", used, extent)
    return replaced(i, axis, checked_position(indices[i], x.shape[axis]))


def gather_elements(g: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`numpy.take_along_axis`, without broadcasting."""
    return g.compute("gather", indices.shape, lambda i: x[_along_axis(g, x, indices, axis, i)])


def scatter_elements(
    g: Builder, x: Tensor, indices: Tensor, updates: Tensor, axis: int, reducer: Reducer | None
) -> Tensor:
    """A copy of `x` with `updates` at the places that `gather_elements` reads."""
    axes = make_axes(g.equate_shapes(indices.shape, updates.shape, "indices and updates"))
    i = indices_of(axes)
    return Scatter("scatter", x, axes, _along_axis(g, x, indices, axis, i), updates[i], reducer_for(reducer, x.dtype))


def reducer_for(reducer: Reducer | None, dtype: DType) -> Reducer | None:
    logical: dict[Reducer | None, Reducer] = {Reducer.SUM: Reducer.ANY, Reducer.PRODUCT: Reducer.ALL}
    return logical.get(reducer, reducer) if dtype is DType.BOOL else reducer


def _tuple_length(x: Tensor, indices: Tensor, batch: int) -> int:
    check_rank(indices, batch + 1)
    length = indices.shape[-1].value
    if length is None:
        raise UnsupportedError(f"the length of the index tuples, {indices.shape[-1]}, must be a number; pin it")
    if batch < 0 or batch + length > x.rank:
        raise ProgramError(f"index tuples of length {indices.shape[-1]} do not suit data of shape {list(x.shape)}")
    return length


def _by_tuple(x: Tensor, indices: Tensor, batch: int, i: Sequence[Index]) -> Shape:
    outer, inner = i[: indices.rank - 1], i[indices.rank - 1 :]
    looked_up = x.shape[batch : x.rank - len(inner)]
    return (*i[:batch], *(checked_position(indices[(*outer, k)], n) for k, n in enumerate(looked_up)), *inner)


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
    return Scatter("scatter", x, axes, _by_tuple(x, indices, 0, i), updates[i], reducer_for(reducer, x.dtype))


def one_hot(g: Builder, indices: Tensor, depth: Index, axis: int, off: Expr, on: Expr) -> Tensor:
    """A new axis that holds `on` at each index and `off` elsewhere; an index out of range selects nothing."""
    axis = axis_of(axis, indices.rank + 1)
    g.require(depth, "the depth cannot be {}", depth)

    def body(i: Shape) -> Expr:
        wanted = _from_front(indices[replaced(i, axis)], depth)
        return build.select(build.apply("eq", wanted, build.index_value(i[axis])), on, off)

    return g.compute("one_hot", (*indices.shape[:axis], depth, *indices.shape[axis:]), body)


def scatter_flat(g: Builder, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """A copy of `x` with `updates` at `indices`, which count its elements in row-major order."""
    axes = make_axes(g.equate_shapes(indices.shape, updates.shape, "indices and updates"))
    i = indices_of(axes)
    flat = Scatter("scatter", reshape(g, x, [x.size]), axes, [build.lookup(indices[i], x.size)], updates[i])
    return reshape(g, flat, x.shape)


def scatter_mean(g: Builder, x: Tensor, updates: Tensor, scatter_sum: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The mean of each element of `x` and the updates that `scatter_sum` adds to it. Integers are rounded down."""
    if x.dtype is DType.BOOL:
        raise ProgramError("bool elements have no mean")
    wide = x.dtype.accumulator if x.dtype.is_float else DType.INT64 if x.dtype.is_signed else DType.UINT64
    sums = scatter_sum(cast(g, x, wide), cast(g, updates, wide))
    counts = scatter_sum(full(g, x.shape, build.const(1, wide)), full(g, updates.shape, build.const(1, wide)))

    def mean(total: Expr, count: Expr) -> Expr:
        return build.cast(div(total if wide.is_float else sub(total, build.apply("mod", total, count)), count), x.dtype)

    return elementwise(g, "mean", mean, sums, counts)


def write_rows(g: Builder, cache: Tensor, rows: Tensor, starts: Tensor | None, axis: int, circular: bool) -> Tensor:
    """A copy of `cache` with `rows` written along `axis`, from a start for each entry of the batch."""
    axis = axis_of(axis, cache.rank)
    check_rank(rows, cache.rank, cache.rank)
    g.equate_shapes(replaced(cache.shape, axis), replaced(rows.shape, axis), "the other axes of cache and update")
    n, axes = cache.shape[axis], make_axes(g.resolve(rows.shape))
    g.require(n - rows.shape[axis], "{} rows do not fit in a cache of {}", rows.shape[axis], n)
    i = indices_of(axes)
    place = build.index_value(i[axis])
    if starts is not None:
        g.equate_shapes(starts.shape, rows.shape[:1], "the write indices and the batch")
        place = add(starts[i[0]], place)
    place = build.apply("mod", place, build.index_value(n)) if circular else place
    return Scatter("scatter", cache, axes, replaced(i, axis, build.lookup(place, n)), rows[i])


def reverse_prefixes(g: Builder, x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """Reverse the first `lengths[b]` steps of each sequence `b`."""
    batch_axis, time_axis = axes_of([batch_axis, time_axis], x.rank)
    g.equate_shapes(lengths.shape, [x.shape[batch_axis]], "the lengths and the batch")

    def body(i: Shape) -> Expr:
        time, length = build.index_value(i[time_axis]), lengths[i[batch_axis]]
        source = build.select(build.apply("lt", time, length), sub(sub(length, 1), time), time)
        return x[replaced(i, time_axis, build.lookup(source, x.shape[time_axis]))]

    return g.compute("reverse", x.shape, body)
