"""Transposed convolution as true contractions, with no zeros stuffed between the inputs.

Input `i` and tap `k` meet at `i * stride + k * dilation`. Taps that are `period` apart land on the same phase of the
output, so each phase is an ordinary convolution with its own taps; a last view interleaves the phases.
"""

import math
from collections.abc import Sequence

from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, ceil_div
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import concat, pad
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.convolution import add_bias, per_group
from einfuse._ops.generators import full
from einfuse._ops.scalars import mul
from einfuse._ops.views import reshape
from einfuse._ops.windows import Window, check_windows
from einfuse._tensor.ir import Reducer, Shape, Tensor


class _Phases:
    """One spatial axis. Row `q` of phase `j` is the output at `(first_row + q) * stride + j * dilation - before`."""

    def __init__(self, window: Window, extent: Index) -> None:
        size, stride, dilation = window.size.value, window.stride.value, window.dilation.value
        if size is None or stride is None or dilation is None:
            raise UnsupportedError("the filters of a transposed convolution must have a fixed size; pin their shape")
        self.size, self.before, self.common = size, window.before, math.gcd(stride, dilation)
        self.period, self.step = stride // self.common, dilation // self.common
        self.most_taps = -(-size // self.period)
        self.extent = (extent - 1) * stride + window.span - window.before - window.after
        self.first_row = ceil_div(window.before - (self.period - 1) * dilation, stride)
        self.rows = (window.before + self.extent - 1) // stride + 1 - self.first_row
        reach = (self.most_taps - 1) * self.step
        self.widths = reach - self.first_row, self.rows + self.first_row - extent

    def runs(self) -> list[tuple[range, int]]:
        """The phases, in runs that have the same number of taps."""
        taps, extra = divmod(self.size, self.period)
        return [run for run in ((range(extra), taps + 1), (range(extra, self.period), taps)) if run[0]]

    def source(self, place: Index) -> tuple[Index, Index]:
        """The row and the phase of an output."""
        reduced = (place + self.before) // self.common
        phase = reduced * pow(self.step, -1, self.period) % self.period
        row = (reduced if self.step == 1 else reduced - phase * self.step) // self.period
        return row - self.first_row, phase

    def is_reached(self, place: Index) -> Expr:
        return build.equal((place + self.before) % self.common, 0)


def conv_transpose(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """`w` is [channels, filters of a group, *window]. Padding is cut off the result, or added if negative."""
    check_rank(w, x.rank, x.rank)
    check_windows(g, x, windows)
    g.equate_shapes(w.shape[2:], [window.size for window in windows], "the filters and the window")
    total = g.equate(x.shape[1], w.shape[0], "the input has {} channels, but the filters take {}")
    channels, filters = per_group(g, total, groups), w.shape[1]
    axes = [_Phases(window, extent) for window, extent in zip(windows, g.resolve(x.shape[2:]), strict=True)]
    for axis in axes:
        g.require(axis.extent, "the padding leaves an extent of {}", axis.extent)
    padded = pad(g, x, [(ZERO, ZERO)] * 2 + [axis.widths for axis in axes], build.const(0, x.dtype))
    leading = (x.shape[0], groups, filters)

    def contraction(runs: Sequence[tuple[range, int]]) -> Tensor:
        def term(i: Shape, k: Shape) -> Expr:
            pixel, tap = [], []
            for axis, (phases, taps), row, phase, t in zip(axes, runs, i[3::2], i[4::2], k[1:], strict=True):
                pixel.append(row + (t + axis.most_taps - taps) * axis.step)
                tap.append((taps - 1 - t) * axis.period + phase + phases.start)
            channel = i[1] * channels + k[0]
            return mul(padded[(i[0], channel, *pixel)], w[(channel, i[2], *tap)])

        spatial = [n for axis, (phases, _) in zip(axes, runs, strict=True) for n in (axis.rows, len(phases))]
        shape, counts = (*leading, *spatial), [taps for _, taps in runs]
        if 0 in counts:
            return full(g, shape, build.const(0, x.dtype))
        return g.reduce("conv_transpose", shape, [channels, *counts], Reducer.SUM, term)

    def all_phases(chosen: list[tuple[range, int]]) -> Tensor:
        if len(chosen) == len(axes):
            return contraction(chosen)
        pieces = [all_phases([*chosen, run]) for run in axes[len(chosen)].runs()]
        return pieces[0] if len(pieces) == 1 else concat(g, pieces, 4 + 2 * len(chosen))

    phased = all_phases([])

    def interleaved(i: Shape) -> Expr:
        spatial = [index for source in map(_Phases.source, axes, i[3:]) for index in source]
        return build.when(build.all_of(map(_Phases.is_reached, axes, i[3:])), phased[(*i[:3], *spatial)], 0)

    extents = [axis.extent for axis in axes]
    y = g.compute("interleave", (*leading, *extents), interleaved)
    return add_bias(g, reshape(g, y, [x.shape[0], filters * groups, *extents]), bias)
