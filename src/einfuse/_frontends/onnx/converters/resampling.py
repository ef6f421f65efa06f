"""Resize and the other interpolating operators."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from einfuse._base.errors import ProgramError
from einfuse._expr.index import ZERO, Index, is_nonneg
from einfuse._frontends.onnx.converters.windows import windows_of
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import resize, sampling
from einfuse._ops.builder import Builder, axes_of
from einfuse._ops.resize import Ratio, Rounding, Sampling
from einfuse._tensor.ir import Reducer, Tensor

_CROP = "tf_crop_and_resize"
_TRANSFORMS: dict[str | None, Callable[[Index, Index, Ratio], Sampling]] = {
    None: resize.asymmetric,
    "asymmetric": resize.asymmetric,
    "align_corners": resize.align_corners,
    "half_pixel": resize.half_pixel,
    "half_pixel_symmetric": resize.half_pixel_symmetric,
    "pytorch_half_pixel": resize.pytorch_half_pixel,
    "tf_half_pixel_for_nn": resize.tensorflow_half_pixel,
}
_ROUNDINGS: tuple[Rounding, ...] = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
_OUTSIDE: tuple[sampling.Outside, ...] = ("zeros", "border", "reflection")


def _intended(value: float) -> Fraction:
    """The simplest fraction that float32 stores as `value`: 0.7 means 7/10, so that 10 pixels become 7 and not 6."""
    if not np.isfinite(value):
        raise ProgramError(f"cannot resize by {value}")
    for bits in range(4, 28, 4):
        fraction = Fraction(float(value)).limit_denominator(1 << bits)
        if np.float32(fraction) == np.float32(value):
            break
    return fraction


def _is_given(node: Node, place: int) -> bool:
    """Opset 11 passes an empty tensor for an input that is not meant."""
    tensor = node.optional(place)
    return tensor is not None and tensor.size is not ZERO


def _targets(node: Node, sources: list[Index]) -> list[tuple[Index, Ratio]]:
    """The new extent and the scale of each axis that is resized."""
    place = 2 if node.version >= 11 else 1
    if _is_given(node, 3) == (_is_given(node, place) or node["scales"] is not None):
        raise ProgramError("exactly one of scales and sizes must be given")
    if _is_given(node, 3):
        sizes = node.extents(3)
        _check_count(len(sizes), len(sources))
        pick = node.choice(
            "keep_aspect_ratio_policy", {None: None, "stretch": None, "not_larger": min, "not_smaller": max}
        )
        if pick is None:
            return [(size, Ratio.of(size, n)) for size, n in zip(sizes, sources, strict=True)]
        number = node.values.number
        p, q = pick(
            Fraction(number(m), max(number(n), 1)) for m, n in zip(sizes, sources, strict=True)
        ).as_integer_ratio()
        return [((2 * p * n + q) // (2 * q), Ratio.of(p, q)) for n in sources]
    scales = [_intended(scale) for scale in node["scales"] or node.array(place).flat]
    _check_count(len(scales), len(sources))
    if any(scale <= 0 for scale in scales):
        raise ProgramError("scales must be positive")
    return [
        (n * scale.numerator // scale.denominator, Ratio.of(scale.numerator, scale.denominator))
        for n, scale in zip(sources, scales, strict=True)
    ]


def _check_count(given: int, wanted: int) -> None:
    if given != wanted:
        raise ProgramError(f"{given} scales, sizes or bounds were given instead of {wanted}")


def _samplings(g: Builder, node: Node) -> dict[int, Sampling]:
    axes = axes_of(node["axes"] or range(node.x.rank), node.x.rank)
    sources = list(g.resolve(node.x.shape[axis] for axis in axes))
    bounds = None
    if node["coordinate_transformation_mode"] == _CROP:
        bounds = list(map(_intended, node.array(1).flat)) if _is_given(node, 1) else []
        _check_count(len(bounds), 2 * len(axes))
    samplings = {}
    for place, (extent, scale) in enumerate(_targets(node, sources)):
        source = sources[place]
        is_whole = bounds is None or bounds[place :: len(axes)] == [0, 1]
        if is_whole and extent is source and scale.numerator is scale.denominator:
            continue
        if bounds is None:
            samplings[axes[place]] = node.choice("coordinate_transformation_mode", _TRANSFORMS)(source, extent, scale)
        else:
            samplings[axes[place]] = resize.cropped(source, extent, scale, *bounds[place :: len(axes)])
    return samplings


@converts("Resize", "Upsample", static=(1, 2))
def _resize(g: Builder, node: Node) -> Tensor:
    y, samplings = node.x, _samplings(g, node)
    kernel = node.choice(
        "mode", {"nearest": None, "linear": resize.LINEAR, "cubic": resize.cubic(node["cubic_coeff_a"])}
    )
    if kernel is not None:
        y = resize.resize(g, y, samplings, kernel, bool(node["antialias"]), bool(node["exclude_outside"]))
    elif node.version >= 11:
        y = resize.resize_nearest(g, y, samplings, node.choice("nearest_mode", {name: name for name in _ROUNDINGS}))
    else:
        # The old operators do not say how they round; this is what ONNX Runtime does.
        for axis, old in samplings.items():
            grows = is_nonneg(old.scale.numerator - old.scale.denominator)
            y = resize.resize_nearest(g, y, {axis: old}, "floor" if grows else "ceil")
    if node["coordinate_transformation_mode"] == _CROP:
        return resize.fill_outside(g, y, node.x.shape, samplings, node["extrapolation_value"])
    return y


@converts("GridSample")
def _grid_sample(g: Builder, node: Node) -> Tensor:
    kernels = {"linear": resize.LINEAR, "cubic": resize.cubic(-0.75)}
    kernel = node.choice("mode", {"nearest": None, **kernels, **{f"bi{name}": k for name, k in kernels.items()}})
    outside = node.choice("padding_mode", {name: name for name in _OUTSIDE})
    return sampling.grid_sample(g, node.x, node.input(1), kernel, outside, bool(node["align_corners"]))


@converts("RoiAlign")
def _roi_align(g: Builder, node: Node) -> Tensor:
    x, boxes, images = node.operands
    bins = node["output_height"], node["output_width"]
    g.require(min(bins) - 1, "the output cannot be {} by {}", *bins)
    centred = node.choice(
        "coordinate_transformation_mode", {None: False, "output_half_pixel": False, "half_pixel": True}
    )
    reducer = node.choice("mode", {"avg": Reducer.SUM, "max": Reducer.MAX})
    return sampling.roi_align(
        g, x, boxes, images, bins, node["sampling_ratio"], node["spatial_scale"], centred, reducer
    )


@converts("DeformConv")
def _deform_conv(g: Builder, node: Node) -> Tensor:
    x, w, offsets, bias, mask = node.x, node.input(1), node.input(2), node.optional(3), node.optional(4)
    windows = windows_of(g, node, x, w)
    return sampling.deformable_conv(g, x, w, offsets, bias, mask, windows, node["group"], node["offset_group"])
