"""Sorts integers by a bitonic network. Each trip of a loop sweeps the data once, and makes four of its passes.

The numbers lie in rows of 16 lanes, and most passes compare whole rows. A lane holds a sequence of its own if there are
many. Otherwise it holds a sixteenth of one, and only the last four merges compare the lanes with each other.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.build import apply, index_value, select
from einfuse._expr.index import Index, ceil_div, product
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder
from einfuse._ops.control import loop
from einfuse._ops.indexing import row
from einfuse._ops.views import flat_index, reshape, unflatten
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor
from einfuse._tensor.patterns import estimate

_PASSES = 4  # of a sweep. They are also the bits of a lane's number
_LANES = 1 << _PASSES
_SIDE = 4  # a sweep's 16 operands are a square, whose two short axes are unrolled
_MOST_BITS = 32
_NEVER = 62  # a bit that no place has


def ascending(g: Builder, x: Tensor) -> Tensor:
    """int32 or int64 numbers, sorted along the last axis."""
    *leading, n = x.shape
    count = product(leading)
    rows, is_split = reshape(g, x, [count, n]), estimate(count, 1) < _LANES // 2
    bits, depth = _power_of_two(g, ceil_div(n, _LANES) if is_split else n)
    groups = count if is_split else ceil_div(count, _LANES)

    def laid_out(i: Shape) -> Expr:
        number, place = (i[0], i[1] * _LANES + i[2]) if is_split else (i[0] * _LANES + i[2], i[1])
        is_inside = build.all_of([build.less(number, count), build.less(place, n)])
        return build.when(is_inside, rows[number, place], x.dtype.highest)

    sweeps, trips = (Constant("sweeps", table) for table in _tables(is_split))
    own = row(g, sweeps, bits)

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [_sweep(g, states[0], row(g, own, trip))]

    start = reshape(g, g.compute("lanes", [groups, depth, _LANES], laid_out), [groups, _SIDE, _SIDE, depth])
    (swept,) = loop(g, g.measure(row(g, trips, bits)[()]), [start], step)
    g.equate_shapes(swept.shape, [groups * depth // _LANES, _SIDE, _SIDE, _LANES], "the last sweep and its rows")
    lanes = reshape(g, swept, [groups, depth, _LANES])
    g.require(depth * (_LANES if is_split else 1) - n, "an axis of {} elements is too long to sort", n)

    def result(i: Shape) -> Expr:
        number, place = flat_index(i[:-1], leading), i[-1]
        if is_split:
            return lanes[number, place % depth, place // depth]
        return lanes[number // _LANES, place, number % _LANES]

    return g.compute("sorted", x.shape, result)


def _power_of_two(g: Builder, least: Index) -> tuple[Tensor, Index]:
    """The exponent and the value of the first that is no less, nor less than a sweep takes."""
    one = build.const(1, DType.INT64)

    def is_short(_: Shape, k: Shape) -> Expr:
        return build.cast(apply("lt", apply("shl", one, index_value(k[0] + _PASSES)), index_value(least)), DType.INT64)

    extra = g.reduce("bits", [], [_MOST_BITS - _PASSES], Reducer.SUM, is_short)
    bits = g.compute("bits", [], lambda _: apply("add", extra[()], _PASSES))
    return bits, g.measure(apply("shl", one, extra[()])) * _LANES


@functools.cache
def _tables(is_split: bool) -> tuple[Array, Array]:
    """For each number of bits in a lane's length: its sweeps, and how many they are."""
    lists = [list(_sweeps(bits, is_split)) for bits in range(_MOST_BITS + 1)]
    table = np.zeros((len(lists), len(lists[-1]), 3), np.int64)
    for rows, sweeps in zip(table, lists, strict=True):
        rows[: len(sweeps)] = np.reshape(sweeps, (-1, 3))
    return table, np.array(list(map(len, lists)), np.int64)


def _sweeps(bits: int, is_split: bool) -> Iterator[tuple[int, int, int]]:
    """The lowest bit of the place that each compares along, its passes, and the bit that makes it descend."""
    merges = bits + _PASSES * is_split
    for merge in range(1, merges + 1):
        descends = _NEVER if merge == merges else merge + _PASSES if merge < bits else merge - bits
        if merge > bits:
            yield 0, merge - bits, descends
        for top in range(min(merge, bits), 0, -_PASSES):
            yield max(top - _PASSES, 0) + _PASSES, min(top, _PASSES), descends


def _sweep(g: Builder, old: Tensor, sweep: Tensor) -> Tensor:
    """Where the order descends, the numbers are complemented before and after."""
    lowest, passes, descends = (sweep[place] for place in range(3))
    stride = g.measure(apply("shl", build.const(1, DType.INT64), lowest))
    blocks = g.measure(apply("shr", index_value(old.size), apply("add", lowest, _PASSES)))
    g.require(old.size - blocks * _LANES * stride, "a sweep of {} elements is too long", old.size)

    def flips(place: Index) -> Expr:
        return apply("neg", build.cast(apply("and", apply("shr", index_value(place), descends), 1), old.dtype))

    def body(i: Shape) -> Expr:
        first, offsets = i[0] * _LANES * stride + i[3], [stride * n for n in range(_LANES)]
        masks = [apply("xor", flips(first), flips(offset)) for offset in offsets]
        values = [apply("xor", old[unflatten(first + x, old.shape)], y) for x, y in zip(offsets, masks, strict=True)]
        for level in reversed(range(_PASSES)):
            partners = [values[n ^ (1 << level)] for n in range(_LANES)]
            is_made = apply("lt", level, passes) if level else build.TRUE
            values = [
                select(is_made, apply("max" if n >> level & 1 else "min", values[n], partners[n]), values[n])
                for n in range(_LANES)
            ]
        values = [apply("xor", *pair) for pair in zip(values, masks, strict=True)]
        return build.switch(i[1], [build.switch(i[2], values[n : n + _SIDE]) for n in range(0, _LANES, _SIDE)])

    return g.compute("sweep", [blocks, _SIDE, _SIDE, stride], body)
