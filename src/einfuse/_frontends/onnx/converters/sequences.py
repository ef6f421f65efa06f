"""Sequences and optionals."""

import onnx

from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import ONE
from einfuse._frontends.onnx.carrying import content
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.kinds import OptionalValue, SequenceValue
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import sequences, views
from einfuse._ops.builder import Builder, axis_of
from einfuse._ops.generators import full
from einfuse._tensor.ir import Tensor


def _items(node: Node) -> sequences.List:
    assert isinstance(node.x, SequenceValue)
    return node.x.items


@converts("SequenceEmpty")
def _empty(g: Builder, node: Node) -> Tensor:
    return SequenceValue(sequences.Listed(dtype_of(node["dtype"] or onnx.TensorProto.FLOAT)))


@converts("SequenceConstruct")
def _construct(g: Builder, node: Node) -> Tensor:
    return SequenceValue(sequences.Listed(node.x.dtype, tuple(node.operands)))


@converts("SequenceLength")
def _length(g: Builder, node: Node) -> Tensor:
    return full(g, [], build.index_value(_items(node).count))


@converts("SequenceAt")
def _at(g: Builder, node: Node) -> Tensor:
    return sequences.element_at(g, node.values, _items(node), node.entry(1))


@converts("SequenceInsert", "SequenceErase")
def _splice(g: Builder, node: Node) -> Tensor:
    new, place = (node.input(1), 2) if node.operator == "SequenceInsert" else (None, 1)
    position = node.entry(place) if node.optional(place) else None
    return SequenceValue(sequences.spliced(g, node.values, _items(node), position, new))


@converts("SplitToSequence")
def _split(g: Builder, node: Node) -> Tensor:
    axis, lengths = axis_of(node["axis"], node.x.rank), node.optional(1)
    if lengths is not None and lengths.rank:
        return SequenceValue(sequences.Listed(node.x.dtype, tuple(views.split(g, node.x, axis, node.extents(1)))))
    # The standard ignores `keepdims` beside a length, but PyTorch's `unbind` gives 1, and ONNX Runtime heeds it.
    size = node.extent(1) if lengths else ONE
    keeps_axis = bool(node["keepdims"]) or size is not ONE
    return SequenceValue(sequences.chunks(g, node.x, axis, size, keeps_axis))


@converts("ConcatFromSequence")
def _concat(g: Builder, node: Node) -> Tensor:
    return sequences.joined(g, _items(node), node["axis"], bool(node["new_axis"]))


@converts("Optional")
def _optional(g: Builder, node: Node) -> Tensor:
    if (x := node.optional(0)) is not None:
        items = x.items if isinstance(x, SequenceValue) else sequences.Listed(x.dtype, (x,))
        return OptionalValue(full(g, [], build.TRUE), items, not isinstance(x, SequenceValue))
    if (declared := node["type"]) is None:
        raise ProgramError("it has neither an input nor a type")
    is_tensor = declared.HasField("tensor_type")
    element = (declared if is_tensor else declared.sequence_type.elem_type).tensor_type
    return OptionalValue(full(g, [], build.FALSE), sequences.Listed(dtype_of(element.elem_type)), is_tensor)


@converts("OptionalHasElement")
def _has_element(g: Builder, node: Node) -> Tensor:
    x = node.optional(0)
    return x.present if isinstance(x, OptionalValue) else full(g, [], build.FALSE if x is None else build.TRUE)


@converts("OptionalGetElement")
def _get_element(g: Builder, node: Node) -> Tensor:
    return content(g, node, node.x)
