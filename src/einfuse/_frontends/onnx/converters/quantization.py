"""Quantisation, and the products of quantised tensors."""

from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._frontends.onnx.converters.windows import windows_of
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops.broadcast import apply, cast, widen
from einfuse._ops.builder import Builder
from einfuse._ops.contractions import matmul
from einfuse._ops.convolution import conv
from einfuse._ops.quantization import centered, dequantize, dynamic_quantize, quantize, round_to, spread
from einfuse._ops.views import unsqueeze
from einfuse._tensor.ir import Tensor


def _scale_and_zero(g: Builder, node: Node) -> tuple[Tensor, Tensor | None]:
    scale, *zero = (spread(g, p, node.x, node["axis"] or 0, node["block_size"] or 0) for p in node.operands[1:])
    return scale, zero[0] if zero else None


@converts("QuantizeLinear")
def _quantize(g: Builder, node: Node) -> Tensor:
    scale, zero = _scale_and_zero(g, node)
    dtype = zero.dtype if zero else dtype_of(node["output_dtype"]) if node["output_dtype"] else DType.UINT8
    precision = dtype_of(node["precision"]) if node["precision"] else scale.dtype
    return quantize(g, node.x, cast(g, scale, precision if precision.is_float else DType.FLOAT64), zero, dtype)


@converts("DequantizeLinear")
def _dequantize(g: Builder, node: Node) -> Tensor:
    scale, zero = _scale_and_zero(g, node)
    return dequantize(g, node.x, scale, zero, dtype_of(node["output_dtype"]) if node["output_dtype"] else scale.dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(g: Builder, node: Node) -> Sequence[Tensor]:
    return dynamic_quantize(g, node.x)


def _by_row(g: Builder, parameter: Tensor) -> Tensor:
    """A left operand's vector of parameters has one for each row."""
    return unsqueeze(g, parameter, [1]) if parameter.rank == 1 and parameter.size.value != 1 else parameter


def _integer_matmul(g: Builder, a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return matmul(g, centered(g, a, a_zero and _by_row(g, a_zero)), centered(g, b, b_zero))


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
    return _integer_matmul(g, node.x, node.optional(2), node.input(1), node.optional(3))


@converts("ConvInteger")
def _conv_integer(g: Builder, node: Node) -> Tensor:
    return _integer_conv(g, node, node.optional(2), node.input(1), node.optional(3), None)


@converts("QLinearMatMul")
def _quantized_matmul(g: Builder, node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.operands
    sums = _integer_matmul(g, a, a_zero, b, b_zero)
    return _requantize(g, sums, _by_row(g, a_scale), b_scale, _by_row(g, scale), _by_row(g, zero))


@converts("QLinearConv")
def _quantized_conv(g: Builder, node: Node) -> Tensor:
    _, x_scale, x_zero, w, w_scale, w_zero, scale, zero = node.operands[:8]
    sums = _integer_conv(g, node, x_zero, w, w_zero, node.optional(8))
    return _requantize(g, sums, *(spread(g, parameter, sums, 1) for parameter in (x_scale, w_scale, scale, zero)))
