"""Winograd's minimal filtering for windows of constant weights, written as ordinary stages.

Along one axis, `m` outputs of a window of `r` take `m + r - 1` multiplies a channel instead of `m * r`, but the weights
grow by `(m + r - 1) / r` and must come from memory. The cost model picks `m`, or leaves the sum alone.
"""

from math import prod

from einfuse._cost.cycles import product_cycles, repays_refetching
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._rewrite.winograd.convolution import Convolution, convolution_of
from einfuse._rewrite.winograd.expand import expand
from einfuse._rewrite.winograd.isolation import suits_floats
from einfuse._rewrite.winograd.toom_cook import MOST_POINTS
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.ir import Decide, Program, Stage
from einfuse._tensor.patterns import estimate

_CYCLES_TO_TRANSFORM_A_VECTOR = 14  # with its trip through the cache
_WORTHWHILE = 0.85  # of the plain sum's time: a smaller gain goes to launches and checks
_FEWEST_TILES_IN_BLOCKS = 96  # fewer make too few tasks, and stay in cache anyway
_TYPICAL_PIXELS = 4096  # of an image of symbolic size


def use_winograd(program: Program, target: AnyTarget, decide: Decide) -> Program:
    rewriter = Rewriter(program)

    def rule(_: Stage, stage: Stage) -> Form | None:
        if (found := convolution_of(stage, target.dot == "dot_int16")) is None:
            return None
        exact = [size for size in _fitting(found) if not (x := found.exact(size)) or x.holds(found.weights)]
        sizes = tuple(sorted([1, *exact], key=lambda size: _cycles(found, size, target)))
        size = decide("winograd", [stage], sizes[0], sizes)
        is_safe = size > 1 and (stage.dtype.is_integer or suits_floats(found.weights))
        return expand(rewriter, found, size, _goes_by_tile(found, size, target)) if is_safe else None

    return rewriter.run(rule)


def share_left(stage: Stage, target: AnyTarget) -> float:
    """The part of a float sum's time that is left with this algorithm; 1 where it does not apply."""
    if (found := convolution_of(stage, False)) is None:
        return 1
    plain = _cycles(found, 1, target) / _WORTHWHILE
    return min([plain, *(_cycles(found, size, target) for size in _fitting(found))]) / plain


def _fitting(convolution: Convolution) -> list[int]:
    return [n for n in range(2, MOST_POINTS) if all(slide.points(n) <= MOST_POINTS for slide in convolution.slides)]


def _counts(convolution: Convolution, size: int) -> tuple[int, int, int, int]:
    """The planes, tiles, channels and features."""
    slides = convolution.slides
    channels, features, batch = (
        prod(estimate(axis.extent, 1) for axis in axes)
        for axes in (convolution.channels, convolution.features, convolution.batch)
    )
    length = round(_TYPICAL_PIXELS ** (1 / len(slides)))
    tiles = batch * prod(estimate(slide.tiles(size), length) * slide.dilation for slide in slides)
    return prod(slide.points(size) for slide in slides), tiles, channels, features


def _goes_by_tile(convolution: Convolution, size: int, target: AnyTarget) -> bool:
    planes, tiles, channels, features = _counts(convolution, size)
    is_large = convolution.stage.dtype.is_float and tiles >= _FEWEST_TILES_IN_BLOCKS
    return is_large and repays_refetching(target, 4 * planes, channels, features)


def _cycles(convolution: Convolution, size: int, target: AnyTarget) -> float:
    """With tiles of `size`; 1 is the plain sum."""
    planes, tiles, channels, features = _counts(convolution, size)
    vectors = -(-features // target.lanes)
    words = planes * channels * convolution.image.dtype.bytes / 4
    multiplying = product_cycles(target, words * tiles * vectors, words * features * 4)
    if size == 1:
        return multiplying * _WORTHWHILE
    # The taps along an axis that is not transformed share what is spread.
    spread = -(-channels // prod(axis.extent.hi for axis in convolution.other_taps) // target.lanes)
    return multiplying + planes * tiles * (spread + vectors) * _CYCLES_TO_TRANSFORM_A_VECTOR
