"""Discrete Fourier transforms, as products with a table of twiddle factors. A last axis of 2 holds complex numbers."""

import math

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import Index, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.scalars import div, mul, number
from einfuse._tensor.ir import Reducer, Shape, Tensor


def dft(g: Builder, x: Tensor, axis: int, length: Index, inverse: bool, onesided: bool) -> Tensor:
    """`x` is cut or zero-padded to `length`. With `onesided`, the signal is real and only half its spectrum is held."""
    axis = axis_of(axis, x.rank)
    if axis == x.rank - 1 or x.shape[-1].value not in (1, 2):
        raise ProgramError(f"the last axis of {list(x.shape)} must hold the 1 or 2 parts of a number")
    g.require(length - 1, "the length must be positive, not {}", length)
    half, is_real = length // 2 + 1, onesided and inverse
    terms = minimum(x.shape[axis], half if is_real else length)
    results, parts = half if onesided and not inverse else length, 1 if is_real else 2

    def twiddle(i: Shape) -> Expr:
        result, part, term, source_part = i
        # In quarter turns, so that the sine and both signs are one cosine, and zeros are exact.
        quarters = (4 * result * term * (1 if inverse else -1) + (source_part - part) * length) % (4 * length)
        angle = div(mul(number(quarters, DType.FLOAT64), math.pi / 2), number(length, DType.FLOAT64))
        value = build.select(build.equal(quarters % (2 * length), length), 0, build.apply("cos", angle))
        if is_real:
            value = build.select(build.equal(2 * term % length, 0), value, mul(value, 2))
        return build.cast(div(value, number(length, DType.FLOAT64)) if inverse else value, x.dtype)

    table = g.compute("twiddles", [results, parts, terms, x.shape[-1]], twiddle)
    return g.reduce(
        "dft",
        (*replaced(x.shape[:-1], axis, results), parts),
        [terms, x.shape[-1]],
        Reducer.SUM,
        lambda i, k: mul(x[(*replaced(i[:-1], axis, k[0]), k[1])], table[(i[axis], i[-1], *k)]),
    )


def stft(g: Builder, x: Tensor, step: Index, length: Index, window: Tensor | None, onesided: bool) -> Tensor:
    """The transform of each frame of `x`, which is [batch, samples, parts]."""
    check_rank(x, 3, 3)
    g.require(step - 1, "the step must be positive, not {}", step)
    g.require(x.shape[1] - length, "a frame of {} does not fit in a signal of {}", length, x.shape[1])
    if window is not None:
        g.equate_shapes(window.shape, [length], "the window and a frame")

    def frame(i: Shape) -> Expr:
        sample = x[i[0], i[1] * step + i[2], i[3]]
        return sample if window is None else mul(sample, window[i[2]])

    frames = g.compute("frames", [x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]], frame)
    return dft(g, frames, 2, length, inverse=False, onesided=onesided)
