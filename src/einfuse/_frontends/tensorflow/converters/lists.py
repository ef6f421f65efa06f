"""Lists of tensors and `TensorArray`s, whose lengths and indices are known once loops are unrolled.

An array's contents travel as its `flow`, which is the last input of each of its operators.
"""

from collections.abc import Iterable, Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._frontends.tensorflow.converters.shapes import stack, unstack
from einfuse._frontends.tensorflow.node import Node, TensorList, converts
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.generators import full
from einfuse._tensor.ir import Tensor

_LONGEST = 1 << 16


def _items(node: Node) -> tuple[Tensor | None, ...]:
    return node.value(-1 if "Array" in node.operator else 0, TensorList).items


def _rows(g: Builder, node: Node, x: Tensor) -> list[Tensor]:
    check_rank(x, 1)
    return unstack(g, x, 0, node.values.number(x.shape[0]))


def _written(items: Sequence[Tensor | None], changes: Iterable[tuple[int, Tensor | None]]) -> TensorList:
    new = list(items)
    for place, item in changes:
        if not 0 <= place < _LONGEST:
            raise UnsupportedError(f"a list cannot have an item {place}")
        new += [None] * (place + 1 - len(new))
        new[place] = item
    return TensorList(tuple(new))


def _read(g: Builder, node: Node, places: Iterable[int]) -> list[Tensor]:
    """An item that was never written is zeros."""
    items = _items(node)
    if (example := next(filter(None, items), None)) is None:
        raise UnsupportedError("a list is read before anything is written to it")
    if wrong := [place for place in places if not 0 <= place < len(items)]:
        raise ProgramError(f"a list of {len(items)} has no item {wrong[0]}")
    return [items[place] or full(g, example.shape, build.const(0, example.dtype)) for place in places]


@converts("TensorListReserve TensorArrayV3 EmptyTensorList")
def _new(g: Builder, node: Node) -> list[TensorList]:
    count = 0 if node.operator == "EmptyTensorList" else node.number(-1)
    return [_written([], [(count - 1, None)] if count else [])] * (2 if "Array" in node.operator else 1)


@converts("TensorListFromTensor")
def _from_tensor(g: Builder, node: Node) -> TensorList:
    return TensorList(tuple(_rows(g, node, node.x)))


@converts("TensorArrayScatterV3")
def _scatter(g: Builder, node: Node) -> TensorList:
    return _written(_items(node), zip(node.numbers(1), _rows(g, node, node.input(2)), strict=True))


@converts("TensorListSetItem TensorArrayWriteV3")
def _set(g: Builder, node: Node) -> TensorList:
    return _written(_items(node), [(node.number(1), node.input(2))])


@converts("TensorListPushBack")
def _append(g: Builder, node: Node) -> TensorList:
    return TensorList((*_items(node), node.input(1)))


@converts("TensorListGetItem TensorArrayReadV3")
def _get(g: Builder, node: Node) -> Tensor:
    return _read(g, node, [node.number(1)])[0]


@converts("TensorListStack TensorListGather TensorArrayGatherV3")
def _stack(g: Builder, node: Node) -> Tensor:
    return stack(g, _read(g, node, node.numbers(1) if "Gather" in node.operator else range(len(_items(node)))), 0)


@converts("TensorListLength TensorArraySizeV3")
def _length(g: Builder, node: Node) -> Tensor:
    return full(g, [], build.const(len(_items(node)), DType.INT32))
