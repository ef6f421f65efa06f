"""Convolutions, pools and resizing. The operators take channels first, and the compiler chooses the layout anew."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr.index import ZERO, Index, as_index
from einfuse._frontends.tensorflow.node import Node, converts
from einfuse._ops import convolution, pooling, resize, views
from einfuse._ops.broadcast import cast
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.transposed_convolution import conv_transpose
from einfuse._ops.windows import Window, check_windows
from einfuse._tensor.ir import Tensor

_CHANNELS_LAST = {"NHWC": True, "NDHWC": True, "NCHW": False, "NCDHW": False}


def _order(node: Node, rank: int) -> list[int]:
    """Where the batch, the channels and the spatial axes are."""
    return [0, rank - 1, *range(1, rank - 1)] if node.choice("data_format", _CHANNELS_LAST, "NHWC") else [*range(rank)]


def channels_first(g: Builder, node: Node, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """And the way back."""
    check_rank(x, 3)
    order = _order(node, x.rank)
    return views.transpose(g, x, order), lambda y: views.transpose(g, y, list(map(order.index, range(x.rank))))


def _spatial(node: Node, name: str, values: Sequence[int], rank: int, neutral: int = 1) -> list[Index]:
    if len(values) != rank:
        raise ProgramError(f"{name} has entries for {len(values)} axes instead of {rank}")
    batch, channels, *spatial = (values[axis] for axis in _order(node, rank))
    if (batch, channels) != (neutral, neutral):
        raise UnsupportedError(f"{name} along the batch or the channels must be {neutral}")
    return list(map(as_index, spatial))


def _windows(
    g: Builder, node: Node, x: Tensor, sizes: Sequence[Index], strides: Sequence[int], extents: Sequence[Index]
) -> list[Window]:
    rank, padding = x.rank, node.choice("padding", {name: name for name in ("SAME", "VALID", "EXPLICIT")})
    pads = node.get("explicit_paddings") if padding == "EXPLICIT" else [0] * 2 * rank
    steps = _spatial(node, "strides", strides, rank)
    dilations = _spatial(node, "dilations", node.get("dilations", None) or [1] * rank, rank)
    before, after = (_spatial(node, "explicit_paddings", side, rank, 0) for side in (pads[::2], pads[1::2]))
    windows = list(map(Window, sizes, steps, dilations, before, after))
    check_windows(g, x, windows)
    return [w.padded_to_same(n, False) if padding == "SAME" else w for w, n in zip(windows, extents, strict=True)]


def _filters(g: Builder, w: Tensor, rank: int) -> Tensor:
    """From [*window, a, b] to [b, a, *window]."""
    check_rank(w, rank, rank)
    return views.transpose(g, w, [rank - 1, rank - 2, *range(rank - 2)])


@converts("Conv2D Conv3D DepthwiseConv2dNative")
def _conv(g: Builder, node: Node) -> Tensor:
    (x, restore), w = channels_first(g, node, node.x), node.input(1)
    if node.operator == "DepthwiseConv2dNative":
        w = views.reshape(g, w, [*w.shape[:2], 1, w.shape[2] * w.shape[3]])
    w = _filters(g, w, x.rank)
    (channels,) = g.resolve(x.shape[1:2])
    groups = w.shape[0] // node.input(1).shape[3] if "Depthwise" in node.operator else channels // w.shape[1]
    windows = _windows(g, node, x, w.shape[2:], node.get("strides"), x.shape[2:])
    return restore(convolution.conv(g, x, w, None, windows, max(groups.value or 1, 1)))


@converts("Conv2DBackpropInput Conv3DBackpropInputV2")
def _conv_transpose(g: Builder, node: Node) -> Tensor:
    (x, restore), sizes = channels_first(g, node, node.input(2)), node.extents(0)
    w = _filters(g, node.input(1), x.rank)
    _, channels, *extents = (
        [sizes[axis] for axis in _order(node, x.rank)] if len(sizes) > 2 else [ZERO, w.shape[1], *sizes]
    )
    windows = _windows(g, node, x, w.shape[2:], node.get("strides"), extents)
    for axis, (window, n, wanted) in enumerate(zip(windows, x.shape[2:], extents, strict=True)):
        windows[axis] = replace(window, after=(n - 1) * window.stride + window.span - window.before - wanted)
    return restore(conv_transpose(g, x, w, None, windows, node.values.number(channels // w.shape[1])))


@converts("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D")
def _pool(g: Builder, node: Node) -> Tensor:
    x, restore = channels_first(g, node, node.x)
    sizes, strides = map(node.numbers, (1, 2)) if "V2" in node.operator else map(node.get, ("ksize", "strides"))
    windows = _windows(g, node, x, _spatial(node, "ksize", sizes, x.rank), strides, x.shape[2:])
    is_max = node.operator.startswith("Max")
    return restore(pooling.max_pool(g, x, windows) if is_max else pooling.average_pool(g, x, windows, False))


@converts("DepthToSpace SpaceToDepth")
def _blocks(g: Builder, node: Node) -> Tensor:
    x, restore = channels_first(g, node, node.x)
    move = views.depth_to_space if node.operator == "DepthToSpace" else views.space_to_depth
    return restore(move(g, x, node.get("block_size"), False))


@converts("ResizeBilinear")
def _resize(g: Builder, node: Node) -> Tensor:
    check_rank(node.x, 4, 4)
    transform = resize.align_corners if node.get("align_corners", False) else resize.asymmetric
    transform = resize.half_pixel if node.get("half_pixel_centers", False) else transform
    axes = zip((1, 2), g.resolve(node.x.shape[1:3]), node.extents(1, 2), strict=True)
    samplings = {axis: transform(n, size, resize.Ratio.of(size, n)) for axis, n, size in axes}
    return resize.resize(g, cast(g, node.x, DType.FLOAT32), samplings, resize.LINEAR, False, False)


@converts("ResizeNearestNeighbor")
def _resize_nearest(g: Builder, node: Node) -> Tensor:
    check_rank(node.x, 4, 4)
    sizes = dict(zip((1, 2), node.extents(1, 2), strict=True))
    is_aligned, is_centred = node.get("align_corners", False), node.get("half_pixel_centers", False)
    return resize.resize_nearest_in_floats(g, node.x, sizes, is_aligned, is_centred)
