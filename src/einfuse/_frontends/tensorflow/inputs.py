"""Turns placeholders into `Input`s, with the extents that the caller pins."""

from collections.abc import Mapping, Sequence
from typing import Any

from einfuse._base.errors import Error, InputError
from einfuse._expr.index import Size
from einfuse._frontends.tensorflow.files import dtype_of
from einfuse._frontends.tensorflow.graphs import Graph, label
from einfuse._frontends.tensorflow.node import attribute
from einfuse._tensor.ir import Input

_FIRST_WITH_SCALARS = 22  # before this version of graphs, a shape with no axes meant an unknown one


def declare_inputs(graph: Graph, version: int, shapes: Mapping[str, Sequence[int]]) -> list[Input]:
    """A placeholder whose default is a constant keeps it, unless its shape is pinned."""
    known = {name: node for name, node in graph.nodes.items() if node.op.startswith("Placeholder")}
    for name in shapes:
        if name not in known:
            raise InputError(f"the graph has no input {name!r}; its inputs are {', '.join(map(repr, known))}")
    unread, inputs = set(graph.unread()) if len(graph.nodes) > len(known) else set(), []
    for name, node in known.items():
        has_default = any(graph.operator(graph.origin(edge)) == "Const" for edge in graph.operands(name))
        if name in shapes or not (has_default or name in unread):
            try:
                inputs.append(_declared(node, version, shapes.get(name)))
            except Error as error:
                raise type(error)(f"{label(node)}: {error}") from None
    return inputs


def _declared(node: Any, version: int, pinned: Sequence[int] | None) -> Input:
    dtype, shape = dtype_of(attribute(node, "dtype")), attribute(node, "shape", None)
    if shape is None or shape.unknown_rank or (not shape.dim and version < _FIRST_WITH_SCALARS):
        if pinned is None:
            raise InputError("the graph does not give its rank; pin its shape")
        return Input(node.name, pinned, dtype)
    extents = [dimension.size for dimension in shape.dim]
    if pinned is None:
        return Input(node.name, [Size(f"{node.name}.{a}").index if n < 0 else n for a, n in enumerate(extents)], dtype)
    if len(pinned) != len(extents) or any(0 <= n != m for n, m in zip(extents, pinned, strict=True)):
        raise InputError(f"its shape is {extents}, so it cannot be {list(pinned)}")
    return Input(node.name, pinned, dtype)
