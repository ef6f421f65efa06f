"""Images as matrices with a column for each window, and back."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, product
from einfuse._ops.assembly import pad
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.generators import full
from einfuse._ops.views import reshape
from einfuse._ops.windows import Window, slide, taps
from einfuse._tensor.ir import Reducer, Scatter, Tensor, indices_of, make_axes


def im2col(g: Builder, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """[batch, channels, *spatial] to [batch, channels * window, places]."""
    padded, counts = slide(g, x, windows, build.const(0, x.dtype))
    sizes, middle = [window.size for window in windows], 2 + len(windows)
    patches = g.compute(
        "patches", (*x.shape[:2], *sizes, *counts), lambda i: padded[i[:2] + taps(windows, i[middle:], i[2:middle])]
    )
    return reshape(g, patches, [x.shape[0], x.shape[1] * product(sizes), product(counts)])


def col2im(g: Builder, columns: Tensor, image: Sequence[Index], windows: Sequence[Window]) -> Tensor:
    """The transpose of `im2col`: where windows overlap, their elements are added."""
    check_rank(columns, 3, 3)
    zero, sizes, middle = build.const(0, columns.dtype), [window.size for window in windows], 2 + len(windows)
    leading = (columns.shape[0], columns.shape[1] // product(sizes))
    blank, counts = slide(g, full(g, (*leading, *image), zero), windows, zero)
    g.equate(columns.shape[2], product(counts), "there are {} columns for {} windows")
    patches = reshape(g, columns, (*leading, *sizes, *counts))
    axes = make_axes(patches.shape)
    i = indices_of(axes)
    sums = Scatter("col2im", blank, axes, i[:2] + taps(windows, i[middle:], i[2:middle]), patches[i], Reducer.SUM)
    margins = [(-w.before, n + w.before - m) for w, n, m in zip(windows, image, sums.shape[2:], strict=True)]
    return pad(g, sums, [(ZERO, ZERO)] * 2 + margins, zero)
