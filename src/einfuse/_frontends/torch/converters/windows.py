"""Convolutions, pools and interpolation."""

from collections.abc import Sequence
from dataclasses import replace

from einfuse._expr import build
from einfuse._expr.index import as_index, product
from einfuse._frontends.torch.call import Call, Int, converts, fixed
from einfuse._ops import convolution, patches, pooling, resize, sampling, views
from einfuse._ops.adaptive_pooling import adaptive_pool
from einfuse._ops.broadcast import elementwise
from einfuse._ops.transposed_convolution import conv_transpose
from einfuse._ops.windows import Window
from einfuse._tensor.ir import Reducer, Tensor

_Ints = Sequence[Int]
_OUTSIDE: tuple[sampling.Outside, ...] = ("zeros", "border", "reflection")


def _windows(
    rank: int, size: _Ints, stride: _Ints, padding: _Ints, dilation: _Ints, ceil: bool = False
) -> list[Window]:
    """One number may stand for every axis, and no stride means the size."""
    lists = (size, stride or size, dilation, padding, padding)
    per_axis = ([values] if isinstance(values, int) else values for values in lists)
    columns = [[as_index(values[axis % len(values)]) for axis in range(rank)] for values in per_axis]
    return [replace(Window(*numbers), ceil=ceil) for numbers in zip(*columns, strict=True)]


def _batched(c: Call, x: Tensor, rank: int) -> Tensor:
    return views.unsqueeze(c.g, x, [0]) if x.rank < rank else x


@converts("convolution")
def _convolution(
    c: Call,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: _Ints,
    padding: _Ints,
    dilation: _Ints,
    transposed: bool,
    extra: _Ints,
    groups: Int,
) -> Tensor:
    windows = _windows(w.rank - 2, w.shape[2:], stride, padding, dilation)
    if not transposed:
        return convolution.conv(c.g, x, w, bias, windows, fixed(groups))
    windows = [replace(window, after=window.after - extra[axis % len(extra)]) for axis, window in enumerate(windows)]
    return conv_transpose(c.g, x, w, bias, windows, fixed(groups))


@converts("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    c: Call, x: Tensor, size: _Ints, stride: _Ints, padding: _Ints, dilation: _Ints, ceil: bool
) -> list[Tensor]:
    rank = 2 if "2d" in c.name else 3
    x, windows = _batched(c, x, rank + 2), _windows(rank, size, stride, padding, dilation, ceil)
    y = pooling.max_pool(c.g, x, windows)
    if not c.is_read(1):
        return [y]
    places, plane = pooling.max_pool_places(c.g, x, y, windows, False), build.index_value(product(x.shape[2:]))
    return [y, elementwise(c.g, "place", lambda place: build.apply("mod", place, plane), places)]


@converts("avg_pool2d avg_pool3d")
def _average_pool(
    c: Call, x: Tensor, size: _Ints, stride: _Ints, padding: _Ints, ceil: bool, with_padding: bool, divisor: int | None
) -> Tensor:
    rank = 2 if "2d" in c.name else 3
    x, windows = _batched(c, x, rank + 2), _windows(rank, size, stride, padding, [1], ceil)
    if divisor is None:
        return pooling.average_pool(c.g, x, windows, with_padding)
    return c.map(lambda total: build.apply("div", total, divisor), pooling.pool(c.g, x, windows, Reducer.SUM))


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_pool(c: Call, x: Tensor, sizes: _Ints) -> list[Tensor]:
    return [adaptive_pool(c.g, x, c.shape[-len(sizes) :], Reducer.MAX if "max" in c.name else Reducer.SUM)]


@converts("im2col")
def _im2col(c: Call, x: Tensor, size: _Ints, dilation: _Ints, padding: _Ints, stride: _Ints) -> Tensor:
    return patches.im2col(c.g, _batched(c, x, 4), _windows(2, size, stride, padding, dilation))


@converts("col2im")
def _col2im(c: Call, x: Tensor, _: _Ints, size: _Ints, dilation: _Ints, padding: _Ints, stride: _Ints) -> Tensor:
    return patches.col2im(c.g, _batched(c, x, 3), c.shape[-2:], _windows(2, size, stride, padding, dilation))


@converts("grid_sampler_2d grid_sampler_3d")
def _grid_sample(c: Call, x: Tensor, grid: Tensor, mode: int, outside: int, aligned: bool) -> Tensor:
    return sampling.grid_sample(
        c.g, x, grid, (resize.LINEAR, None, resize.cubic(-0.75))[mode], _OUTSIDE[outside], aligned
    )
