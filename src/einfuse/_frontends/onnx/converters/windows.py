"""Convolutions and pools."""

from collections.abc import Sequence
from dataclasses import replace

from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import Index, IndexLike, as_index, maximum
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import convolution, pooling
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.generators import full
from einfuse._ops.indexing import scatter_flat
from einfuse._ops.patches import col2im
from einfuse._ops.transposed_convolution import conv_transpose
from einfuse._ops.windows import Window, check_windows
from einfuse._tensor.ir import Tensor

_EXTRA_BEFORE = {None: None, "": None, "NOTSET": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}


def _per_axis(node: Node, name: str, default: int, count: int) -> list[Index]:
    values = node[name] or [default] * count
    if len(values) != count:
        raise ProgramError(f"{name} has {len(values)} entries instead of {count}")
    return list(map(as_index, values))


def _explicit_windows(node: Node, sizes: Sequence[IndexLike]) -> list[Window]:
    """The windows that the attributes describe, before any automatic padding."""
    rank = len(sizes)
    strides, dilations = _per_axis(node, "strides", 1, rank), _per_axis(node, "dilations", 1, rank)
    pads = [as_index(0)] * 2 * rank if node["auto_pad"] == "VALID" else _per_axis(node, "pads", 0, 2 * rank)
    return [
        Window(as_index(size), strides[axis], dilations[axis], pads[axis], pads[rank + axis], bool(node["ceil_mode"]))
        for axis, size in enumerate(sizes)
    ]


def windows_of(g: Builder, node: Node, x: Tensor, w: Tensor | None = None) -> list[Window]:
    check_rank(x, 3)
    windows = _explicit_windows(node, node["kernel_shape"] or (w.shape[2:] if w else []))
    check_windows(g, x, windows)
    extra_before = node.choice("auto_pad", _EXTRA_BEFORE)
    if extra_before is None:
        return windows
    return [window.padded_to_same(extent, extra_before) for window, extent in zip(windows, x.shape[2:], strict=True)]


@converts("Conv")
def _conv(g: Builder, node: Node) -> Tensor:
    x, w = node.x, node.input(1)
    return convolution.conv(g, x, w, node.optional(2), windows_of(g, node, x, w), node["group"])


@converts("MaxPool")
def _max_pool(g: Builder, node: Node) -> list[Tensor]:
    windows = windows_of(g, node, node.x)
    y = pooling.max_pool(g, node.x, windows)
    return [y, pooling.max_pool_places(g, node.x, y, windows, bool(node["storage_order"]))] if node.outputs > 1 else [y]


@converts("AveragePool")
def _average_pool(g: Builder, node: Node) -> Tensor:
    return pooling.average_pool(g, node.x, windows_of(g, node, node.x), bool(node["count_include_pad"]))


@converts("LpPool")
def _lp_pool(g: Builder, node: Node) -> Tensor:
    return pooling.lp_pool(g, node.x, windows_of(g, node, node.x), node["p"])


@converts("GlobalLpPool")
def _global_lp_pool(g: Builder, node: Node) -> Tensor:
    return pooling.lp_pool(g, node.x, [Window(extent) for extent in node.x.shape[2:]], node["p"])


@converts("ConvTranspose")
def _conv_transpose(g: Builder, node: Node) -> Tensor:
    x, w = node.x, node.input(1)
    check_rank(x, 3)
    windows = _explicit_windows(node, node["kernel_shape"] or w.shape[2:])
    check_windows(g, x, windows)
    extra_before = node.choice("auto_pad", _EXTRA_BEFORE)
    given = (node["output_shape"] or [])[-len(windows) :]
    if 0 < len(given) < len(windows):
        raise ProgramError(f"output_shape has {len(given)} entries instead of {len(windows)}")
    for axis, extra in enumerate(_per_axis(node, "output_padding", 0, len(windows))):
        window, extent = windows[axis], x.shape[2 + axis]
        before, after = window.before, window.after
        if given or extra_before is not None:
            total = (
                (extent - 1) * window.stride + window.span + extra - (given[axis] if given else extent * window.stride)
            )
            # A result that is longer than the sums reach grows at its end.
            cut = maximum(total, 0)
            before = cut // 2 if extra_before is False else cut - cut // 2
            after = total - before
        windows[axis] = replace(window, before=before, after=after - extra)
    return conv_transpose(g, x, w, node.optional(2), windows, node["group"])


@converts("MaxUnpool", static=(2,))
def _max_unpool(g: Builder, node: Node) -> Tensor:
    x, windows = node.x, windows_of(g, node, node.x)
    spatial = [(n - 1) * w.stride + w.size - w.before - w.after for w, n in zip(windows, x.shape[2:], strict=True)]
    blank = full(g, node.extents(2) if node.optional(2) else [*x.shape[:2], *spatial], build.const(0, x.dtype))
    return scatter_flat(g, blank, node.input(1), x)


@converts("Col2Im", static=(1, 2))
def _col2im(g: Builder, node: Node) -> Tensor:
    return col2im(g, node.x, node.indices(1), _explicit_windows(node, node.indices(2)))
