"""Sorting, and the best few along an axis. Ties keep their order, NaN is the greatest number, and -0 equals 0.

A short axis is sorted by counting the smaller keys, and a long one by a bitonic network.
To find a few of many, only the blocks with the best minima are sorted.
"""

import math
from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.index import Index, ceil_div, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.bitonic import ascending
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import Builder, axis_of
from einfuse._ops.control import loop
from einfuse._ops.indexing import gather_elements, row
from einfuse._ops.subscripts import flip
from einfuse._ops.views import narrow, transpose
from einfuse._tensor.ir import Reducer, Shape, Tensor
from einfuse._tensor.patterns import estimate

_ALWAYS_COUNTED, _LONGEST_COUNTED = 32, 256
_MOST_COUNTED = 1 << 22  # comparisons
_BLOCK = 16
_SYMBOLIC_LEVELS = 3  # of blocks within blocks, for an axis whose length is not known
_PLACE_BITS = 32
_LAST = DType.INT64.highest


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


def _is_short(x: Tensor) -> bool:
    """Whether counting along its last axis costs less than a network's launches."""
    n = x.shape[-1].hi
    return n <= _ALWAYS_COUNTED or (n <= _LONGEST_COUNTED and estimate(x.size, 1) * n <= _MOST_COUNTED)


def _sorted(g: Builder, keys: Tensor, places: Tensor, count: Index) -> Tensor:
    """The `places` of the `count` smallest keys along the last axis, in order. They are distinct, and break ties.

    Beside 64-bit keys they must ascend.
    """
    *rows, n = keys.shape
    if keys.dtype is DType.INT32:
        words = elementwise(g, "word", packed, keys, places)
        if count.value == 1:
            best: Tensor = g.reduce("least", [*rows, 1], [n], Reducer.MIN, lambda i, k: words[(*i[:-1], *k)])
        elif _is_short(keys):
            return _counted(g, places, count, lambda a, b: apply("lt", words[a], words[b]))
        else:
            best = ascending(g, words)
        return elementwise(g, "place", place_in, narrow(g, best, len(rows), 0, count))

    def precedes(a: Shape, b: Shape) -> Expr:
        return select(apply("eq", keys[a], keys[b]), apply("lt", places[a], places[b]), apply("lt", keys[a], keys[b]))

    if _is_short(keys):
        return _counted(g, places, count, precedes)
    # Stably by the low half of the key, and then by the high one.
    low = elementwise(g, "low", lambda x: sort_key(build.cast(x, DType.UINT32), False), keys)
    high = elementwise(g, "high", lambda x: build.cast(apply("shr", x, 32), DType.INT32), keys)
    order = _reordered(g, high, _sorted(g, low, _numbered(g, keys.shape), n), count)
    return gather_elements(g, places, order, len(rows))


def _reordered(g: Builder, keys: Tensor, order: Tensor, count: Index) -> Tensor:
    """The first `count` of the places in `order`, once sorted stably by their keys."""
    moved = gather_elements(g, keys, order, keys.rank - 1)
    return gather_elements(g, order, _sorted(g, moved, _numbered(g, keys.shape), count), keys.rank - 1)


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
    if keys.dtype is DType.INT64:
        best = _sorted(g, cast(g, best, DType.INT32), best, best.shape[-1])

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
    columns = flip(g, transpose(g, keys, [keys.rank - 1, *range(keys.rank - 1)]), [0])

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [_reordered(g, row(g, columns, trip), states[0], n)]

    return loop(g, width, [_numbered(g, [*rows, n])], step)[0]


def top_places(g: Builder, x: Tensor, count: Index, largest: bool) -> Tensor:
    """Where the `count` greatest or least elements lie along the last axis, the best first."""
    n = x.shape[-1]
    g.require(count, "cannot take {} elements", count)
    g.require(n - count, "cannot take {} elements from an axis of {}", count, n)
    check_length(g, n)
    return _smallest(g, x, lambda value: sort_key(value, largest), count, _SYMBOLIC_LEVELS)


def _swapped_with_last(x: Tensor, axis: int) -> tuple[int, list[int]]:
    """The axis counted from the front, and a permutation that takes it to the end and back."""
    axis, order = axis_of(axis, x.rank), list(range(x.rank))
    order[axis], order[-1] = order[-1], axis
    return axis, order


def top_k(g: Builder, x: Tensor, count: Index, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and their places. With the whole axis as `count`, this is a stable sort."""
    axis, order = _swapped_with_last(x, axis)
    places = transpose(g, top_places(g, transpose(g, x, order), count, largest), order)
    return gather_elements(g, x, places, axis), places


def sort(g: Builder, x: Tensor, axis: int) -> Tensor:
    """The values alone, in ascending order. That is quicker than `top_k`, but a long axis gets -0 before 0."""
    axis, order = _swapped_with_last(x, axis)
    rows = transpose(g, x, order)
    if _is_short(rows):
        return top_k(g, x, x.shape[axis], axis, largest=False)[0]
    check_length(g, x.shape[axis])
    keys = ascending(g, elementwise(g, "key", _exact_key, rows))
    return transpose(g, elementwise(g, "value", lambda key: _value_of(key, x.dtype), keys), order)


def _mirrored(bits: Expr) -> Expr:
    """Turns sign and magnitude into two's complement, and back."""
    return select(apply("lt", bits, 0), apply("xor", bits, bits.dtype.highest), bits)


def _exact_key(value: Expr) -> Expr:
    """As `sort_key`, but it keeps all of the value except the sign of a NaN."""
    if not value.dtype.is_float:
        return sort_key(value, False)
    bits = build.bitcast(value, DType(f"int{value.dtype.bits}"))
    return sort_key(select(apply("ne", value, value), apply("and", bits, bits.dtype.highest), _mirrored(bits)), False)


def _value_of(key: Expr, dtype: DType) -> Expr:
    if dtype.is_float:
        return build.bitcast(_mirrored(build.cast(key, DType(f"int{dtype.bits}"))), dtype)
    return build.cast(apply("xor", key, key.dtype.lowest) if dtype in (DType.UINT32, DType.UINT64) else key, dtype)
