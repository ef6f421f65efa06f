"""Gathers and scatters."""

from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import indexing
from einfuse._ops.builder import Builder
from einfuse._tensor.ir import Reducer, Tensor

_REDUCTIONS = {
    None: None,
    "none": None,
    "add": Reducer.SUM,
    "mean": Reducer.SUM,
    "mul": Reducer.PRODUCT,
    "max": Reducer.MAX,
    "min": Reducer.MIN,
}


@converts("Gather")
def _gather(g: Builder, node: Node) -> Tensor:
    return indexing.gather(g, node.x, node.input(1), node["axis"])


@converts("GatherElements")
def _gather_elements(g: Builder, node: Node) -> Tensor:
    return indexing.gather_elements(g, node.x, node.input(1), node["axis"])


@converts("GatherND")
def _gather_nd(g: Builder, node: Node) -> Tensor:
    return indexing.gather_nd(g, node.x, node.input(1), node["batch_dims"] or 0)


@converts("Scatter", "ScatterElements", "ScatterND")
def _scatter(g: Builder, node: Node) -> Tensor:
    x, indices, updates = node.operands
    reducer = node.choice("reduction", _REDUCTIONS)

    def scatter(base: Tensor, values: Tensor) -> Tensor:
        if node.operator == "ScatterND":
            return indexing.scatter_nd(g, base, indices, values, reducer)
        return indexing.scatter_elements(g, base, indices, values, node["axis"], reducer)

    return indexing.scatter_mean(g, x, updates, scatter) if node["reduction"] == "mean" else scatter(x, updates)


@converts("OneHot")
def _one_hot(g: Builder, node: Node) -> Tensor:
    values = node.input(2)
    g.equate_shapes(values.shape, [2], "the values and a pair")
    return indexing.one_hot(g, node.x, node.extent(1), node["axis"], values[0], values[1])


@converts("TensorScatter")
def _tensor_scatter(g: Builder, node: Node) -> Tensor:
    circular = node.choice("mode", {"linear": False, "circular": True})
    return indexing.write_rows(g, node.x, node.input(1), node.optional(2), node["axis"], circular)


@converts("ReverseSequence")
def _reverse_sequence(g: Builder, node: Node) -> Tensor:
    return indexing.reverse_prefixes(g, node.x, node.input(1), node["batch_axis"], node["time_axis"])
