"""Reads and writes at positions that come from data, where a negative index is a mistake; and reductions."""

from collections.abc import Callable, Sequence
from functools import partial

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._frontends.tensorflow.node import Node, converts
from einfuse._ops import indexing, reductions, selection, sorting, views
from einfuse._ops.broadcast import cast
from einfuse._ops.builder import Builder, axis_of
from einfuse._ops.generators import full
from einfuse._ops.scans import cumulative
from einfuse._ops.subscripts import from_front_only
from einfuse._ops.suppression import non_max_suppression
from einfuse._tensor.ir import Reducer, Tensor

_REDUCERS = {"Sum": Reducer.SUM, "Prod": Reducer.PRODUCT, "Max": Reducer.MAX, "Min": Reducer.MIN}
_REDUCERS |= {"All": Reducer.ALL, "Any": Reducer.ANY, "Add": Reducer.SUM}
_REDUCTIONS: dict[str, Callable[[Builder, Tensor, Sequence[int]], Tensor]] = {
    **{name: partial(reductions.reduce, reducer=reducer) for name, reducer in _REDUCERS.items() if name != "Add"},
    "Mean": reductions.mean,
    "EuclideanNorm": reductions.l2_norm,
}


@converts("Gather GatherV2 ResourceGather")
def _gather(g: Builder, node: Node) -> Tensor:
    x, indices, batch = node.x, node.input(1), node.get("batch_dims", 0)
    batch += indices.rank * (batch < 0)
    axis = axis_of(node.number(2) if node.operator == "GatherV2" else batch, x.rank)
    g.equate_shapes(x.shape[:batch], indices.shape[:batch], "the batch axes of data and indices")
    end, n = axis + indices.rank - batch, x.shape[axis]
    shape = (*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :])
    return g.compute(
        "gather", shape, lambda i: x[(*i[:axis], build.lookup(indices[i[:batch] + i[axis:end]], n), *i[end:])]
    )


@converts("GatherNd")
def _gather_nd(g: Builder, node: Node) -> Tensor:
    return indexing.gather_nd(g, node.x, from_front_only(g, node.input(1)), 0)


@converts("ScatterNd")
def _scatter_nd(g: Builder, node: Node) -> Tensor:
    zeros = full(g, node.extents(2), build.const(0, node.input(1).dtype))
    return indexing.scatter_nd(g, zeros, from_front_only(g, node.x), node.input(1), Reducer.SUM)


@converts("TensorScatterUpdate TensorScatterAdd TensorScatterMax TensorScatterMin")
def _tensor_scatter(g: Builder, node: Node) -> Tensor:
    reducer = _REDUCERS.get(node.operator.removeprefix("TensorScatter"))
    return indexing.scatter_nd(g, node.x, from_front_only(g, node.input(1)), node.input(2), reducer)


@converts("OneHot")
def _one_hot(g: Builder, node: Node) -> Tensor:
    indices, (depth,) = from_front_only(g, node.x), node.extents(1, 1)
    return indexing.one_hot(g, indices, depth, node.get("axis", -1), node.scalar(3), node.scalar(2))


@converts("ReverseSequence")
def _reverse_sequence(g: Builder, node: Node) -> Tensor:
    lengths = cast(g, node.input(1), DType.INT64)
    return indexing.reverse_prefixes(g, node.x, lengths, node.get("batch_dim", 0), node.get("seq_dim"))


@converts(" ".join(_REDUCTIONS))
def _reduce(g: Builder, node: Node) -> Tensor:
    axes = sorted({axis_of(axis, node.x.rank) for axis in node.numbers(1)})
    y = _REDUCTIONS[node.operator](g, node.x, axes)
    return y if node.get("keep_dims", False) else views.squeeze(g, y, axes)


@converts("ArgMax ArgMin")
def _arg_extreme(g: Builder, node: Node) -> Tensor:
    y = reductions.arg_extreme(g, node.x, node.number(1), _REDUCERS[node.operator[3:]], last=False)
    return cast(g, views.squeeze(g, y, [node.number(1)]), node.dtype("output_type", DType.INT64))


@converts("Cumsum Cumprod")
def _cumulative(g: Builder, node: Node) -> Tensor:
    reducer = _REDUCERS[node.operator[3:].title()]
    return cumulative(g, node.x, node.number(1), reducer, node.get("exclusive", False), node.get("reverse", False))


@converts("TopKV2")
def _top_k(g: Builder, node: Node) -> list[Tensor]:
    values, places = sorting.top_k(g, node.x, node.extents(1, 1)[0], -1, largest=True)
    return [values, cast(g, places, node.dtype("index_type", DType.INT32))]


@converts("Where")
def _where(g: Builder, node: Node) -> Tensor:
    return views.transpose(g, selection.nonzero(g, node.x), [1, 0])


@converts("NonMaxSuppressionV2 NonMaxSuppressionV3")
def _suppress(g: Builder, node: Node) -> Tensor:
    boxes, scores = views.unsqueeze(g, node.x, [0]), views.unsqueeze(g, node.input(1), [0, 1])
    threshold = node.scalar(4) if node.operator.endswith("V3") else None
    rows = non_max_suppression(g, boxes, scores, node.extents(2, 1)[0], node.scalar(3), threshold, False)
    return g.compute("box", rows.shape[:1], lambda i: build.cast(rows[i[0], 2], DType.INT32))
