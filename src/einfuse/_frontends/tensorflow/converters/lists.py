"""Lists of tensors and `TensorArray`s. An array's contents travel as its `flow`, the last input of its operators."""

from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Index, maximum
from einfuse._frontends.tensorflow.node import Node, TensorList, converts
from einfuse._ops import indexing, reductions, subscripts
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.generators import full
from einfuse._ops.scalars import add, number
from einfuse._ops.subscripts import from_front_only
from einfuse._tensor.ir import Reducer, Tensor


def _list(node: Node) -> TensorList:
    return node.value(-1 if "Array" in node.operator else 0, TensorList)


def _length(g: Builder, node: Node) -> Index:
    items = _list(node)
    length = items.length
    if items.grows and items.is_changing:
        raise UnsupportedError("the length of a list is read in the loop that grows it")
    for places, _ in items.writes if items.grows else ():
        last = reductions.reduce(g, places, range(places.rank), Reducer.MAX)
        length = maximum(length, node.values.count(add(node.values.expressions(last)[0], 1)))
    return length


def _rows(g: Builder, node: Node) -> Tensor:
    """An item that was never written is zeros."""
    items = _list(node)
    rows = items.rows
    for places, values in items.writes:
        rows = rows or full(g, [_length(g, node), *values.shape[places.rank :]], build.const(0, values.dtype))
        rows = subscripts.assign(g, rows, {0: from_front_only(g, places)}, values, None)
    if rows is None or items.is_changing:
        raise UnsupportedError("a list is read before anything is written to it, or in the loop that writes it")
    return rows


@converts("TensorListReserve TensorArrayV3")
def _new(g: Builder, node: Node) -> list[TensorList]:
    return [TensorList(node.extents(-1, 1)[0], grows=node.get("dynamic_size", False))] * 2


@converts("TensorListFromTensor")
def _from_tensor(g: Builder, node: Node) -> TensorList:
    check_rank(node.x, 1)
    return TensorList(node.x.shape[0], node.x)


@converts("TensorListSetItem TensorArrayWriteV3 TensorArrayScatterV3")
def _write(g: Builder, node: Node) -> TensorList:
    items = _list(node)
    grows = items.grows or node.get("resize_if_index_out_of_bounds", False)
    return replace(items, writes=(*items.writes, (node.input(1), node.input(2))), grows=grows)


@converts("TensorListGetItem TensorArrayReadV3 TensorListGather TensorArrayGatherV3")
def _read(g: Builder, node: Node) -> Tensor:
    return indexing.gather(g, _rows(g, node), from_front_only(g, node.input(1)), 0)


@converts("TensorListStack")
def _stack(g: Builder, node: Node) -> Tensor:
    return _rows(g, node)


@converts("TensorListLength TensorArraySizeV3")
def _size(g: Builder, node: Node) -> Tensor:
    return full(g, [], number(_length(g, node), DType.INT32))
