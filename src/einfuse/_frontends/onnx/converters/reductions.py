"""Reductions over axes."""

from collections.abc import Callable, Sequence
from functools import partial

from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import reductions
from einfuse._ops.builder import Builder, axes_of
from einfuse._ops.scans import cumulative
from einfuse._ops.views import squeeze
from einfuse._tensor.ir import Reducer, Tensor

_REDUCTIONS: dict[str, Callable[[Builder, Tensor, Sequence[int]], Tensor]] = {
    "ReduceL1": reductions.l1_norm,
    "ReduceL2": reductions.l2_norm,
    "ReduceLogSum": reductions.log_sum,
    "ReduceLogSumExp": reductions.log_sum_exp,
    "ReduceMax": partial(reductions.reduce, reducer=Reducer.MAX),
    "ReduceMean": reductions.mean,
    "ReduceMin": partial(reductions.reduce, reducer=Reducer.MIN),
    "ReduceProd": partial(reductions.reduce, reducer=Reducer.PRODUCT),
    "ReduceSum": reductions.total,
    "ReduceSumSquare": reductions.sum_of_squares,
}


@converts(*_REDUCTIONS, static=(1,))
def _reduce(g: Builder, node: Node) -> Tensor:
    everything = [] if node["noop_with_empty_axes"] else range(node.x.rank)
    axes = axes_of(node.integers("axes", 1) or everything, node.x.rank)
    y = _REDUCTIONS[node.operator](g, node.x, axes)
    return y if node["keepdims"] else squeeze(g, y, axes)


@converts("ArgMax", "ArgMin")
def _arg_extreme(g: Builder, node: Node) -> Tensor:
    reducer = Reducer.MAX if node.operator == "ArgMax" else Reducer.MIN
    y = reductions.arg_extreme(g, node.x, node["axis"], reducer, bool(node["select_last_index"]))
    return y if node["keepdims"] else squeeze(g, y, [node["axis"]])


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(g: Builder, node: Node) -> Tensor:
    pool = _REDUCTIONS["ReduceMax" if node.operator == "GlobalMaxPool" else "ReduceMean"]
    return pool(g, node.x, range(2, node.x.rank))


@converts("CumSum", "CumProd", static=(1,))
def _cumulative(g: Builder, node: Node) -> Tensor:
    axis, reducer = node.number(1), Reducer.SUM if node.operator == "CumSum" else Reducer.PRODUCT
    return cumulative(g, node.x, axis, reducer, bool(node["exclusive"]), bool(node["reverse"]))
