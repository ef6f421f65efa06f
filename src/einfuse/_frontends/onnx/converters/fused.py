"""ONNX Runtime's fused norms, activations and products, as the operators that they are made of."""

import math
from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import as_index, ceil_div
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.extensions import MICROSOFT
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import reductions, scalars
from einfuse._ops.broadcast import apply, cast, elementwise, elementwise_onto, widen
from einfuse._ops.builder import Builder, axis_of, check_rank
from einfuse._ops.contractions import matmul, squared_distances
from einfuse._ops.generators import full
from einfuse._ops.normalization import layer_norm, rms_norm
from einfuse._ops.quantization import ACTIVATIONS_A_BLOCK, dequantize_blocks, rounded_by_blocks, unpacked
from einfuse._ops.views import narrow, reshape, transpose
from einfuse._tensor.ir import Tensor

# Each with the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], list[float]]] = {
    "": (lambda x: x, []),
    "Clip": (scalars.clip, [-math.inf, math.inf]),
    "Elu": (scalars.elu, [1]),
    "HardSigmoid": (scalars.hard_sigmoid, [0.2, 0.5]),
    "HardSwish": (scalars.hard_swish, []),
    "LeakyRelu": (scalars.leaky_relu, [0.01]),
    "Relu": (scalars.relu, []),
    "Selu": (scalars.elu, [1.6732632, 1.0507010]),
    "Sigmoid": (scalars.sigmoid, []),
    "Softplus": (scalars.softplus, []),
    "Softsign": (scalars.softsign, []),
    "Tanh": (lambda x: build.apply("tanh", x), []),
    "ThresholdedRelu": (scalars.thresholded_relu, [1]),
}


def plus(g: Builder, x: Tensor, *terms: Tensor | None) -> Tensor:
    for term in filter(None, terms):
        x = elementwise_onto(g, "add", scalars.add, x, cast(g, term, x.dtype))
    return x


@converts(f"{MICROSOFT}.Gelu", f"{MICROSOFT}.BiasGelu", f"{MICROSOFT}.FastGelu")
def _gelu(g: Builder, node: Node) -> Tensor:
    function = scalars.gelu_tanh if node.operator == "FastGelu" else scalars.gelu
    return elementwise(g, "gelu", function, plus(g, node.x, node.optional(1)))


@converts(f"{MICROSOFT}.QuickGelu")
def _quick_gelu(g: Builder, node: Node) -> Tensor:
    return node.delegate(g, "Swish", node.x)[0]


@converts(f"{MICROSOFT}.FusedMatMul", f"{MICROSOFT}.TransposeMatMul")
def _fused_matmul(g: Builder, node: Node) -> Tensor:
    def operand(x: Tensor, name: str) -> Tensor:
        order = list(range(x.rank))
        if node[f"transBatch{name}"] and x.rank > 2:
            order.insert(-1, order.pop(0))
        return transpose(g, x, order[:-2] + order[:-3:-1] if node[f"trans{name}"] else order)

    y = matmul(g, operand(node.x, "A"), operand(node.input(1), "B"))
    return elementwise(g, "scale", lambda value: scalars.mul(value, node["alpha"]), y)


@converts(f"{MICROSOFT}.FusedConv", f"{MICROSOFT}.FusedGemm")
def _activated(g: Builder, node: Node) -> Tensor:
    y = plus(g, node.delegate(g, node.operator.removeprefix("Fused"), *node.inputs[:3])[0], node.optional(3))
    function, defaults = node.choice("activation", _ACTIVATIONS)
    names = ("alpha", "gamma" if node["activation"] == "Selu" else "beta")
    given = [*(node["activation_params"] or (node[f"activation_{name}"] for name in names)), None]
    parameters = [default if value is None else value for default, value in zip(defaults, given, strict=False)]
    return elementwise(g, "activation", lambda value: function(value, *parameters), y)


@converts(f"{MICROSOFT}.CDist")
def _distances(g: Builder, node: Node) -> Tensor:
    squares = squared_distances(g, node.x, node.input(1))
    return apply(g, "sqrt", squares) if node.choice("metric", {"sqeuclidean": False, "euclidean": True}) else squares


@converts("SimplifiedLayerNormalization")
def _simplified_norm(g: Builder, node: Node) -> Tensor:
    return rms_norm(g, node.x, node.input(1), range(axis_of(node["axis"], node.x.rank), node.x.rank), node["epsilon"])


@converts(f"{MICROSOFT}.SkipLayerNormalization", f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
def _skip_norm(g: Builder, node: Node) -> Sequence[Tensor | None]:
    if any(node.wanted[1:3]):
        raise UnsupportedError("the mean and the deviation, which are for training, are not supported")
    check_rank(node.x, 2)
    is_simplified, last = "Simplified" in node.operator, [node.x.rank - 1]
    total = plus(g, widen(g, node.x), node.input(1), node.optional(3 if is_simplified else 4))
    if is_simplified:
        y = rms_norm(g, total, node.input(2), last, node["epsilon"])
    else:
        y = layer_norm(g, total, node.input(2), node.optional(3), last, node["epsilon"])[0]
    return cast(g, y, node.x.dtype), None, None, cast(g, total, node.x.dtype)


@converts(f"{MICROSOFT}.EmbedLayerNormalization")
def _embed_norm(g: Builder, node: Node) -> Sequence[Tensor]:
    check_rank(node.x, 2, 2)

    def rows(table: Tensor, ids: Tensor) -> Tensor:
        check_rank(table, 2, 2)
        shape = [*ids.shape, table.shape[1]]
        return g.compute("embedding", shape, lambda i: table[build.lookup(ids[i[:-1]], table.shape[0]), i[-1]])

    (batch, length), table, ids = node.x.shape, node.input(3), node.optional(8)
    if ids is None:
        g.require(table.shape[0] - length, "there are {} positions for {} tokens", table.shape[0], length)
    positions = narrow(g, table, 0, 0, length) if ids is None else rows(table, ids)
    segments = node.optional(1) and rows(node.input(4), node.input(1))
    total, mask = plus(g, widen(g, rows(node.input(2), node.x)), positions, segments), node.optional(7)
    y = layer_norm(g, total, node.input(5), node.input(6), [2], node["epsilon"])[0]
    lengths = full(g, [batch], build.const(0, DType.INT32))
    if mask is not None:
        ones = elementwise(g, "kept", lambda value: build.cast(build.apply("eq", value, 1), DType.INT32), mask)
        lengths = reshape(g, reductions.total(g, ones, [1]), [batch])
    return cast(g, y, table.dtype), lengths, cast(g, total, table.dtype)


@converts(f"{MICROSOFT}.MatMulNBits")
def _matmul_bits(g: Builder, node: Node) -> Tensor:
    """`accuracy_level` is only a least accuracy. At 4, which is that of bytes, `A` is rounded to them by blocks."""
    depth, width, block, bits = node["K"], node["N"], node["block_size"], node.choice("bits", {2: 2, 4: 4, 8: 8})
    if min(depth, width) < 1 or block < 8 or block % 8:
        raise ProgramError("K and N must be positive, and block_size a positive multiple of 8")
    if node.optional(4):
        raise UnsupportedError("g_idx is not supported")
    blocks, given = ceil_div(depth, block), node.optional(3)
    steps = unpacked(g, reshape(g, node.input(1), [width, blocks * block * bits // 8]), bits, as_index(depth))
    zeros: Tensor | float = float(1 << bits - 1)
    if given is not None and given.dtype.is_float:
        zeros = reshape(g, given, [width, blocks])
    elif given is not None:
        zeros = unpacked(g, reshape(g, given, [width, ceil_div(blocks * bits, 8)]), bits, blocks)
    weights = dequantize_blocks(g, steps, reshape(g, node.input(2), [width, blocks]), zeros, block)
    x, length = cast(g, node.x, DType.FLOAT32), math.gcd(ACTIVATIONS_A_BLOCK, block, depth)
    if node["accuracy_level"] == 4 and length >= ACTIVATIONS_A_BLOCK // 2 and not depth % block:
        check_rank(x, 1)
        g.equate(x.shape[-1], depth, "A has rows of length {}, but K is {}")
        x = rounded_by_blocks(g, x, length)
    y = matmul(g, x, transpose(g, weights, [1, 0]))
    return cast(g, plus(g, y, node.optional(5)), node.x.dtype)
