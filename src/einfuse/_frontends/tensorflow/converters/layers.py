"""Matrix products, softmax, the norms and the fused LSTM cells."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import ZERO
from einfuse._frontends.tensorflow.converters.windows import channels_first
from einfuse._frontends.tensorflow.node import Node, converts
from einfuse._ops import assembly, contractions, control, indexing, normalization, scalars, views
from einfuse._ops.broadcast import apply, cast, elementwise
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.einsum import einsum
from einfuse._ops.scalars import add, mul, sigmoid
from einfuse._tensor.ir import Tensor


@converts("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(g: Builder, node: Node) -> Tensor:
    def operand(place: int, *flags: str) -> Tensor:
        x = node.input(place)
        check_rank(x, 2)
        x = cast(g, x, node.dtype("Tout", x.dtype))
        is_swapped = any(node.get(flag, False) for flag in flags)
        return views.transpose(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if is_swapped else x

    return contractions.matmul(g, operand(0, "transpose_a", "adj_x"), operand(1, "transpose_b", "adj_y"))


@converts("Einsum")
def _einsum(g: Builder, node: Node) -> Tensor:
    return einsum(g, node.get("equation"), node.operands)


@converts("Softmax LogSoftmax")
def _softmax(g: Builder, node: Node) -> Tensor:
    return (normalization.softmax if node.operator == "Softmax" else normalization.log_softmax)(g, node.x, [-1])


@converts("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(g: Builder, node: Node) -> Tensor:
    """In training mode, which is the default, the statistics are those of the batch."""
    x, restore = channels_first(g, node, node.x)
    scale, bias = (normalization.per_channel(g, node.input(place), x) for place in (1, 2))
    if node.get("is_training", True):
        mean, variance = normalization.moments(g, x, [0, *range(2, x.rank)])
    else:
        mean, variance = (normalization.per_channel(g, node.input(place), x) for place in (3, 4))
    return restore(normalization.batch_norm(g, x, scale, bias, mean, variance, node.get("epsilon", 1e-4)))


@converts("LRN")
def _lrn(g: Builder, node: Node) -> Tensor:
    (x, restore), size = channels_first(g, node, node.x), 2 * node.get("depth_radius", 5) + 1
    alpha, beta, bias = node.get("alpha", 1.0), node.get("beta", 0.5), node.get("bias", 1.0)
    return restore(normalization.local_response_norm(g, x, size, alpha * size, beta, bias))


def _lstm_step(g: Builder, node: Node, x: Tensor, cell: Tensor, hidden: Tensor) -> list[Tensor]:
    """The input gate, the cell, the forget and output gates, the cell's input and output, and the hidden state."""
    weights, *peepholes, bias = node.operands[-5:]
    is_v2 = node.operator == "BlockLSTMV2"
    forget_bias, limit = node.get("forget_bias", 0.0 if is_v2 else 1.0), node.get("cell_clip", 0.0 if is_v2 else 3.0)
    sums = contractions.gemm(g, assembly.concat(g, [x, hidden], 1), weights, bias)
    parts = dict(zip("ifco" if is_v2 else "icfo", views.split(g, sums, 1, [sums.shape[1] // 4] * 4), strict=True))

    def gate(name: str, state: Tensor, shift: float = 0.0) -> Tensor:
        total = parts[name]
        if node.get("use_peephole", False):
            total = apply(g, "add", total, apply(g, "mul", state, peepholes["ifo".index(name)]))
        return elementwise(g, "gate", lambda value: sigmoid(add(value, shift) if shift else value), total)

    i, f, candidate = gate("i", cell), gate("f", cell, forget_bias), apply(g, "tanh", parts["c"])
    cell = elementwise(g, "cell", lambda a, b, c, d: add(mul(a, b), mul(c, d)), i, candidate, f, cell)
    cell = elementwise(g, "clip", lambda value: scalars.clip(value, -limit, limit), cell) if limit > 0 else cell
    o, squashed = gate("o", cell), apply(g, "tanh", cell)
    return [i, cell, f, o, candidate, squashed, apply(g, "mul", squashed, o)]


@converts("LSTMBlockCell")
def _lstm_cell(g: Builder, node: Node) -> list[Tensor]:
    return _lstm_step(g, node, node.x, node.input(1), node.input(2))


@converts("BlockLSTM BlockLSTMV2")
def _lstm(g: Builder, node: Node) -> list[Tensor]:
    x, (length,) = node.input(1), node.extents(0, 1)
    check_rank(x, 3, 3)
    g.require(x.shape[0] - length, "a sequence of {} has no {} steps", x.shape[0], length)

    def step(trip: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        results = _lstm_step(g, node, indexing.row(g, x, trip), states[0], states[1])
        return [results[1], results[-1], *results]

    stacks, widths = (
        control.loop(g, length, node.operands[2:4], step)[2:],
        [(ZERO, x.shape[0] - length), *[(ZERO, ZERO)] * 2],
    )
    return [assembly.pad(g, stack, widths, build.const(0, x.dtype)) for stack in stacks]
