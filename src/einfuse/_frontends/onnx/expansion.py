"""Counts the nodes that a model has once its functions are inlined. A few lines can stand for billions."""

from collections.abc import Callable, Iterable

import onnx

from einfuse._base.errors import UnsupportedError
from einfuse._frontends.onnx.graphs import label

DEEPEST_NESTING = 100
_MOST_NODES = 1_000_000


def check_expansion(
    nodes: Iterable[onnx.NodeProto], function_of: Callable[[onnx.NodeProto], onnx.FunctionProto | None]
) -> None:
    counts: dict[int, int] = {}

    def count(node: onnx.NodeProto, depth: int) -> int:
        """What is nested too deeply, or calls itself, is left for the importer to refuse."""
        if depth > DEEPEST_NESTING:
            return 1
        if (function := function_of(node)) is None:
            return 1 + sum(count(inner, depth + 1) for attribute in node.attribute for inner in attribute.g.node)
        if id(function) not in counts:
            counts[id(function)] = 1
            counts[id(function)] += sum(count(inner, depth + 1) for inner in function.node)
        return counts[id(function)]

    total = 0
    for node in nodes:
        if (total := total + count(node, 0)) > _MOST_NODES:
            raise UnsupportedError(f"{label(node)}: with functions inlined, the model has over {_MOST_NODES:,} nodes")
