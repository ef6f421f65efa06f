"""Convolutions. Padding comes in a stage before the contraction, and the bias in one after it."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import ZERO, Index
from einfuse._expr.scalar import Expr
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.scalars import add, mul
from einfuse._ops.views import reshape
from einfuse._ops.windows import Window, slide, taps
from einfuse._tensor.ir import Reducer, Shape, Tensor


def add_bias(g: Builder, y: Tensor, bias: Tensor | None) -> Tensor:
    """Add an entry of `bias` to each channel."""
    if bias is None:
        return y
    g.equate_shapes(bias.shape, y.shape[1:2], "the bias and the output channels")
    return g.compute("bias", y.shape, lambda i: add(y[i], bias[i[1]]))


def per_group(g: Builder, channels: Index, groups: int) -> Index:
    g.require(groups - 1, "there must be at least one group, not {}", groups)
    g.require(-(channels % groups), "{} channels cannot be shared among {} groups", channels, groups)
    return channels // groups


def _group_axis(groups: int) -> list[int]:
    return [groups] if groups > 1 else []


def _with_group(i: Shape, groups: int) -> Shape:
    """Subscripts that name the group after the batch, even where there is only one."""
    return i if groups > 1 else (i[0], ZERO, *i[1:])


def conv(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """Cross-correlate `x` with `w`, which is [filters, channels of a group, *window]."""
    check_rank(w, x.rank, x.rank)
    padded, counts = slide(g, x, windows, build.const(0, x.dtype))
    sizes = g.equate_shapes(w.shape[2:], [window.size for window in windows], "the filters and the window")
    filters, channels = per_group(g, w.shape[0], groups), w.shape[1]
    g.equate(x.shape[1], channels * groups, "the input has {} channels, but the filters take {}")

    def term(i: Shape, k: Shape) -> Expr:
        n, group, f, *places = _with_group(i, groups)
        pixel = padded[(n, group * channels + k[0], *taps(windows, places, k[1:]))]
        return mul(pixel, w[(group * filters + f, *k)])

    y: Tensor = g.reduce(
        "conv", [x.shape[0], *_group_axis(groups), filters, *counts], [channels, *sizes], Reducer.SUM, term
    )
    if groups > 1:
        y = reshape(g, y, [x.shape[0], w.shape[0], *counts])
    return add_bias(g, y, bias)
