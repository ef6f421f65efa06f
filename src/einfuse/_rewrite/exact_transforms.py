"""Winograd's transforms for pairs of int16, with no rounding.

Whole points make every matrix whole but for one common divisor. Sums may wrap, since all of it holds modulo 2^32: the
odd part of the divisor is removed by its inverse, and the rest by a shift. The result is exact if the transformed
operands fit int16 and the true sum, shifted up, fits int32. `Exact.holds` proves both from the weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import Axis
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read
from einfuse._rewrite.toom_cook import matrices_at
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Stage, indices_of, tensor_of

_POINTS = (0, 1, -1, 2, -2)
_LARGEST_ELEMENT = 255  # the operands of a pair are differences of two bytes


def unpaired(stage: Stage) -> Stage | None:
    """A window of `dot_int16` with constant weights, as plain products whose last reduction axis ran over the pairs.

    It only describes the sum: in int16 it would wrap.
    """
    match stage.body:
        case Op(name="dot_int16", args=(Op(name="word", args=(Read() as low, Read() as high)), Read() as words)):
            pairs = [x for x in stage.reduce_axes if any(index is x.index * 2 for index in low.indices)]
        case _:
            return None
    if (
        len(pairs) != 1
        or not isinstance(words.source, Constant)
        or not ((x := contraction_of(stage)) and x.slides(low))
    ):
        return None
    (pair,), axes = pairs, [axis for axis in stage.all_axes if axis in words.vars and axis not in pairs]
    channel = Axis("channel", pair.extent * 2)
    image = tensor_of(low)[[channel.index if index is pair.index * 2 else index for index in low.indices]]
    halves = [Mapper({channel: pair.index * 2 + half}).expr(image) for half in (0, 1)]
    if halves != [low, high] or pair in image.vars or not words.vars <= {*axes, pair}:
        return None
    if not all(axis.extent.value for axis in (*axes, pair)):
        return None
    weights = np.ascontiguousarray(evaluate(Stage("words", (*axes, pair), words), {}, {})).view(np.int16)
    body = build.apply("mul", image, Constant(words.source.name, weights)[indices_of((*axes, channel))])
    over = [*(axis for axis in stage.reduce_axes if axis is not pair), channel]
    return Stage(stage.name, stage.axes, body, over, stage.reducer, stage.origins)


class Exact:
    """The matrices for tiles of `size` along axes with these numbers of taps, as `toom_cook.matrices` orders them."""

    def __init__(self, size: int, taps: Sequence[int]) -> None:
        self.matrices: list[tuple[Array, Array, Array]] = []
        self._divisor = 1
        for count in taps:
            gather, scale, scatter = matrices_at(_POINTS[: size + count - 2], size, count)
            divisor = math.lcm(*(round(1 / abs(row[0])) for row in scale[:-1]))
            scale[:-1] *= divisor
            gather[:, -1] *= divisor  # in the weights, the last point's share would overflow
            self.matrices.append((gather, np.rint(scale), scatter))
            self._divisor *= divisor
        self._shift = (self._divisor & -self._divisor).bit_length() - 1

    def holds(self, weights: Read, features: Sequence[Axis]) -> bool:
        assert isinstance(weights.source, Constant)
        sizes = np.abs(weights.source.array)
        terms = tuple(place for place, index in enumerate(weights.indices) if index.vars.isdisjoint(features))
        weight_gain, image_gain = (math.prod(np.abs(x[n]).sum(1).max() for x in self.matrices) for n in (1, 2))
        fits_int16 = max(int(sizes.max()) * weight_gain, _LARGEST_ELEMENT * image_gain) <= DType.INT16.highest
        return fits_int16 and _LARGEST_ELEMENT * int(sizes.sum(terms, np.int64).max()) < 1 << (31 - self._shift)

    def divided(self, value: Expr) -> Expr:
        inverse = np.uint32(pow(self._divisor >> self._shift, -1, 1 << 32)).astype(np.int32)
        return build.apply("shr", build.apply("mul", value, int(inverse)), self._shift)


def paired(name: str, image: Expr, planes: Array, axes: Sequence[Axis], channel: Axis) -> tuple[Expr, Axis]:
    """The term for `image` times `planes`, which lie over `axes`, and the axis of pairs that replaces `channel`."""
    pair, place = Axis("pair", channel.extent // 2), axes.index(channel)
    words = np.ascontiguousarray(np.moveaxis(planes.astype(np.int16), place, -1)).view(np.int32)
    weights = Constant(name, words)[indices_of([*axes[:place], *axes[place + 1 :], pair])]
    halves = (Mapper({channel: pair.index * 2 + half}).expr(image) for half in (0, 1))
    return build.apply("dot_int16", build.word(*halves), weights), pair
