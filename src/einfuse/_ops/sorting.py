"""Sorting, and the best few along an axis. Ties keep their order, NaN is the greatest number, and -0 equals 0.

A short axis is sorted by counting the smaller keys, and a long one by a bitonic network, one pass to a trip of a loop.
To find a few of many, only the blocks with the best minima are sorted.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.index import Index, ceil_div, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import elementwise
from einfuse._ops.builder import Builder, axis_of
from einfuse._ops.control import loop
from einfuse._ops.indexing import gather_elements, row
from einfuse._ops.views import narrow, transpose, unsqueeze
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor
from einfuse._tensor.patterns import estimate

_LONGEST_COUNTED = 256
_BLOCK = 16
_PLACE_BITS = 32
_LAST = DType.INT64.highest
# Each pass pairs place i with i ^ mask and puts the smaller first, so missing places can stand for infinity.
_MASKS = [mask for bit in range(_PLACE_BITS) for mask in ((2 << bit) - 1, *(1 << low for low in range(bit)[::-1]))]


def order_key(value: Expr) -> Expr:
    """An int64 that orders as the value does. It fits in an int32 if the value is no wider."""
    dtype = value.dtype
    if dtype.is_float:
        whole = DType(f"int{dtype.bits}")
        bits = build.bitcast(value, whole)
        size = apply("and", bits, whole.highest)
        is_nan = apply("lt", build.bitcast(build.const(math.inf, dtype), whole), size)
        value = select(is_nan, whole.highest, select(apply("lt", bits, 0), apply("neg", size), size))
    elif dtype in (DType.UINT32, DType.UINT64):
        signed = DType(f"int{dtype.bits}")
        value = apply("xor", build.cast(value, signed), signed.lowest)
    return build.cast(value, DType.INT64)


def _network(g: Builder, items: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Distinct `items`, sorted along their last axis."""
    n, masks = items.shape[-1], Constant("masks", np.array(_MASKS, np.int64))

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (mine,), mask = states, row(g, masks, trip)

        def partner(i: Shape) -> Expr:
            place = apply("xor", build.index_value(i[-1]), mask[()])
            return select(apply("lt", place, build.index_value(n)), place, build.index_value(i[-1]))

        theirs = g.compute("partner", mine.shape, lambda i: mine[(*i[:-1], build.lookup(partner(i), n))])
        wins = precedes(theirs, mine)

        def kept(i: Shape) -> Expr:
            return select(apply("eq", wins[i], apply("lt", build.index_value(i[-1]), partner(i))), theirs[i], mine[i])

        return [g.compute("exchange", mine.shape, kept)]

    def passes(_: Shape, k: Shape) -> Expr:
        is_needed = apply("lt", apply("shl", 1, build.index_value(k[0])), build.index_value(n))
        return select(is_needed, build.index_value(k[0] + 1), 0)

    return loop(g, g.measure(g.reduce("passes", [], [_PLACE_BITS], Reducer.SUM, passes)[()]), [items], step)[0]


def _sorted(g: Builder, keys: Tensor, count: Index) -> Tensor:
    """The `count` smallest keys along the last axis, in order. Only `_LAST` may occur twice."""
    *rows, n = keys.shape
    if count.value == 1:
        return g.reduce("least", [*rows, 1], [n], Reducer.MIN, lambda i, k: keys[(*i[:-1], *k)])
    if n.hi > _LONGEST_COUNTED:
        ordered = _network(g, keys, lambda a, b: elementwise(g, "less", lambda x, y: apply("lt", x, y), a, b))
        return narrow(g, ordered, len(rows), 0, count)

    def is_before(i: Shape, k: Shape) -> Expr:
        return build.cast(apply("lt", keys[(*i[:-1], *k)], keys[i]), DType.INT64)

    def ranked(i: Shape, k: Shape) -> Expr:
        return select(apply("eq", ranks[(*i[:-1], *k)], build.index_value(i[-1])), keys[(*i[:-1], *k)], _LAST)

    ranks = g.reduce("rank", keys.shape, [n], Reducer.SUM, is_before)
    return g.reduce("sorted", [*rows, count], [n], Reducer.MIN, ranked)


def _place(key: Expr) -> Expr:
    return apply("and", key, (1 << _PLACE_BITS) - 1)


def _smallest(g: Builder, keys: Tensor, count: Index, span: int = 1) -> Tensor:
    """As `_sorted`, for keys that end in their place times `span`. The best lie in the blocks with the best minima."""
    *rows, n = keys.shape
    is_worthwhile = n.hi > _LONGEST_COUNTED and 2 * _BLOCK * estimate(count, 1) < n.hi
    if count.value == 1 or not is_worthwhile or (n.value is None and span > 1):
        return _sorted(g, keys, count)

    def member(leading: Shape, place: Index) -> Expr:
        return build.when(build.less(place, n), keys[(*leading, place)], _LAST)

    blocks = ceil_div(n, _BLOCK)
    minima = g.reduce(
        "minima", [*rows, blocks], [_BLOCK], Reducer.MIN, lambda i, k: member(i[:-1], i[-1] * _BLOCK + k[0])
    )
    best = _smallest(g, minima, minimum(count, blocks), span * _BLOCK)

    def candidate(i: Shape) -> Expr:
        block = build.lookup(apply("div", _place(best[(*i[:-1], i[-1] // _BLOCK)]), span * _BLOCK), blocks)
        return member(i[:-1], block * _BLOCK + i[-1] % _BLOCK)

    return _sorted(g, g.compute("candidates", [*rows, best.shape[-1] * _BLOCK], candidate), count)


def _check_length(g: Builder, n: Index) -> None:
    g.require((1 << _PLACE_BITS) - 1 - n, "an axis of {} elements is too long to sort", n)


def lexical_order(g: Builder, keys: Tensor) -> Tensor:
    """The places along the last axis but one that put the rows of int64 `keys` in order."""
    *rows, n, width = keys.shape
    _check_length(g, n)

    def precedes(a: Tensor, b: Tensor) -> Tensor:
        def verdict(i: Shape, k: Shape) -> Expr:
            """Even where `a` wins and odd where it loses, and least at the first column that differs."""
            x, y = (keys[(*i[:-1], build.lookup(places[i], n), *k)] for places in (a, b))
            decided = apply("add", build.index_value(2 * k[0]), build.cast(apply("lt", y, x), DType.INT64))
            return select(apply("eq", x, y), _LAST, decided)

        def wins(first: Expr, x: Expr, y: Expr) -> Expr:
            return select(apply("eq", first, _LAST), apply("lt", x, y), apply("eq", apply("and", first, 1), 0))

        return elementwise(g, "less", wins, g.reduce("compare", a.shape, [width], Reducer.MIN, verdict), a, b)

    return _network(g, g.compute("places", [*rows, n], lambda i: build.index_value(i[-1])), precedes)


def top_places(g: Builder, x: Tensor, count: Index, largest: bool) -> Tensor:
    """Where the `count` greatest or least elements lie along the last axis, the best first."""
    n = x.shape[-1]
    g.require(count, "cannot take {} elements", count)
    g.require(n - count, "cannot take {} elements from an axis of {}", count, n)
    keys = elementwise(g, "key", lambda value: apply("not", order_key(value)) if largest else order_key(value), x)
    if x.dtype.bits + _PLACE_BITS > 64:
        return narrow(g, lexical_order(g, unsqueeze(g, keys, [-1])), x.rank - 1, 0, count)
    _check_length(g, n)
    packed = g.compute(
        "key", x.shape, lambda i: apply("or", apply("shl", keys[i], _PLACE_BITS), build.index_value(i[-1]))
    )
    return elementwise(g, "place", _place, _smallest(g, packed, count))


def top_k(g: Builder, x: Tensor, count: Index, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and their places. With the whole axis as `count`, this is a stable sort."""
    axis, order = axis_of(axis, x.rank), list(range(x.rank))
    order[axis], order[-1] = order[-1], axis
    places = transpose(g, top_places(g, transpose(g, x, order), count, largest), order)
    return gather_elements(g, x, places, axis), places
