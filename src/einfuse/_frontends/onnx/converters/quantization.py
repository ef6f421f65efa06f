"""Quantisation, and the products of quantised tensors."""

from collections.abc import Sequence

import numpy as np
import onnx

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr.index import as_index
from einfuse._frontends.onnx.converters.casts import converted, numbers
from einfuse._frontends.onnx.converters.windows import windows_of
from einfuse._frontends.onnx.extensions import MICROSOFT
from einfuse._frontends.onnx.files import CODED, NARROW_RANGES, dtype_of
from einfuse._frontends.onnx.kinds import Coded, element_type
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import gguf
from einfuse._ops.broadcast import apply, cast, elementwise, elementwise_onto, widen
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.contractions import matmul
from einfuse._ops.convolution import conv
from einfuse._ops.quantization import centered, dequantize, dynamic_quantize, quantize, round_to, spread
from einfuse._ops.scalars import clip, div, mul
from einfuse._ops.views import unsqueeze
from einfuse._tensor.ir import Constant, Tensor


def _scale_and_zero(g: Builder, node: Node) -> tuple[Tensor, Tensor | None]:
    axis, block = node["axis"] or 0, node["block_size"] or 0
    scale, *zero = (spread(g, numbers(g, p), node.x, axis, block) for p in node.operands[1:])
    return scale, zero[0] if zero else None


@converts("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear", reads_codes=True)
def _quantize(g: Builder, node: Node) -> Tensor:
    scale, zero = _scale_and_zero(g, node)
    code = element_type(node.input(2)) if zero else node["output_dtype"] or onnx.TensorProto.UINT8
    precision = dtype_of(node["precision"]) if node["precision"] else scale.dtype
    scale = cast(g, scale, precision if precision.is_float else DType.FLOAT64)
    if code not in CODED:
        return quantize(g, node.x, scale, zero, dtype_of(code))
    if code in NARROW_RANGES:
        steps = quantize(g, node.x, scale, zero, CODED[code])
        return Coded(elementwise(g, "clip", lambda value: clip(value, *NARROW_RANGES[code]), steps), code)
    steps = elementwise_onto(g, "steps", div, cast(g, node.x, scale.dtype), scale)
    return converted(g, node, apply(g, "add", widen(g, steps), zero) if zero else steps, code)


@converts("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear", reads_codes=True)
def _dequantize(g: Builder, node: Node) -> Tensor:
    x, (scale, zero) = numbers(g, node.x), _scale_and_zero(g, node)
    dtype = dtype_of(node["output_dtype"]) if node["output_dtype"] else scale.dtype
    if not x.dtype.is_float:
        return dequantize(g, x, scale, zero, dtype)
    steps = apply(g, "sub", x, zero) if zero else x
    return cast(g, elementwise_onto(g, "dequantize", mul, steps, cast(g, scale, x.dtype)), dtype)


@converts("DequantizePacked")
def _dequantize_packed(g: Builder, node: Node) -> Tensor:
    form, shape = node["format"].removeprefix("gguf:"), node["shape"]
    check_rank(node.x, 1, 1)
    if not shape or min(shape) < 0 or form == node["format"]:
        raise ProgramError(f"there is no format {node['format']!r} with the shape {shape}")
    if form in gguf.FORMATS:
        y = gguf.dequantize_packed(g, node.x, form, list(map(as_index, shape)))
    else:
        y = _by_codebook(node, form)
    return cast(g, y, dtype_of(node["output_dtype"]))


def _by_codebook(node: Node, form: str) -> Tensor:
    """These formats index tables that only the standard's own decoder holds, so it expands them when compiling."""
    from onnx.reference import ReferenceEvaluator

    call = onnx.helper.make_node(node.operator, ["x"], ["y"], format=node["format"], shape=node["shape"])
    try:
        (values,) = ReferenceEvaluator(call).run(None, {"x": node.array(0)})
    except ValueError as error:
        raise ProgramError(str(error)) from None
    return Constant(form, np.asarray(values))


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(g: Builder, node: Node) -> Sequence[Tensor]:
    return dynamic_quantize(g, node.x)


def by_row(g: Builder, parameter: Tensor) -> Tensor:
    """A left operand's vector of parameters has one for each row."""
    return unsqueeze(g, parameter, [1]) if parameter.rank == 1 and parameter.size.value != 1 else parameter


def integer_matmul(g: Builder, a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return matmul(g, centered(g, a, a_zero and by_row(g, a_zero)), centered(g, b, b_zero))


def _integer_conv(
    g: Builder, node: Node, x_zero: Tensor | None, w: Tensor, w_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    x = centered(g, node.x, x_zero and spread(g, x_zero, node.x, 1))
    return conv(
        g, x, centered(g, w, w_zero and spread(g, w_zero, w, 0)), bias, windows_of(g, node, x, w), node["group"]
    )


def _requantize(g: Builder, sums: Tensor, left: Tensor, right: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    factor = apply(g, "div", apply(g, "mul", widen(g, left), widen(g, right)), widen(g, scale))
    return round_to(g, dequantize(g, sums, factor, None, factor.dtype), zero, zero.dtype)


@converts("MatMulInteger")
def _matmul_integer(g: Builder, node: Node) -> Tensor:
    return integer_matmul(g, node.x, node.optional(2), node.input(1), node.optional(3))


@converts("ConvInteger")
def _conv_integer(g: Builder, node: Node) -> Tensor:
    return _integer_conv(g, node, node.optional(2), node.input(1), node.optional(3), None)


@converts("QLinearMatMul")
def _quantized_matmul(g: Builder, node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.operands
    sums = integer_matmul(g, a, a_zero, b, b_zero)
    return _requantize(g, sums, by_row(g, a_scale), b_scale, by_row(g, scale), by_row(g, zero))


@converts("QLinearConv")
def _quantized_conv(g: Builder, node: Node) -> Tensor:
    _, x_scale, x_zero, w, w_scale, w_zero, scale, zero = node.operands[:8]
    sums = _integer_conv(g, node, x_zero, w, w_zero, node.optional(8))
    return _requantize(g, sums, *(spread(g, parameter, sums, 1) for parameter in (x_scale, w_scale, scale, zero)))
