"""Reads and writes at positions that come from data. Only `index` and `index_put` count from the end."""

from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._frontends.torch.call import Call, Int, Value, converts
from einfuse._ops import arithmetic, indexing, subscripts, views
from einfuse._ops.broadcast import cast, elementwise, expand
from einfuse._ops.generators import full
from einfuse._ops.scalars import add, div, mul, sub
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


@converts("bucketize searchsorted")
def _search(
    c: Call, a: Value, b: Value, out_int32: bool, right: bool, side: str | None = None, sorter: object = None
) -> Tensor:
    """Counts the boundaries that each value is past, in any order."""
    dtype, test = c.promoted(0, 1), "lt" if right or side == "right" else "le"
    values, edges = (c.tensor(x, dtype) for x in ((a, b) if c.name == "bucketize" else (b, a)))

    def is_past(i: Shape, k: Shape) -> Expr:
        return build.cast(build.apply("not", build.apply(test, values[i], edges[i[: edges.rank - 1] + k])), c.dtype)

    return c.g.reduce("search", c.shape, edges.shape[-1:], Reducer.SUM, is_past)


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    c: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int,
) -> list[Tensor]:
    """The sum, mean or maximum of each bag's rows. Those that belong to none go to a spare bag after the last."""
    g, (bags, width), wide = c.g, c.shape, c.dtype.accumulator
    marks = subscripts.assign(
        g, full(g, [indices.size + 1], c.scalar(0, DType.INT64)), {0: offsets}, c.tensor(1, DType.INT64), Reducer.SUM
    )
    starts = cumulative(g, marks, 0, Reducer.SUM, exclusive=False, reverse=False)
    spare = build.index_value(bags)
    owners = g.compute(
        "bag", indices.shape, lambda i: build.select(build.apply("eq", indices[i], padding), spare, sub(starts[i], 1))
    )

    def combined(values: Tensor, columns: Int, reducer: Reducer) -> Tensor:
        blank = full(g, [bags + 1, columns], reducer.identity(wide))
        return views.narrow(g, subscripts.assign(g, blank, {0: owners}, c.tensor(values, wide), reducer), 0, 0, bags)

    rows = _index_select(c, table, 0, indices)
    rows = rows if weights is None else c.map(mul, rows, views.unsqueeze(g, weights, [1]))
    totals, counts = (
        combined(rows, width, Reducer.MAX if mode == 2 else Reducer.SUM),
        combined(c.tensor(1), 1, Reducer.SUM),
    )
    return [c.map(lambda x, n: build.select(build.apply("eq", n, 0), 0, div(x, n) if mode == 1 else x), totals, counts)]
