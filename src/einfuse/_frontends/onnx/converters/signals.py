"""Fourier transforms and filter banks."""

import numpy as np

from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import fourier
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.views import unsqueeze
from einfuse._tensor.ir import Constant, Shape, Tensor


def _with_a_phase(g: Builder, spectrum: Tensor, axis: int) -> Tensor:
    """Exporters spell `angle` as `atan(y / x)`, plus pi if `y > 0`. That gives -pi at `y = +0`, and NaN at the origin.

    ONNX Runtime's rounding errors hide both. Here such zeros become positive numbers far below the rounding error.
    """
    trace = 2.0 ** -(spectrum.dtype.precision + 16)

    def part(i: Shape) -> Expr:
        real, imaginary, first = (spectrum[(*at[:-1], n)] for at, n in ((i, 0), (i, 1), (replaced(i, axis, 0), 0)))
        is_real_part = build.less(i[-1], 1)
        is_lost = select(is_real_part, apply("eq", real, 0), apply("lt", real, 0))
        size = apply("abs", select(is_real_part, first, real))
        return select(apply("and", apply("eq", imaginary, 0), is_lost), apply("mul", size, trace), spectrum[i])

    return g.compute("spectrum", spectrum.shape, part)


@converts("DFT", static=(1, 2))
def _dft(g: Builder, node: Node) -> Tensor:
    given = node.number(2) if node.optional(2) else node["axis"] if node.version < 20 else -2
    axis, inverse, onesided = axis_of(given, node.x.rank), bool(node["inverse"]), bool(node["onesided"])
    extent = node.x.shape[axis]
    length = node.index(1) if node.optional(1) else 2 * extent - 2 if inverse and onesided else extent
    y = fourier.dft(g, node.x, axis, length, inverse, onesided)
    return y if inverse else _with_a_phase(g, y, axis)


@converts("STFT", static=(1, 3))
def _stft(g: Builder, node: Node) -> Tensor:
    """PyTorch exports a real signal without the axis of its parts."""
    check_rank(node.x, 2, 3)
    x, window = node.x if node.x.rank == 3 else unsqueeze(g, node.x, [2]), node.optional(2)
    length = node.index(3) if node.optional(3) else window.size if window else node.x.shape[1]
    return _with_a_phase(g, fourier.stft(g, x, node.index(1), length, window, bool(node["onesided"])), 2)


@converts("MelWeightMatrix", static=(0, 1, 2, 3, 4))
def _mel_weights(g: Builder, node: Node) -> Tensor:
    bins, length, rate, lowest, highest = map(node.number, range(5))
    if bins < 0 or length < 0 or not 0 <= lowest <= highest <= rate / 2 or not rate:
        raise ProgramError("the counts cannot be negative, and the edges must lie between 0 and half the sample rate")
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bins + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(mels) // rate
    left, centre, right, row = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.minimum((row - left) / np.maximum(centre - left, 1), (right - row) / np.maximum(right - centre, 1))
    weights = np.where(row == centre, 1, np.maximum(slopes, 0))
    return Constant("mel", weights.astype(dtype_of(node["output_datatype"]).numpy))
