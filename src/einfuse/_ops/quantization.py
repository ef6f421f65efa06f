"""Linear quantisation: `real = (integer - zero) * scale`. Scales and zeros broadcast against the data."""

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import ONE, Index, as_index, ceil_div
from einfuse._expr.scalar import Expr
from einfuse._ops import reductions
from einfuse._ops.broadcast import cast, elementwise, elementwise_onto
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.scalars import add, div, mul, saturate, sub
from einfuse._ops.views import reshape, unsqueeze
from einfuse._tensor.ir import Constant, Reducer, Shape, Tensor

ACTIVATIONS_A_BLOCK = 32
_SMALLEST_RANGE = 1e-36  # 127 over a smaller one would overflow


def spread(g: Builder, parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or zero for all of `x`, for each place along `axis`, or for each `block` of it, made to broadcast."""
    if parameter.size is ONE and not block:
        return reshape(g, parameter, [])
    axis = axis_of(axis, x.rank)
    if not block:
        check_rank(parameter, 1, 1)
        return unsqueeze(g, parameter, range(1, x.rank - axis))
    g.require(block, "the block size cannot be {}", block)
    blocks = replaced(x.shape, axis, ceil_div(x.shape[axis], block))
    g.equate_shapes(parameter.shape, blocks, "the quantisation parameters and the blocks")
    return g.compute("blocks", x.shape, lambda i: parameter[replaced(i, axis, i[axis] // block)])


def centered(g: Builder, x: Tensor, zero: Tensor | None) -> Tensor:
    """`x - zero` in int32. That of bytes is found in int16, which is what some dot products then read."""
    wide = cast(g, x, DType.INT16 if x.dtype.bits == 8 else DType.INT32)
    if zero is not None:
        wide = elementwise_onto(g, "center", sub, wide, cast(g, zero, wide.dtype))
    return cast(g, wide, DType.INT32)


def dequantize(g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    steps, scale = cast(g, centered(g, x, zero), dtype.accumulator), cast(g, scale, dtype.accumulator)
    return cast(g, elementwise_onto(g, "dequantize", mul, steps, scale), dtype)


def unpacked(g: Builder, packed: Tensor, bits: int, length: Index, axis: int = -1) -> Tensor:
    """The unsigned fields of bytes along an axis, lowest first, in int32."""
    axis, count = axis_of(axis, packed.rank), 8 // bits
    g.require(packed.shape[axis] * count - length, "{} bytes do not hold {} values", packed.shape[axis], length)

    def field(i: Shape) -> Expr:
        byte = build.cast(packed[replaced(i, axis, i[axis] // count)], DType.INT32)
        shift = build.cast(build.index_value(i[axis] % count * bits), DType.INT32)
        return byte if bits == 8 else build.apply("and", build.apply("shr", byte, shift), (1 << bits) - 1)

    return g.compute("unpack", replaced(packed.shape, axis, length), field)


def from_nibbles(g: Builder, name: str, values: Array, axis: int) -> Tensor:
    """A constant of int8 or uint8 whose values fit in 4 bits, kept as pairs along an axis."""
    if not -values.ndim <= axis < values.ndim or values.shape[axis] % 2:
        return Constant(name, values)
    dtype = DType.of(values.dtype)
    raised = np.moveaxis(values + 8 * dtype.is_signed, axis, 0).astype(np.uint8)
    pairs = Constant(name, np.moveaxis(raised[::2] | raised[1::2] << 4, 0, axis))
    fields = unpacked(g, pairs, 4, as_index(values.shape[axis]), axis)
    return elementwise(g, name, lambda field: build.cast(sub(field, 8 * dtype.is_signed), dtype), fields)


def dequantize_blocks(g: Builder, steps: Tensor, scales: Tensor, zeros: Tensor | float, block: int) -> Tensor:
    """A matrix in float32, with a scale and a zero for each block of a row. Each element is one multiply-add."""
    scales = cast(g, scales, DType.FLOAT32)
    if isinstance(zeros, Tensor):
        offsets = elementwise(g, "offset", lambda s, z: mul(s, sub(0, build.cast(z, s.dtype))), scales, zeros)

    def element(i: Shape) -> Expr:
        at = i[0], i[1] // block
        offset = offsets[at] if isinstance(zeros, Tensor) else mul(scales[at], -zeros)
        return add(offset, mul(build.cast(steps[i], DType.FLOAT32), scales[at]))

    return g.compute("dequantize", steps.shape, element)


def rounded_by_blocks(g: Builder, x: Tensor, block: int = ACTIVATIONS_A_BLOCK) -> Tensor:
    """float32, with each element a whole number of 127ths of the largest in its block of the last axis."""
    blocks = reshape(g, x, [*x.shape[:-1], x.shape[-1] // block, block])

    def magnitude(i: Shape, k: Shape) -> Expr:
        """As bits, whose order is that of the numbers, and puts NaN above them all."""
        return build.apply("and", build.bitcast(blocks[(*i, *k)], DType.INT32), 0x7FFFFFFF)

    bits = g.reduce("largest", blocks.shape[:-1], [block], Reducer.MAX, magnitude)
    largest = elementwise(g, "largest", lambda value: build.bitcast(value, DType.FLOAT32), bits)
    scale = elementwise(g, "scale", lambda top: mul(top, 1 / 127), largest)
    inverse = elementwise(g, "inverse", lambda top: div(127, build.apply("max_any", top, _SMALLEST_RANGE)), largest)

    def step(i: Shape) -> Expr:
        return build.cast(build.cast(build.apply("round", mul(blocks[i], inverse[i[:-1]])), DType.INT32), DType.INT8)

    steps = g.compute("steps", blocks.shape, step)
    rounded = g.compute("rounded", blocks.shape, lambda i: mul(build.cast(steps[i], DType.FLOAT32), scale[i[:-1]]))
    return reshape(g, rounded, x.shape)


def round_to(g: Builder, steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """A real number of steps from `zero`, as the nearest integer of `dtype`."""

    def rounded(value: Expr, origin: Expr | None = None) -> Expr:
        value = build.cast(value, value.dtype.accumulator)
        if origin is not None:
            value = add(build.apply("round", value), build.cast(origin, value.dtype))
        return saturate(value, dtype)

    return elementwise_onto(g, "quantize", rounded, steps, *([] if zero is None else [zero]))


def quantize(g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """The division is done in the type of `scale`."""
    return round_to(g, elementwise_onto(g, "steps", div, cast(g, x, scale.dtype), scale), zero, dtype)


def dynamic_quantize(g: Builder, x: Tensor, kept: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8 over its own range, widened to include 0; and the scale and the zero.

    Each place along the first `kept` axes has a range of its own.
    """

    def extreme(reducer: Reducer) -> Tensor:
        found = reductions.reduce(g, x, range(kept, x.rank), reducer)
        found = found if kept else reshape(g, found, [])
        return elementwise(g, "range", lambda value: build.apply(reducer.value, value, 0), found)

    def step(low: Expr, high: Expr) -> Expr:
        return build.select(build.apply("eq", low, high), 1, div(sub(high, low), 255))

    least = extreme(Reducer.MIN)
    scale = elementwise(g, "scale", step, least, extreme(Reducer.MAX))
    zero = elementwise(g, "zero", lambda low, s: saturate(div(sub(0, low), s), DType.UINT8), least, scale)
    return quantize(g, x, scale, zero, DType.UINT8), scale, zero
