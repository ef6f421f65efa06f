"""Sorting, searching and counting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Index, IndexLike
from einfuse._expr.scalar import Expr
from einfuse._frontends.python.dispatch import Value, call, implements, xp
from einfuse._frontends.python.operands import apply, apply_several, cast, inexact, promoted, promoted_arrays, tensor_of
from einfuse._frontends.python.sizes import count_of, symbolic
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.indexing import where
from einfuse._frontends.python.vocabulary.reductions import axes_in
from einfuse._frontends.python.vocabulary.shapes import moveaxis, ravel, reshaped
from einfuse._frontends.python.vocabulary.slices import sorted_along
from einfuse._ops import broadcast, generators, reductions, selection, subscripts
from einfuse._ops.builder import Builder
from einfuse._ops.scalars import add, mul
from einfuse._ops.sorting import order_key
from einfuse._tensor import ir

_PLACE_BITS = 32
_LONGEST_COUNTED = 64
_ROUNDINGS = {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.rint}


def _sorted(a: Value, axis: int | None, gives_places: bool) -> Tensor:
    """The places are those of a stable sort, which every kind may be."""
    x = ravel(a) if axis is None else tensor_of(a)
    return apply(sorted_along, x, normalize_axis_index(axis or 0, x.ndim), gives_places)


@implements(np.sort)
def _sort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    """A stable sort keeps 0 and -0 in their order."""
    if not stable and kind not in ("stable", "mergesort"):
        return _sorted(a, axis, False)
    return tensor_of(xp.take_along_axis(ravel(a) if axis is None else tensor_of(a), _sorted(a, axis, True), axis or 0))


implements(np.argsort)(lambda a, axis=-1, kind=None, *, stable=None: _sorted(a, axis, True))
implements(np.partition)(lambda a, kth, axis=-1: _sorted(a, axis, False))
implements(np.argpartition)(lambda a, kth, axis=-1: _sorted(a, axis, True))


def _ordered_samples(x: Tensor, axis: Value, keepdims: bool) -> tuple[Tensor, list[Value]]:
    """With the axes to reduce as one that is first and sorted; and the shape of a result."""
    axes = axes_in(x, axis)
    kept = [n for place, n in enumerate(x.shape) if place not in axes]
    rows = reshaped(moveaxis(x, axes, range(-len(axes), 0)), [*kept, count_of(x.shape[place] for place in axes)])
    shape = [1 if place in axes else n for place, n in enumerate(x.shape)] if keepdims else kept
    return moveaxis(_sorted(rows, -1, False), -1, 0), shape


@implements(np.median)
def _median(a: Value, axis: Value = None, *, keepdims: bool = False) -> Tensor:
    ordered, shape = _ordered_samples(inexact(a), axis, keepdims)
    n, last = ordered.shape[0], ordered[-1]
    return reshaped(where(xp.isnan(last), last, ordered[(n - 1) // 2 : n // 2 + 1].mean(0)), shape)


def _quantile(
    skips_nan: bool,
    whole: int,
    a: Value,
    q: Value,
    axis: Value = None,
    *,
    method: Any = "linear",
    keepdims: bool = False,
) -> Tensor:
    q = q._number() if isinstance(q, Tensor) and q._is_weak else q
    q = q / whole if type(q) in (int, float) else np.asarray(q) / whole
    if method not in (*_ROUNDINGS, "linear", "midpoint"):
        raise UnsupportedError(f"quantiles by the method {method!r} cannot be compiled")
    x, shares = tensor_of(a), np.asarray(q, np.float64)
    dtype = (np.nanquantile if skips_nan else np.quantile)(np.ones(2, x.dtype), q, method=method).dtype
    ordered, shape = _ordered_samples(x if method in _ROUNDINGS else inexact(x), axis, keepdims)
    last = xp.maximum((ordered == ordered).sum(0) - 1, 0) if skips_nan else ordered.shape[0] - 1
    places = tensor_of(shares.reshape(-1, *[1] * (ordered.ndim - 1))) * last
    below = _ROUNDINGS.get(method, xp.floor)(places).astype(np.int64)
    low = found = xp.take_along_axis(ordered, below, 0)
    if method not in _ROUNDINGS:
        high = xp.take_along_axis(ordered, xp.minimum(below + 1, last), 0)
        share = cast(places - below if method == "linear" else (places > below) / 2, xp.result_type(dtype, low))
        found = where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    found = found if skips_nan else where(xp.isnan(ordered[-1]), ordered[-1], found)
    return reshaped(cast(found, dtype), [*shares.shape, *shape])


implements(np.quantile)(partial(_quantile, False, 1))
implements(np.percentile)(partial(_quantile, False, 100))
implements(np.nanquantile)(partial(_quantile, True, 1))
implements(np.nanpercentile)(partial(_quantile, True, 100))


@implements(np.nanmedian)
def _nan_median(a: Value, axis: Value = None, *, keepdims: bool = False) -> Tensor:
    ordered, shape = _ordered_samples(inexact(a), axis, keepdims)
    count = xp.maximum((ordered == ordered).sum(0, keepdims=True), 1)
    return reshaped(xp.take_along_axis(ordered, xp.concatenate([count - 1, count]) // 2, 0).mean(0), shape)


@implements(np.lexsort)
def _lexsort(keys: Sequence[Value], axis: int = -1) -> Tensor:
    first, *others = map(tensor_of, keys)
    order = _sorted(first, axis, True)
    for key in others:
        order = xp.take_along_axis(order, _sorted(xp.take_along_axis(key, order, axis), axis, True), axis)
    return order


@implements(np.searchsorted)
def search_sorted(a: Value, v: Value, side: str = "left") -> Tensor:
    table, values = promoted_arrays(a, v)
    if table.ndim != 1:
        raise ProgramError("the table to search must have one axis")
    return apply(_count_before, table, values, {"left": "lt", "right": "le"}[side])


def _count_before(g: Builder, table: ir.Tensor, values: ir.Tensor, comparison: str) -> ir.Tensor:
    """A short table is counted through. In a long one, each round finds two more bits of the count."""
    (n,) = table.shape
    g.require((1 << _PLACE_BITS) - 1 - n, "a table of {} entries is too long to search", n)
    keys, wanted = (broadcast.elementwise(g, "key", order_key, x) for x in (table, values))

    def refined(count: ir.Tensor, stride: int, probes: IndexLike) -> ir.Tensor:
        def step(i: ir.Shape, k: ir.Shape) -> Expr:
            place = build.apply("add", count[i], build.index_value((k[0] + 1) * stride - 1))
            is_before = build.apply(comparison, keys[build.lookup(place, n)], wanted[i])
            return build.cast(build.when(build.apply("lt", place, build.index_value(n)), is_before, False), DType.INT64)

        steps = g.reduce("probe", values.shape, [probes], ir.Reducer.SUM, step)
        return g.compute("search", values.shape, lambda i: add(count[i], mul(steps[i], stride)))

    count = generators.full(g, values.shape, build.index_value(0))
    if n.hi <= _LONGEST_COUNTED:
        return refined(count, 1, n)
    for bit in reversed(range(0, min(n.hi.bit_length(), _PLACE_BITS), 2)):
        count = refined(count, 1 << bit, 3)
    return count


@implements(np.digitize)
def _digitize(x: Value, bins: Value, right: bool = False) -> Value:
    edges = tensor_of(bins)
    rising = search_sorted(edges, x, "left" if right else "right")
    falling = edges.shape[0] - search_sorted(edges[::-1], x, "left" if right else "right")
    return where(edges[0] <= edges[-1], rising, falling)[()]


@implements(np.interp)
def _interpolate(x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None) -> Value:
    at, knots, heights = (tensor_of(value, np.float64) for value in (x, xp, fp))
    if tensor_of(fp).dtype.kind == "c":
        raise UnsupportedError("numpy.interp cannot be compiled for complex numbers")
    last = knots.shape[0] - 1
    low = (search_sorted(knots, at, "right") - 1).clip(0, last)
    high = (low + 1).clip(0, last)
    slope = (heights[high] - heights[low]) / (knots[high] - knots[low])
    inside = where(at == knots[low], heights[low], slope * (at - knots[low]) + heights[low])
    inside = where(at > knots[-1], heights[-1] if right is None else right, inside)
    return where(at < knots[0], heights[0] if left is None else left, inside)[()]


@implements(np.isin)
def _is_in(element: Value, test_elements: Value, *, invert: bool = False) -> Value:
    x, table = promoted_arrays(element, ravel(test_elements))
    ordered = _sorted(table, 0, False)
    place, spare = search_sorted(ordered, x), xp.concatenate([ordered, np.zeros(1, ordered.dtype)])
    found = (place < ordered.shape[0]) & (spare[place] == x)
    return ~found if invert else found


@implements(np.unique)
def _unique(
    ar: Value, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, axis: Value = None
) -> Value:
    x = tensor_of(ar)
    values, *others = apply_several(4, selection.unique, ravel(x) if axis is None else x, axis or 0, True)
    others[1] = reshaped(others[1], x.shape) if axis is None else others[1]
    wanted = [
        other for other, asked in zip(others, (return_index, return_inverse, return_counts), strict=True) if asked
    ]
    return (values, *wanted) if wanted else values


@implements(np.bincount)
def _bin_count(x: Value, /, weights: Value = None, minlength: Value = 0) -> Tensor:
    places = tensor_of(x)
    if places.ndim != 1 or places.dtype.kind not in "biu":
        raise ProgramError("the bins must be a vector of integers")
    terms = tensor_of(1) if weights is None else tensor_of(weights, np.float64)
    return apply(_sums_by_bin, tensor_of(places, np.int64), terms, symbolic(minlength))


def _sums_by_bin(g: Builder, places: ir.Tensor, terms: ir.Tensor, least: Index) -> ir.Tensor:
    if terms.rank:
        g.equate_shapes(places.shape, terms.shape, "the bins and the weights")
    top = reductions.reduce(g, places, [0], ir.Reducer.MAX)[0]
    count = g.measure(build.apply("max", build.apply("add", top, 1), build.index_value(least)))
    zeros = generators.full(g, [count], build.const(0, terms.dtype))
    return subscripts.assign(g, zeros, {0: subscripts.from_front_only(g, places)}, terms, ir.Reducer.SUM)


def _binned(x: Tensor, bins: Value, ends: Sequence[Value] | None) -> tuple[Tensor, Tensor]:
    """The bin of each element, with one more at each end for what lies outside; and the edges."""
    if isinstance(bins, str):
        raise UnsupportedError(f"bins by the rule {bins!r} cannot be compiled")
    if np.ndim(bins):
        edges = tensor_of(bins)
    else:
        given = [x.min(), x.max()] if ends is None else list(ends)
        dtype = xp.result_type(inexact(x), *given)
        low, high = promoted(*given, 0.0)[:2]
        margin = where(low == high, 0.5, np.zeros((), low.dtype))
        edges = call(np.linspace, low - margin, high + margin, bins + 1, dtype=dtype)
    return where(x == edges[-1], edges.shape[0] - 1, search_sorted(edges, x, "right")), edges


def _tallied(binned: Sequence[tuple[Tensor, Tensor]], weights: Value) -> Value:
    terms = tensor_of(1) if weights is None else ravel(weights)
    sums = call(np.zeros, [edges.shape[0] + 1 for _, edges in binned], terms.dtype)
    xp.add.at(sums, tuple(places for places, _ in binned), terms)
    return sums[(slice(1, -1),) * len(binned)]


@implements(np.histogram)
def _histogram(a: Value, bins: Value = 10, range: Value = None, density: Value = None, weights: Value = None) -> Value:
    places, edges = _binned(ravel(a), bins, range)
    sums = _tallied([(places, edges)], weights)
    return sums / xp.diff(edges).astype(float) / sums.sum() if density else sums, edges


@implements(np.histogram2d)
def _histogram_2d(x: Value, y: Value, bins: Value = 10, range: Value = None, *, weights: Value = None) -> Value:
    each = bins if isinstance(bins, Sequence | np.ndarray | Tensor) and len(bins) == 2 else (bins, bins)
    binned = list(map(_binned, promoted_arrays(x, y), each, (None, None) if range is None else range))
    return _tallied(binned, weights).astype(float), binned[0][1], binned[1][1]
