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
from einfuse._ops.views import narrow, transpose
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor
from einfuse._tensor.patterns import estimate

_LONGEST_COUNTED = 256
_BLOCK = 16
_SYMBOLIC_LEVELS = 3  # of blocks within blocks, for an axis whose length is not known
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


def sort_key(value: Expr, largest: bool) -> Expr:
    """An integer of 32 or 64 bits that is least for the best value."""
    key = build.cast(order_key(value), DType.INT32 if value.dtype.bits <= 32 else DType.INT64)
    return apply("not", key) if largest else key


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


def _counted(g: Builder, places: Tensor, count: Index, precedes: Callable[[Shape, Shape], Expr]) -> Tensor:
    """The first `count` of `places` along the last axis, by an order in which no two are equal."""
    *rows, n = places.shape

    def ranked(i: Shape, k: Shape) -> Expr:
        return select(apply("eq", ranks[(*i[:-1], *k)], build.index_value(i[-1])), places[(*i[:-1], *k)], _LAST)

    ranks = g.reduce(
        "rank", places.shape, [n], Reducer.SUM, lambda i, k: build.cast(precedes((*i[:-1], *k), i), DType.INT64)
    )
    return g.reduce("sorted", [*rows, count], [n], Reducer.MIN, ranked)


def packed(key: Expr, place: Expr) -> Expr:
    """An int64 that orders by a key of 32 bits, and then by a place."""
    return apply("or", apply("shl", build.cast(key, DType.INT64), _PLACE_BITS), place)


def place_in(word: Expr) -> Expr:
    return apply("and", word, (1 << _PLACE_BITS) - 1)


def _sorted(g: Builder, keys: Tensor, places: Tensor, count: Index) -> Tensor:
    """The `places` of the `count` smallest keys along the last axis, in order. They are distinct, and break ties."""
    *rows, n = keys.shape
    if keys.dtype is DType.INT32:
        words = elementwise(g, "word", packed, keys, places)
        if count.value == 1:
            best: Tensor = g.reduce("least", [*rows, 1], [n], Reducer.MIN, lambda i, k: words[(*i[:-1], *k)])
        elif n.hi <= _LONGEST_COUNTED:
            return _counted(g, places, count, lambda a, b: apply("lt", words[a], words[b]))
        else:
            best = _network(g, words, lambda a, b: elementwise(g, "less", lambda x, y: apply("lt", x, y), a, b))
        return elementwise(g, "place", place_in, narrow(g, best, len(rows), 0, count))

    def precedes(a: Shape, b: Shape) -> Expr:
        return select(apply("eq", keys[a], keys[b]), apply("lt", places[a], places[b]), apply("lt", keys[a], keys[b]))

    if n.hi <= _LONGEST_COUNTED:
        return _counted(g, places, count, precedes)

    def wins(a: Tensor, b: Tensor) -> Tensor:
        return g.compute("less", a.shape, lambda i: precedes(*((*i[:-1], build.lookup(x[i], n)) for x in (a, b))))

    order = narrow(g, _network(g, _numbered(g, keys.shape), wins), len(rows), 0, count)
    return gather_elements(g, places, order, len(rows))


def _numbered(g: Builder, shape: Sequence[Index]) -> Tensor:
    return g.compute("places", shape, lambda i: build.index_value(i[-1]))


def _smallest(g: Builder, x: Tensor, key: Callable[[Expr], Expr], count: Index, levels: int) -> Tensor:
    """Where the `count` smallest keys lie along the last axis. They lie in the blocks with the smallest minima."""
    (*rows, n), keys = x.shape, elementwise(g, "key", key, x)
    is_worthwhile = n.hi > _LONGEST_COUNTED and 2 * _BLOCK * estimate(count, 1) < n.hi
    if (count.value == 1 and keys.dtype is DType.INT32) or not is_worthwhile or (n.value is None and levels <= 0):
        return _sorted(g, keys, _numbered(g, keys.shape), count)

    def member(leading: Shape, place: Index) -> Expr:
        return build.when(build.less(place, n), key(x[(*leading, place)]), keys.dtype.highest)

    blocks = ceil_div(n, _BLOCK)
    minima = g.reduce(
        "minima", [*rows, blocks], [_BLOCK], Reducer.MIN, lambda i, k: member(i[:-1], i[-1] * _BLOCK + k[0])
    )
    best = _smallest(g, minima, lambda least: least, minimum(count, blocks), levels - 1)

    def place(i: Shape) -> Index:
        return build.lookup(best[(*i[:-1], i[-1] // _BLOCK)], blocks) * _BLOCK + i[-1] % _BLOCK

    shape = [*rows, best.shape[-1] * _BLOCK]
    candidates = g.compute("candidates", shape, lambda i: member(i[:-1], place(i)))
    g.require(shape[-1] - count, "cannot take {} elements from an axis of {}", count, n)
    return _sorted(g, candidates, g.compute("places", shape, lambda i: build.index_value(place(i))), count)


def check_length(g: Builder, n: Index) -> None:
    g.require((1 << _PLACE_BITS) - _BLOCK - n, "an axis of {} elements is too long to sort", n)


def lexical_order(g: Builder, keys: Tensor) -> Tensor:
    """The places along the last axis but one that put the rows of int64 `keys` in order."""
    *rows, n, width = keys.shape
    check_length(g, n)

    def precedes(a: Tensor, b: Tensor) -> Tensor:
        def verdict(i: Shape, k: Shape) -> Expr:
            """Even where `a` wins and odd where it loses, and least at the first column that differs."""
            x, y = (keys[(*i[:-1], build.lookup(places[i], n), *k)] for places in (a, b))
            decided = apply("add", build.index_value(2 * k[0]), build.cast(apply("lt", y, x), DType.INT64))
            return select(apply("eq", x, y), _LAST, decided)

        def wins(first: Expr, x: Expr, y: Expr) -> Expr:
            return select(apply("eq", first, _LAST), apply("lt", x, y), apply("eq", apply("and", first, 1), 0))

        return elementwise(g, "less", wins, g.reduce("compare", a.shape, [width], Reducer.MIN, verdict), a, b)

    return _network(g, _numbered(g, [*rows, n]), precedes)


def top_places(g: Builder, x: Tensor, count: Index, largest: bool) -> Tensor:
    """Where the `count` greatest or least elements lie along the last axis, the best first."""
    n = x.shape[-1]
    g.require(count, "cannot take {} elements", count)
    g.require(n - count, "cannot take {} elements from an axis of {}", count, n)
    check_length(g, n)
    return _smallest(g, x, lambda value: sort_key(value, largest), count, _SYMBOLIC_LEVELS)


def top_k(g: Builder, x: Tensor, count: Index, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and their places. With the whole axis as `count`, this is a stable sort."""
    axis, order = axis_of(axis, x.rank), list(range(x.rank))
    order[axis], order[-1] = order[-1], axis
    places = transpose(g, top_places(g, transpose(g, x, order), count, largest), order)
    return gather_elements(g, x, places, axis), places
