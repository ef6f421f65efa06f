"""Keeps each float output's error small against its own window, though the transforms mix a whole tile.

In exact arithmetic the pixels outside a window cancel. In floats they leave their rounding errors, or a NaN. So a tile
is redone as a plain sum if it holds a window far quieter than the rest, or a value that could overflow. Weights that
make a filter blind to part of its window, or that are meant to count exactly, are never transformed.
"""

import itertools
from collections.abc import Callable
from functools import reduce

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.build import apply
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._rewrite.rewriter import Form
from einfuse._rewrite.winograd.convolution import Convolution, Tiling
from einfuse._tensor.ir import Constant, Reducer, indices_of

_MOST_OCTAVES = 4  # between a tile's loudest pixel and its quietest window, each of which costs a bit of precision
_LOUDEST, _LARGEST_WEIGHT = 1e20, 1e10  # below these, no transform or product overflows
_LEAST_GAIN = 2.0**-40  # so that an infinity shows even in a channel that no filter uses
_QUIETEST_TAP = 1 / 64  # of a filter's loudest; it would be swamped by the errors of the others
_NEGLIGIBLE = 1 / 1024  # of a filter's largest weight
_FINEST_COUNTING_STEP = 1 / 256  # weights that are all multiples of it give exact sums of whole numbers


def suits_floats(weights: Array) -> bool:
    """For weights by tap, channel and filter."""
    sizes = np.abs(weights)
    by_tap, by_channel = sizes.max(1), sizes.max(0)
    largest = by_tap.max(0)
    if not largest.max() <= _LARGEST_WEIGHT:
        return False
    live, gains = largest > 0, by_channel.max(1)
    if not live.any() or not by_channel[gains > 0][:, live].all() or (by_tap.min(0) < largest * _QUIETEST_TAP).any():
        return False
    is_ignored = by_channel < np.outer(gains / gains.max(), largest * _NEGLIGIBLE)
    if (gains @ is_ignored > gains.sum() / 2).any():
        return False  # the channels that set a pixel's level would say little about this filter's terms
    suspects = live & (largest % _FINEST_COUNTING_STEP == 0)
    return bool((sizes[:, :, suspects] % _FINEST_COUNTING_STEP).any((0, 1)).all())


def isolated(outputs: Expr, convolution: Convolution, tiling: Tiling, define: Callable[..., Form]) -> Expr:
    """`outputs`, over the batch, the tiling's digits and the features, but plain sums in the tiles that need them."""
    batch, taps, channels = convolution.batch, convolution.taps, convolution.channels
    pixel = tiling.pixel([inner.index + tap.index for inner, tap in zip(tiling.inner, taps, strict=True)])
    kept = taps + channels + convolution.features
    term = apply("mul", convolution.at_pixel(convolution.image.indices, pixel), convolution.constant[indices_of(kept)])
    is_uneven = _is_uneven(convolution, tiling, define)
    axes = (*batch, *tiling.digits, *convolution.features)
    return build.when(is_uneven, define("plain", axes, build.wanted(is_uneven, term), taps + channels).value, outputs)


def _is_uneven(convolution: Convolution, tiling: Tiling, define: Callable[..., Form]) -> Expr:
    """Magnitudes are compared as their bits, which grow with their logarithm and put NaN above all."""
    batch, channels, grid = convolution.batch, convolution.channels, tiling.grid
    gains = np.maximum(convolution.weights.max((0, 2)), -convolution.weights.min((0, 2)))
    gains = np.maximum(gains / gains.max(), np.float32(_LEAST_GAIN)).reshape([axis.extent.hi for axis in channels])
    value = convolution.at_pixel(convolution.image.indices, indices_of(tiling.pixels))
    weighted = apply("abs", apply("mul", value, Constant("gains", gains)[indices_of(channels)]))
    levels = define("levels", batch + tiling.pixels, build.bitcast(weighted, DType.INT32), channels, Reducer.MAX)

    def level(offsets: list[Index]) -> Expr:
        return levels.at([*indices_of(batch), *tiling.pixel(offsets)])

    steps = itertools.product(*(range(tap.extent.hi) for tap in convolution.taps))
    pixels = (level([inner.index + n for inner, n in zip(tiling.inner, step, strict=True)]) for step in steps)
    ends = (slide.axis.extent for slide in convolution.slides)
    is_output = build.all_of(map(build.less, tiling.pixel(indices_of(tiling.inner)), ends))
    window = build.select(is_output, reduce(lambda a, b: apply("max", a, b), pixels), DType.INT32.highest)
    quietest = define("quietest", (*batch, *grid), window, tiling.inner, Reducer.MIN).value
    loudest = define(
        "loudest", (*batch, *grid), level(list(indices_of(tiling.points))), tiling.points, Reducer.MAX
    ).value
    is_wide = apply("lt", _MOST_OCTAVES << 23, apply("sub", loudest, quietest))
    is_huge = apply("lt", build.bitcast(build.const(_LOUDEST, DType.FLOAT32), DType.INT32), loudest)
    return define("uneven", (*batch, *grid), apply("or", is_wide, is_huge)).value
