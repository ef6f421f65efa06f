"""Reads and writes at positions that come from data. Only `index` and `index_put` count from the end."""

from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._frontends.torch.call import Call, Value, converts
from einfuse._ops import arithmetic, indexing, subscripts, views
from einfuse._ops.broadcast import cast, elementwise, expand
from einfuse._ops.generators import full
from einfuse._ops.scalars import add, div, sub
from einfuse._ops.scans import cumulative
from einfuse._ops.subscripts import from_front_only
from einfuse._tensor.ir import Reducer, Shape, Tensor

_REDUCERS = {None: None, "add": Reducer.SUM, "sum": Reducer.SUM, "mean": Reducer.SUM, "amax": Reducer.MAX}
_REDUCERS |= {"multiply": Reducer.PRODUCT, "prod": Reducer.PRODUCT, "amin": Reducer.MIN}


def with_an_axis(c: Call, x: Tensor) -> Tensor:
    return x if x.rank else views.reshape(c.g, x, [1])


@converts("embedding")
def _embedding(c: Call, table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return _index_select(c, table, 0, indices)


@converts("index_select")
def _index_select(c: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return indexing.gather(c.g, with_an_axis(c, x), from_front_only(c.g, indices), dim)


@converts("gather")
def _gather(c: Call, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    return indexing.gather_elements(c.g, with_an_axis(c, x), from_front_only(c.g, with_an_axis(c, indices)), dim)


@converts("scatter scatter_add scatter_reduce")
def _scatter(
    c: Call, x: Tensor, dim: int, indices: Tensor, source: Value, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    x, indices = with_an_axis(c, x), from_front_only(c.g, with_an_axis(c, indices))
    values, reducer = c.tensor(source), _REDUCERS["add" if c.name == "scatter_add" else reduce]

    def scattered(base: Tensor, updates: Tensor, reducer: Reducer | None) -> Tensor:
        used = c.g.compute("updates", indices.shape, lambda i: updates[i[: updates.rank]])
        return indexing.scatter_elements(c.g, base, indices, used, dim, reducer)

    def reduced(base: Tensor, updates: Tensor) -> Tensor:
        if reducer is not None and not include_self:
            base = scattered(base, full(c.g, [], reducer.identity(base.dtype)), None)
        return scattered(base, updates, reducer)

    if reduce != "mean":
        return reduced(x, values)
    counts = reduced(expand(c.g, c.tensor(1), x.shape), c.tensor(1))
    return c.map(div if c.dtype.is_float else arithmetic.floor_divide, reduced(x, values), counts)


def _integers(indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not all(index.dtype.is_signed for index in given.values()):
        raise UnsupportedError("a mask selects a number of elements that depends on data")
    return given


@converts("index _unsafe_index")
def _index(c: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return subscripts.select(c.g, x, _integers(indices))


@converts("index_put _unsafe_index_put")
def _index_put(c: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    *whole, mask = indices
    if mask is None or mask.dtype is not DType.BOOL or any(whole) or values.size.value != 1:
        return subscripts.assign(c.g, x, _integers(indices), c.tensor(values), Reducer.SUM if accumulate else None)

    def body(i: Shape) -> Expr:
        value = c.scalar(values)
        return build.select(mask[i[len(whole) :][: mask.rank]], add(x[i], value) if accumulate else value, x[i])

    return c.g.compute("assign", x.shape, body)


@converts("masked_scatter")
def _masked_scatter(c: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask, source = (
        views.reshape(c.g, t, [-1]) for t in (expand(c.g, x, c.shape), expand(c.g, mask, c.shape), source)
    )
    counts = cumulative(c.g, cast(c.g, mask, DType.INT64), 0, Reducer.SUM, exclusive=False, reverse=False)
    places = elementwise(c.g, "place", lambda count: build.apply("max", sub(count, 1), 0), counts)
    return elementwise(c.g, "assign", build.select, mask, indexing.gather(c.g, source, places, 0), x)
