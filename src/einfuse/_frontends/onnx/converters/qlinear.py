"""ONNX Runtime's quantised operators. Most dequantise, apply an ordinary operator and quantise again."""

from collections.abc import Sequence
from dataclasses import replace

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, ceil_div
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.converters.casts import decoded
from einfuse._frontends.onnx.converters.fused import plus
from einfuse._frontends.onnx.converters.quantization import by_row, integer_matmul
from einfuse._frontends.onnx.converters.recurrent import layer_of
from einfuse._frontends.onnx.extensions import MICROSOFT
from einfuse._frontends.onnx.kinds import Coded, held
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import normalization, views
from einfuse._ops.broadcast import apply, cast, elementwise, widen
from einfuse._ops.builder import Builder, axis_of, check_rank, replaced
from einfuse._ops.quantization import dequantize, dynamic_quantize, quantize, spread
from einfuse._ops.scalars import mul, number, sub
from einfuse._tensor.elements import Elements
from einfuse._tensor.ir import Shape, Tensor

_PLAIN = ["Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "ReduceMean", "Sigmoid", "Softmax", "Where"]


def _real(g: Builder, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """A vector of parameters lies along the last axis."""
    return dequantize(g, x, spread(g, scale, x, -1), zero and spread(g, zero, x, -1), scale.dtype)


def _operands(g: Builder, node: Node, first: int, end: int) -> list[Tensor]:
    return [_real(g, node.input(at), node.input(at + 1), node.optional(at + 2)) for at in range(first, end, 3)]


def _quantized(g: Builder, y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return quantize(g, y, views.reshape(g, scale, []), zero and views.reshape(g, zero, []), dtype)


def _channels(g: Builder, node: Node, x: Tensor, first: bool) -> Tensor:
    if not node["channels_last"] and node.operator != "NhwcMaxPool":
        return x
    check_rank(x, 3)
    return views.transpose(g, x, [0, x.rank - 1, *range(1, x.rank - 1)] if first else [0, *range(2, x.rank), 1])


@converts(*(f"{MICROSOFT}.QLinear{name}" for name in _PLAIN))
def _plain(g: Builder, node: Node) -> Tensor:
    operator = node.operator.removeprefix("QLinear")
    first = int(operator == "Where")
    end = first + (6 if operator in ("Add", "Mul", "Where") else 3)
    operands = [_channels(g, node, x, True) for x in _operands(g, node, first, end)]
    if operator == "Softmax":
        axis = axis_of(node["axis"], node.x.rank)
        y = normalization.softmax(g, operands[0], [axis] if node["opset"] >= 13 else range(axis, node.x.rank))
    else:
        y = node.delegate(g, operator, *node.inputs[:first], *operands)[0]
    return _quantized(g, _channels(g, node, y, False), node.input(end), node.optional(end + 1), node.input(first).dtype)


@converts(f"{MICROSOFT}.QLinearConcat")
def _concat(g: Builder, node: Node) -> Tensor:
    zero = node.input(1)
    pieces = [_quantized(g, x, node.x, zero, zero.dtype) for x in _operands(g, node, 2, max(len(node.inputs), 3))]
    return node.delegate(g, "Concat", *pieces)[0]


@converts(f"{MICROSOFT}.QLinearConv", f"{MICROSOFT}.NhwcMaxPool")
def _channels_last(g: Builder, node: Node) -> Tensor:
    y = node.delegate(g, node.operator.removeprefix("Nhwc"), _channels(g, node, node.x, True), *node.inputs[1:])[0]
    return _channels(g, node, y, False)


def _scaled(g: Builder, sums: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return dequantize(g, sums, apply(g, "mul", by_row(g, widen(g, left)), widen(g, right)), None, left.dtype)


@converts(f"{MICROSOFT}.MatMulIntegerToFloat")
def _matmul_to_float(g: Builder, node: Node) -> Tensor:
    sums = integer_matmul(g, node.x, node.optional(4), node.input(1), node.optional(5))
    return plus(g, _scaled(g, sums, node.input(2), node.input(3)), node.optional(6))


@converts(f"{MICROSOFT}.DynamicQuantizeMatMul")
def _dynamic_matmul(g: Builder, node: Node) -> Tensor:
    x, scale, zero = dynamic_quantize(g, node.x)
    sums = integer_matmul(g, x, zero, node.input(1), node.optional(3))
    return plus(g, _scaled(g, sums, scale, node.input(2)), node.optional(4))


@converts(f"{MICROSOFT}.QGemm")
def _gemm(g: Builder, node: Node) -> Tensor:
    a, b = (
        views.transpose(g, node.input(at), [1, 0] if node[f"trans{x}"] else [0, 1]) for at, x in ((0, "A"), (3, "B"))
    )
    sums = plus(g, integer_matmul(g, a, node.input(2), b, node.input(5)), node.optional(6))
    y = _scaled(g, sums, elementwise(g, "scale", lambda scale: mul(scale, node["alpha"]), node.input(1)), node.input(4))
    return _quantized(g, y, node.input(7), node.input(8), node.input(8).dtype) if node.optional(7) else y


@converts(f"{MICROSOFT}.QAttention")
def _attention(g: Builder, node: Node) -> Sequence[Tensor]:
    x, weights = (_real(g, node.input(at), node.input(3 + at), node.optional(6 + at)) for at in (0, 1))
    return node.delegate(g, f"{MICROSOFT}.Attention", x, weights, node.input(2), node.optional(5), node.optional(8))


@converts(f"{MICROSOFT}.QEmbedLayerNormalization")
def _embed_norm(g: Builder, node: Node) -> Sequence[Tensor]:
    tables = [x and _real(g, x, node.input(8 + at), node.input(13 + at)) for at, x in enumerate(node.inputs[2:7])]
    return node.delegate(g, f"{MICROSOFT}.EmbedLayerNormalization", *node.inputs[:2], *tables, node.optional(7))


@converts(f"{MICROSOFT}.DynamicQuantizeLSTM")
def _lstm(g: Builder, node: Node) -> Sequence[Tensor | None]:
    """The weights are transposed, and have a scale for each direction, or for each column of each."""

    def weights(place: int) -> Tensor:
        check_rank(node.input(place), 3, 3)
        x, parameters = views.transpose(g, node.input(place), [0, 2, 1]), node.inputs[6 + 2 * place :][:2]
        scale, zero = (views.unsqueeze(g, p, range(p.rank, 3)) for p in parameters if p)
        return dequantize(g, x, scale, zero, scale.dtype)

    inputs = node.x, weights(1), weights(2), *node.inputs[3:8]
    return layer_of(g, replace(node, operator="LSTM", inputs=inputs), quantizes=True)


@converts(f"{MICROSOFT}.GatherBlockQuantized", reads_codes=True)
def _gather_blocks(g: Builder, node: Node) -> Tensor:
    """One stage that reads the packed table, so that only the rows that are asked for are ever widened."""
    data, indices, scales, zeros = node.x, node.input(1), node.input(2), node.optional(3)
    axis, along = (axis_of(node[name], data.rank) for name in ("gather_axis", "quantize_axis"))
    bits = 8 if isinstance(data, Coded) else node.choice("bits", {2: 2, 4: 4, 8: 8})
    shape, elements = (*data.shape[:-1], data.shape[-1] * (8 // bits)), Elements(lambda x: x.reducer is not None)
    if node["block_size"] < 0:
        raise ProgramError("block_size cannot be negative")
    block = node["block_size"] or shape[along]
    blocks = replaced(shape, along, ceil_div(shape[along], block))
    check_rank(scales, data.rank, data.rank)
    g.equate_shapes(
        scales.shape,
        [m if m is ONE else n for m, n in zip(scales.shape, blocks, strict=True)],
        "the scales and the blocks",
    )
    if zeros is not None:
        g.equate_shapes(zeros.shape, (*blocks[:-1], ceil_div(blocks[-1] * bits, 8)), "the zeros and the blocks")

    def field(x: Tensor, at: Shape) -> Expr:
        value = decoded(x, elements.at(held(x), (*at[:-1], at[-1] // (8 // bits))))
        if bits < 8:
            value = build.apply("shr", build.cast(value, DType.INT32), number(at[-1] % (8 // bits) * bits, DType.INT32))
            value = build.apply("and", value, (1 << bits) - 1)
        return build.cast(value, DType.FLOAT32)

    def element(i: Shape) -> Expr:
        """The operator defines a row that is out of range as zeros."""
        index, extent = build.cast(indices[i[axis : axis + indices.rank]], DType.INT64), build.index_value(shape[axis])
        at = (*i[:axis], build.lookup(build.apply("mod", index, extent), shape[axis]), *i[axis + indices.rank :])
        place = replaced(at, along, at[along] // block)
        zero = field(zeros, place) if zeros else 0 if isinstance(data, Coded) else 1 << bits - 1
        scale = scales[[ZERO if n is ONE else j for n, j in zip(scales.shape, place, strict=True)]]
        is_inside = build.apply("and", build.apply("le", sub(0, extent), index), build.apply("lt", index, extent))
        return build.select(is_inside, mul(sub(field(data, at), zero), build.cast(scale, DType.FLOAT32)), 0)

    return cast(g, g.compute("gather", replaced(shape, axis, *indices.shape), element), scales.dtype)
