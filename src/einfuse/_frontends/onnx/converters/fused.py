"""ONNX Runtime's fused norms, activations and block-quantised product, as the operators that they are made of."""

from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import as_index, ceil_div
from einfuse._frontends.onnx.extensions import MICROSOFT
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import reductions, scalars
from einfuse._ops.broadcast import cast, elementwise, elementwise_onto, widen
from einfuse._ops.builder import Builder, axis_of, check_rank
from einfuse._ops.contractions import matmul
from einfuse._ops.generators import full
from einfuse._ops.normalization import layer_norm, rms_norm
from einfuse._ops.quantization import dequantize_blocks, unpacked
from einfuse._ops.views import narrow, reshape, transpose
from einfuse._tensor.ir import Tensor


def plus(g: Builder, x: Tensor, *terms: Tensor | None) -> Tensor:
    for term in filter(None, terms):
        x = elementwise_onto(g, "add", scalars.add, x, cast(g, term, x.dtype))
    return x


@converts(f"{MICROSOFT}.BiasGelu", f"{MICROSOFT}.FastGelu")
def _gelu(g: Builder, node: Node) -> Tensor:
    function = scalars.gelu if node.operator == "BiasGelu" else scalars.gelu_tanh
    return elementwise(g, "gelu", function, plus(g, node.x, node.optional(1)))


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
    """Computed in float32 whatever the `accuracy_level`, which is only a least accuracy."""
    depth, width, block, bits = node["K"], node["N"], node["block_size"], node.choice("bits", {2: 2, 4: 4, 8: 8})
    if min(depth, width) < 1 or block < 8 or block % 8:
        raise ProgramError("K and N must be positive, and block_size a positive multiple of 8")
    if node.optional(4) or node["weight_prepacked"]:
        raise UnsupportedError("g_idx and weights that are packed for one device are not supported")
    blocks, given = ceil_div(depth, block), node.optional(3)
    steps = unpacked(g, reshape(g, node.input(1), [width, blocks * block * bits // 8]), bits, as_index(depth))
    zeros: Tensor | float = float(1 << bits - 1)
    if given is not None and given.dtype.is_float:
        zeros = reshape(g, given, [width, blocks])
    elif given is not None:
        zeros = unpacked(g, reshape(g, given, [width, ceil_div(blocks * bits, 8)]), bits, blocks)
    weights = dequantize_blocks(g, steps, reshape(g, node.input(2), [width, blocks]), zeros, block)
    y = matmul(g, cast(g, node.x, DType.FLOAT32), transpose(g, weights, [1, 0]))
    return cast(g, plus(g, y, node.optional(5)), node.x.dtype)
