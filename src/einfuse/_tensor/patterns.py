"""Recognises stages by how they read, and estimates their cost. Nothing here knows an operator's name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from einfuse._expr.build import cost_of
from einfuse._expr.index import Axis, Index, Size, product
from einfuse._expr.memo import remembered
from einfuse._expr.scalar import Expr, NonNeg, Op, Read, Source, When, postorder
from einfuse._tensor.ir import Reducer, Stage, Tensor

Key = TypeVar("Key")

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


@remembered
def instructions(body: Expr) -> int:
    return sum(map(cost_of, postorder([body])))


@remembered
def is_long_chain(body: Expr) -> bool:
    """Whether the body is mostly costly functions, each of whose instructions waits for the one before."""
    costs = list(map(cost_of, postorder([body])))
    return _LONG_CHAIN <= max(costs) <= _LONGEST_INLINE and len(costs) <= _MOST_NODES_IN_A_CHAIN


@remembered
def has_conditions(body: Expr) -> bool:
    return any(isinstance(node, When) for node in postorder([body]))


def tested_axes(body: Expr) -> set[Axis]:
    """Those that the body's conditions depend on."""
    return {axis for node in postorder([body]) if isinstance(node, When) for axis in axes_in(node.args[0])}


@remembered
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


def is_read_in_place(read: Read) -> bool:
    return all(isinstance(index.atom, Axis) for index in read.indices)


def in_step(stages: Sequence[Stage], axes: Mapping[Key, int], key: Callable[[Source], Key]) -> dict[Key, int]:
    """Given an axis of some stages, that of each which they are computed from, if it is always read at that index."""
    found, members, broken = dict(axes), set(map(key, stages)), set[Key]()
    for stage in reversed(stages):
        if key(stage) in broken:
            found.pop(key(stage), None)
        index = stage.all_axes[found[key(stage)]].index if key(stage) in found else None
        for read in stage.reads:
            if (source := key(read.source)) in members and source not in axes:
                place = read.indices.index(index) if read.indices.count(index) == 1 else None
                if place is None or found.setdefault(source, place) != place:
                    broken.add(source)
    return found


def carried_stage(stages: Iterable[Tensor]) -> Stage | None:
    """The one among them that carries an online softmax from block to block."""
    return next((x for x in stages if isinstance(x, Stage) and x.reducer is Reducer.SCALED_SUM), None)


def consumers_of(tensors: Iterable[Tensor]) -> dict[Tensor, list[Tensor]]:
    consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for operand in tensor.operands:
            consumers[operand].append(tensor)
    return consumers
