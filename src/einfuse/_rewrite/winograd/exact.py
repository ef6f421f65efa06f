"""Winograd's transforms for differences of bytes, held in int16, with no rounding.

Whole points make every matrix whole but for one common divisor. Sums may wrap, since all of it holds modulo 2^32: the
odd part of the divisor is removed by its inverse, and the rest by a shift. The result is exact if the transformed
operands fit int16 and the true sum, shifted up, fits int32. `Exact.holds` proves both from the weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._rewrite.winograd.toom_cook import matrices_at

_POINTS = (0, 1, -1, 2, -2)
_LARGEST_ELEMENT = 255  # a difference of two bytes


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

    def holds(self, weights: Array) -> bool:
        """For weights by tap, channel and filter."""
        sizes = np.abs(weights)
        weight_gain, image_gain = (math.prod(np.abs(x[n]).sum(1).max() for x in self.matrices) for n in (1, 2))
        fits_int16 = max(int(sizes.max()) * weight_gain, _LARGEST_ELEMENT * image_gain) <= DType.INT16.highest
        return fits_int16 and _LARGEST_ELEMENT * int(sizes.sum((0, 1), np.int64).max()) < 1 << (31 - self._shift)

    def divided(self, value: Expr) -> Expr:
        inverse = np.uint32(pow(self._divisor >> self._shift, -1, 1 << 32)).astype(np.int32)
        return build.apply("shr", build.apply("mul", value, int(inverse)), self._shift)
