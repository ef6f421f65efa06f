"""Matrix products, softmax and the norms."""

from einfuse._base.errors import UnsupportedError
from einfuse._frontends.onnx.files import dtype_of
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import contractions, normalization, views
from einfuse._ops.broadcast import cast, elementwise, expand
from einfuse._ops.builder import Builder, axis_of, check_rank
from einfuse._ops.determinant import determinant
from einfuse._ops.einsum import einsum
from einfuse._ops.scalars import add, mul
from einfuse._tensor.ir import Tensor


@converts("MatMul")
def _matmul(g: Builder, node: Node) -> Tensor:
    return contractions.matmul(g, node.x, node.input(1))


@converts("Einsum")
def _einsum(g: Builder, node: Node) -> Tensor:
    return einsum(g, node["equation"], node.operands)


@converts("Det")
def _det(g: Builder, node: Node) -> Tensor:
    return determinant(g, node.x)


def _swap_last_axes(g: Builder, x: Tensor) -> Tensor:
    return views.transpose(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x


@converts("Gemm")
def _gemm(g: Builder, node: Node) -> Tensor:
    a, b = node.x, node.input(1)
    if node.version < 29:
        check_rank(a, 2, 2)
    a = _swap_last_axes(g, a) if node["transA"] else a
    b = _swap_last_axes(g, b) if node["transB"] else b
    return contractions.gemm(g, a, b, node.optional(2), node["alpha"], node["beta"])


def _trailing_axes(node: Node) -> range:
    return range(axis_of(node["axis"], node.x.rank), node.x.rank)


@converts("Softmax", "LogSoftmax")
def _softmax(g: Builder, node: Node) -> Tensor:
    softmax = normalization.softmax if node.operator == "Softmax" else normalization.log_softmax
    return softmax(g, node.x, [node["axis"]] if node.version >= 13 else _trailing_axes(node))


@converts("Hardmax")
def _hardmax(g: Builder, node: Node) -> Tensor:
    if node.version >= 13:
        return normalization.hardmax(g, node.x, node["axis"])
    return views.reshape(g, normalization.hardmax(g, views.flatten(g, node.x, node["axis"]), 1), node.x.shape)


@converts("LayerNormalization")
def _layer_norm(g: Builder, node: Node) -> list[Tensor]:
    y, *statistics = normalization.layer_norm(
        g, node.x, node.input(1), node.optional(2), _trailing_axes(node), node["epsilon"]
    )
    return [y, *(cast(g, statistic, dtype_of(node["stash_type"])) for statistic in statistics)]


@converts("RMSNormalization")
def _rms_norm(g: Builder, node: Node) -> Tensor:
    return normalization.rms_norm(g, node.x, node.input(1), _trailing_axes(node), node["epsilon"])


@converts("InstanceNormalization")
def _instance_norm(g: Builder, node: Node) -> Tensor:
    return normalization.instance_norm(g, node.x, node.input(1), node.input(2), node["epsilon"])


@converts("GroupNormalization")
def _group_norm(g: Builder, node: Node) -> Tensor:
    x, groups = node.x, node["num_groups"]
    check_rank(x, 2)

    def per_channel(values: Tensor) -> Tensor:
        if node.version >= 21:
            return values
        spread = expand(g, views.reshape(g, values, [groups, 1]), [groups, x.shape[1] // groups])
        return views.reshape(g, spread, [x.shape[1]])

    return normalization.group_norm(
        g, x, per_channel(node.input(1)), per_channel(node.input(2)), groups, node["epsilon"]
    )


@converts("BatchNormalization")
def _batch_norm(g: Builder, node: Node) -> list[Tensor]:
    x = views.unsqueeze(g, node.x, [1]) if node.x.rank == 1 else node.x
    if node.version < 14 and node.outputs > 1:
        raise UnsupportedError("training mode is supported only from opset 14")
    is_per_channel = node["spatial"] != 0
    scale, bias, *statistics = (normalization.per_channel(g, p, x) if is_per_channel else p for p in node.operands[1:])
    running = []
    if node["training_mode"]:
        keep = node["momentum"]
        statistics = list(normalization.moments(g, x, [0, *range(2, x.rank)]))
        for old, current in zip(node.operands[3:], statistics, strict=True):
            new = cast(g, views.reshape(g, current, old.shape), old.dtype)
            running.append(elementwise(g, "running", lambda a, b: add(mul(a, keep), mul(b, 1 - keep)), old, new))
    y = normalization.batch_norm(g, x, scale, bias, statistics[0], statistics[1], node["epsilon"])
    return [y if x is node.x else views.squeeze(g, y, [1]), *running]


@converts("LpNormalization")
def _lp_normalization(g: Builder, node: Node) -> Tensor:
    return normalization.unit_norm(g, node.x, node["axis"], node.choice("p", {1: 1, 2: 2}))


@converts("LRN")
def _lrn(g: Builder, node: Node) -> Tensor:
    return normalization.local_response_norm(g, node.x, node["size"], node["alpha"], node["beta"], node["bias"])
