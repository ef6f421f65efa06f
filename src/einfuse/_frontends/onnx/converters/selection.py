"""Sorting, and operators whose results have as many elements as the data decides."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import ZERO
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import selection, sorting, views
from einfuse._ops.builder import Builder
from einfuse._ops.suppression import non_max_suppression
from einfuse._tensor.ir import Tensor


@converts("TopK")
def _top_k(g: Builder, node: Node) -> Sequence[Tensor]:
    count = node.extent(1) if node.version >= 10 else ZERO + node["k"]
    return sorting.top_k(g, node.x, count, node["axis"], node["largest"] != 0)


@converts("NonZero")
def _nonzero(g: Builder, node: Node) -> Tensor:
    return selection.nonzero(g, node.x)


def _along_axis(g: Builder, node: Node) -> tuple[Tensor, int]:
    return (views.reshape(g, node.x, [node.x.size]), 0) if node["axis"] is None else (node.x, node["axis"])


@converts("Compress")
def _compress(g: Builder, node: Node) -> Tensor:
    x, axis = _along_axis(g, node)
    return selection.compress(g, x, node.input(1), axis)


@converts("Unique")
def _unique(g: Builder, node: Node) -> Sequence[Tensor]:
    return selection.unique(g, *_along_axis(g, node), bool(node["sorted"]))


@converts("NonMaxSuppression")
def _non_max_suppression(g: Builder, node: Node) -> Tensor:
    most = ZERO if node.optional(2) is None else node.values.count(node.entry(2))
    overlap = build.const(0, node.x.dtype) if node.optional(3) is None else node.scalar(3)
    threshold = None if node.optional(4) is None else node.scalar(4)
    is_centred = node.choice("center_point_box", {0: False, 1: True})
    return non_max_suppression(g, node.x, node.input(1), most, overlap, threshold, is_centred)
