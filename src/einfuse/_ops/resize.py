"""Resampling on a regular grid, one axis at a time.

Source coordinates are exact fractions of indices, so no rounding moves a sample to its neighbour, and no read needs
a check.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Index, as_index, ceil_div, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops import reductions
from einfuse._ops.broadcast import apply, cast, elementwise, widen
from einfuse._ops.builder import Builder, clamp, is_positive, replaced
from einfuse._ops.scalars import add, clip, div, mul, number, relu, saturate, sub
from einfuse._tensor.ir import Reducer, Shape, Tensor

Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class Ratio:
    numerator: Index
    denominator: Index

    @staticmethod
    def of(numerator: Index | int, denominator: Index | int) -> Ratio:
        """In lowest terms, as far as can be seen."""
        a, b = as_index(numerator), as_index(denominator)
        if a is ZERO or b is ZERO:
            return Ratio(a, b)
        p, q = (math.gcd(*(coefficient for _, coefficient in side.all_terms)) for side in (a, b))
        if a // p is b // q:
            a, b = as_index(p), as_index(q)
        return Ratio(a // math.gcd(p, q), b // math.gcd(p, q))


@dataclass(frozen=True)
class Sampling:
    """Output `i` of `extent` lies at `(i * slope + offset) / divisor` in the input. `scale` is outputs per input."""

    extent: Index
    scale: Ratio
    slope: Index
    offset: Index
    divisor: Index

    def numerator(self, place: Index) -> Index:
        return place * self.slope + self.offset

    def nearest(self, place: Index, rounding: Rounding) -> Index:
        a, b = self.numerator(place), self.divisor
        if rounding in ("floor", "ceil"):
            return a // b if rounding == "floor" else ceil_div(a, b)
        return ceil_div(2 * a - b, 2 * b) if rounding == "round_prefer_floor" else (2 * a + b) // (2 * b)


def asymmetric(source: Index, extent: Index, scale: Ratio) -> Sampling:
    return Sampling(extent, scale, scale.denominator, ZERO, scale.numerator)


def half_pixel(source: Index, extent: Index, scale: Ratio, shift: Index = ZERO) -> Sampling:
    p, q = scale.numerator, scale.denominator
    return Sampling(extent, scale, 2 * q, q - p + shift, 2 * p)


def half_pixel_symmetric(source: Index, extent: Index, scale: Ratio) -> Sampling:
    return half_pixel(source, extent, scale, source * scale.numerator - extent * scale.denominator)


def pytorch_half_pixel(source: Index, extent: Index, scale: Ratio) -> Sampling:
    """A lone output is taken from the first input."""
    return half_pixel(source, extent, scale, (scale.numerator - scale.denominator) * (1 - is_positive(extent - 1)))


def tensorflow_half_pixel(source: Index, extent: Index, scale: Ratio) -> Sampling:
    return half_pixel(source, extent, scale, scale.numerator)


def align_corners(source: Index, extent: Index, scale: Ratio) -> Sampling:
    return Sampling(extent, scale, source - 1, ZERO, maximum(extent - 1, 1))


def cropped(source: Index, extent: Index, scale: Ratio, start: Fraction, end: Fraction) -> Sampling:
    """Corners aligned with those of a part of the axis; a lone output is taken from the part's middle."""
    common = 2 * math.lcm(start.denominator, end.denominator)
    first, length, gaps = int(start * common), int((end - start) * common), maximum(extent - 1, 1)
    offset = first * gaps + length // 2 * (1 - is_positive(extent - 1))
    return Sampling(extent, scale, (source - 1) * length, (source - 1) * offset, gaps * common)


@dataclass(frozen=True)
class Filter:
    """`weight` of a sample's distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Expr], Expr]


LINEAR = Filter(1, lambda distance: relu(sub(1, distance)))


def cubic(a: float) -> Filter:
    """Keys' filter."""

    def weight(d: Expr) -> Expr:
        near = add(mul(mul(sub(mul(d, a + 2), a + 3), d), d), 1)
        far = mul(sub(mul(add(mul(sub(d, 5), d), 8), d), 4), a)
        return build.select(build.apply("le", d, 1), near, build.select(build.apply("lt", d, 2), far, 0))

    return Filter(2, weight)


def _check_not_empty(g: Builder, x: Tensor, samplings: Mapping[int, Sampling]) -> None:
    for axis, sampling in samplings.items():
        g.require(sampling.extent, "cannot resize to an extent of {}", sampling.extent)
        g.require(x.shape[axis] - minimum(sampling.extent, 1), "cannot resize an empty axis to {}", sampling.extent)


def resize_nearest(g: Builder, x: Tensor, samplings: Mapping[int, Sampling], rounding: Rounding) -> Tensor:
    _check_not_empty(g, x, samplings)

    def source(axis: int, place: Index) -> Index:
        return clamp(samplings[axis].nearest(place, rounding), 0, x.shape[axis] - 1) if axis in samplings else place

    shape = [samplings[axis].extent if axis in samplings else extent for axis, extent in enumerate(x.shape)]
    return g.compute("resize", shape, lambda i: x[list(map(source, range(x.rank), i))])


def resize_nearest_in_floats(g: Builder, x: Tensor, sizes: Mapping[int, Index], aligned: bool, centred: bool) -> Tensor:
    """As TensorFlow does it, in float32: a coordinate that should be whole may round to just below."""

    def chooser(n: Index, size: Index) -> Callable[[Index], Index]:
        g.require(size, "cannot resize to an extent of {}", size)
        g.require(n - minimum(size, 1), "cannot resize an empty axis to {}", size)
        ratio = Ratio.of(size, n)
        if not aligned and ratio.denominator is ONE and ratio.numerator.value in (1, 2, 4, 8):  # nothing is rounded
            return lambda place: place // ratio.numerator
        lost = is_positive(size - 1) * aligned
        scale = div(number(n - lost, DType.FLOAT32), number(size - lost, DType.FLOAT32))

        def source(i: Shape) -> Expr:
            coordinate = build.cast(mul(add(number(i[0], DType.FLOAT32), centred / 2), scale), DType.FLOAT64)
            return clip(build.cast(add(coordinate, aligned / 2), DType.INT64), 0, build.index_value(n - 1))

        sources = g.compute("sources", [size], source)
        return lambda place: build.lookup(sources[place], n)

    choose = {axis: chooser(*g.resolve([x.shape[axis], size])) for axis, size in sizes.items()}
    shape = [sizes.get(axis, extent) for axis, extent in enumerate(x.shape)]
    return g.compute("resize", shape, lambda i: x[[choose[a](j) if a in choose else j for a, j in enumerate(i)]])


def resize(
    g: Builder, x: Tensor, samplings: Mapping[int, Sampling], kernel: Filter, antialias: bool, exclude_outside: bool
) -> Tensor:
    """Samples beyond an edge repeat it, unless they are excluded. `antialias` widens the filter when shrinking."""
    _check_not_empty(g, x, samplings)
    y = widen(g, x) if x.dtype.is_float else cast(g, x, DType.FLOAT32 if x.dtype.bits <= 16 else DType.FLOAT64)
    for axis in sorted(samplings, reverse=True):
        y = _filter_axis(g, y, axis, samplings[axis], kernel, antialias, exclude_outside)
    return elementwise(g, "round", lambda v: saturate(v, x.dtype), y) if x.dtype.is_integer else cast(g, y, x.dtype)


def _filter_axis(
    g: Builder, x: Tensor, axis: int, sampling: Sampling, kernel: Filter, antialias: bool, exclude_outside: bool
) -> Tensor:
    n, p, q = x.shape[axis], sampling.scale.numerator, sampling.scale.denominator
    stretch = Ratio.of(maximum(p, q), p) if antialias else Ratio(ONE, ONE)
    radius = ceil_div(kernel.radius * stretch.numerator, stretch.denominator)

    def source(place: Index, tap: Index | int) -> Index:
        return sampling.numerator(place) // sampling.divisor + tap + 1 - radius

    def weight(i: Shape) -> Expr:
        gap = (i[1] + 1 - radius) * sampling.divisor - sampling.numerator(i[0]) % sampling.divisor
        distance = div(
            number(gap * stretch.denominator, x.dtype), number(sampling.divisor * stretch.numerator, x.dtype)
        )
        value = kernel.weight(build.apply("abs", distance))
        return build.select(build.within(source(*i), n), value, 0) if exclude_outside else value

    weights: Tensor = g.compute("weights", [sampling.extent, 2 * radius], weight)
    if antialias or exclude_outside:
        weights = apply(g, "div", weights, reductions.total(g, weights, [1]))

    def term(i: Shape, tap: Index | int) -> Expr:
        return mul(x[replaced(i, axis, clamp(source(i[axis], tap), 0, n - 1))], weights[i[axis], tap])

    shape, taps = replaced(x.shape, axis, sampling.extent), (2 * radius).value
    if taps is None or not 0 < taps <= _MOST_UNROLLED_TAPS:
        return g.reduce("resize", shape, [2 * radius], Reducer.SUM, lambda i, k: term(i, k[0]))
    return g.compute("resize", shape, lambda i: functools.reduce(add, [term(i, tap) for tap in range(taps)]))


def fill_outside(g: Builder, y: Tensor, source: Shape, samplings: Mapping[int, Sampling], fill: float) -> Tensor:
    """Replace the results whose coordinates lie outside an input of shape `source`."""

    def body(i: Shape) -> Expr:
        inside = (
            build.within(s.numerator(i[axis]), (source[axis] - 1) * s.divisor + 1) for axis, s in samplings.items()
        )
        return build.select(build.all_of(inside), y[i], fill)

    return g.compute("extrapolate", y.shape, body)
