"""The geometry of sliding windows, which convolutions and pools share. Tensors are [batch, channels, *spatial]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from einfuse._base.errors import ProgramError
from einfuse._expr.index import ONE, ZERO, Index, ceil_div, is_nonneg, maximum, minimum
from einfuse._expr.scalar import Expr
from einfuse._ops.assembly import pad
from einfuse._ops.builder import Builder
from einfuse._tensor.ir import Shape, Tensor


@dataclass(frozen=True)
class Window:
    """One spatial axis. With `ceil`, the last window may overhang the padding, if it starts before the data ends."""

    size: Index
    stride: Index = ONE
    dilation: Index = ONE
    before: Index = ZERO
    after: Index = ZERO
    ceil: bool = False

    @property
    def span(self) -> Index:
        return (self.size - 1) * self.dilation + 1

    def padded_to_same(self, extent: Index, extra_before: bool) -> Window:
        """This window, padded so that there are `ceil(extent / stride)` of it; an odd total is split as told."""
        total = maximum((ceil_div(extent, self.stride) - 1) * self.stride + self.span - extent, 0)
        before = total - total // 2 if extra_before else total // 2
        return replace(self, before=before, after=total - before, ceil=False)

    def count(self, extent: Index) -> Index:
        """How many places the window takes along an axis of `extent`."""
        room = extent + self.before + self.after - self.span
        if not self.ceil:
            return room // self.stride + 1
        return minimum(ceil_div(room, self.stride) + 1, ceil_div(extent + self.before, self.stride))

    def tap(self, place: Index, offset: Index) -> Index:
        """Where an element of a window lies in the padded axis."""
        return place * self.stride + offset * self.dilation


def check_windows(g: Builder, x: Tensor, windows: Sequence[Window]) -> None:
    if x.rank != len(windows) + 2:
        raise ProgramError(f"a window of {len(windows)} axes does not suit an input of shape {list(x.shape)}")
    for window in windows:
        for name in ("size", "stride", "dilation"):
            g.require(getattr(window, name) - 1, f"a window's {name} must be positive, not {{}}", getattr(window, name))


def slide(g: Builder, x: Tensor, windows: Sequence[Window], fill: Expr) -> tuple[Tensor, Shape]:
    """`x` padded so that every window lies inside it, and the number of windows along each axis."""
    check_windows(g, x, windows)
    counts, widths = [], [(ZERO, ZERO)] * 2
    for window, extent in zip(windows, g.resolve(x.shape[2:]), strict=True):
        count, after = window.count(extent), window.after
        message = "a window that spans {} does not fit in an axis of {}, padding included"
        g.require(count - minimum(extent, 1), message, window.span, extent + window.before + after)
        overhang = window.tap(count - 1, window.size - 1) + 1 - window.before - extent
        if window.ceil:
            after = maximum(after, overhang) if overhang.value is not None else after + window.stride - 1
        elif window.before is ZERO and is_nonneg(-overhang):
            after = ZERO
        counts.append(count)
        widths.append((window.before, after))
    return pad(g, x, widths, fill), tuple(counts)


def taps(windows: Sequence[Window], places: Sequence[Index], offsets: Sequence[Index]) -> Shape:
    return tuple(map(Window.tap, windows, places, offsets))
