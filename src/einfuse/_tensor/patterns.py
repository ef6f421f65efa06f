"""Recognises stages by how they read, and estimates their cost. Nothing here knows an operator's name."""

from collections import defaultdict
from collections.abc import Iterable

from einfuse._expr.build import cost_of
from einfuse._expr.index import Axis, Index, Size, product
from einfuse._expr.scalar import Expr, NonNeg, Op, Read, When, postorder
from einfuse._tensor.ir import Stage, Tensor

TYPICAL_SIZE = 64
_LARGE = 1 << 13
_LONGEST_SWITCH = 8
_LONG_CHAIN, _LONGEST_INLINE, _MOST_NODES_IN_A_CHAIN = 12, 40, 64
_CHEAP_CHOICE = 16  # instructions for which computing every side costs little


def estimate(index: Index, size: int = TYPICAL_SIZE) -> int:
    """The value of an extent if each symbolic size were `size`. It guides choices, never correctness."""
    return index.value if index.value is not None else index.evaluate(lambda var: size * isinstance(var, Size))


def modest_estimate(count: Index) -> int:
    """Of a number of elements. One that is large even at size 1 is taken to be a batch, which is often of one."""
    return least if (least := estimate(count, 1)) >= _LARGE else estimate(count)


def axes_in(item: Expr | Index) -> set[Axis]:
    return {var for var in item.vars if isinstance(var, Axis)}


def points(stage: Stage) -> Index:
    """How many times the body is evaluated."""
    return product(axis.extent for axis in stage.all_axes)


def instructions(body: Expr) -> int:
    return sum(map(cost_of, postorder([body])))


def is_long_chain(body: Expr) -> bool:
    """Whether the body is mostly costly functions, each of whose instructions waits for the one before."""
    costs = list(map(cost_of, postorder([body])))
    return _LONG_CHAIN <= max(costs) <= _LONGEST_INLINE and len(costs) <= _MOST_NODES_IN_A_CHAIN


def has_conditions(body: Expr) -> bool:
    return any(isinstance(node, When) for node in postorder([body]))


def tested_axes(body: Expr) -> set[Axis]:
    """Those that the body's conditions depend on."""
    return {axis for node in postorder([body]) if isinstance(node, When) for axis in axes_in(node.args[0])}


def switch_axes(stage: Stage) -> list[Axis]:
    """The short output axes that choose between costly expressions, and so are best unrolled."""
    tested = {
        var
        for node in postorder([stage.body])
        if isinstance(node, Op) and node.name == "select" and isinstance(node.args[0], NonNeg)
        for var in node.args[0].vars
        if len(node.args[0].vars) == 1
    }
    if instructions(stage.body) <= _CHEAP_CHOICE:
        return []
    return [axis for axis in stage.axes if axis in tested and 0 < (axis.extent.value or 0) <= _LONGEST_SWITCH]


def reduced_reads(stage: Stage) -> list[Read]:
    """The reads that change along the reduction."""
    return [read for read in stage.reads if not read.vars.isdisjoint(stage.reduce_axes)]


def sliding_axes(stage: Stage, read: Read) -> set[Axis]:
    """The output axes along which the read is a window: they share a subscript with a reduction axis, and overlap."""
    found = set()
    for index in read.indices:
        reach = sum(
            abs(estimate(stride)) * (estimate(axis.extent) - 1)
            for axis in stage.reduce_axes
            if (stride := index.stride(axis)) is not None
        )
        found |= {
            axis
            for axis in stage.axes
            if axis in index.vars and (stride := index.stride(axis)) is not None and abs(estimate(stride)) <= reach
        }
    return found


def column_axes(stage: Stage) -> list[Axis]:
    """Where a contraction's register tile can be a vector: some operand ignores the axis, and none slides on it."""
    reads = reduced_reads(stage)
    sliding = {axis for read in reads for axis in sliding_axes(stage, read)}
    return [
        axis for axis in stage.axes if axis not in sliding and 0 < sum(axis in read.vars for read in reads) < len(reads)
    ]


def consumers_of(tensors: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for operand in tensor.operands:
            consumers[operand].append(tensor)
    return consumers
