"""Gathers and scatters."""

from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import indexing
from einfuse._ops.builder import Builder
from einfuse._tensor.ir import Reducer, Tensor

_REDUCTIONS = {
    None: None,
    "none": None,
    "add": Reducer.SUM,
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


@converts("Scatter", "ScatterElements")
def _scatter_elements(g: Builder, node: Node) -> Tensor:
    x, indices, updates = node.operands
    return indexing.scatter_elements(g, x, indices, updates, node["axis"], node.choice("reduction", _REDUCTIONS))


@converts("ScatterND")
def _scatter_nd(g: Builder, node: Node) -> Tensor:
    x, indices, updates = node.operands
    return indexing.scatter_nd(g, x, indices, updates, node.choice("reduction", _REDUCTIONS))


@converts("OneHot", static=(1,))
def _one_hot(g: Builder, node: Node) -> Tensor:
    values = node.input(2)
    g.equate_shapes(values.shape, [2], "the values and a pair")
    return indexing.one_hot(g, node.x, node.index(1), node["axis"], values[0], values[1])
