"""Matrix products, attention, softmax and the norms."""

import math
from collections.abc import Sequence

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import product
from einfuse._expr.scalar import Expr
from einfuse._frontends.torch.call import Call, Int, Value, axes, converts, fixed
from einfuse._ops import arithmetic, normalization, reductions, views
from einfuse._ops.broadcast import apply, elementwise, expand, widen
from einfuse._ops.builder import replaced
from einfuse._ops.contractions import matmul
from einfuse._ops.scalars import add, mul, reciprocal, sub
from einfuse._tensor.ir import Reducer, Shape, Tensor


def _unflattened(c: Call, x: Tensor, kept: int) -> Tensor:
    """PyTorch merges the leading axes of a product's operands. The compiler does better with them apart."""
    source = c.scope.reshaped.get(x, x)
    return source if source.rank > x.rank and c.g.resolve(source.shape[-kept:]) == c.g.resolve(x.shape[-kept:]) else x


@converts("mm.default bmm.default")
def _product(c: Call, a: Tensor, b: Tensor) -> Tensor:
    if a.rank == 2:
        return matmul(c.g, _unflattened(c, a, 1), b)
    left, right = _unflattened(c, a, 2), _unflattened(c, b, 2)
    return (
        matmul(c.g, left, right) if c.g.resolve(left.shape[:-2]) == c.g.resolve(right.shape[:-2]) else matmul(c.g, a, b)
    )


@converts("addmm.default baddbmm.default")
def _affine(c: Call, bias: Tensor, a: Tensor, b: Tensor, beta: Value, alpha: Value) -> Tensor:
    y = _product(c, a, b)
    y = views.reshape(c.g, y, c.shape) if bias.rank > 1 else y
    if beta == 0:  # then NaN in the bias does not count
        return c.map(mul, y, alpha)
    return c.map(lambda total, p, shift, q: add(mul(total, p), mul(shift, q)), y, alpha, bias, beta)


@converts("_softmax _log_softmax")
def _softmax(c: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return (normalization.softmax if c.name == "_softmax" else normalization.log_softmax)(
        c.g, c.tensor(x), axes(dim, x)
    )


@converts("_safe_softmax")
def _safe_softmax(c: Call, x: Tensor, dim: int, dtype: object = None) -> Tensor:
    """A row that is masked entirely gives zeros."""

    def unless(value: Expr, special: float, otherwise: Expr) -> Expr:
        return build.select(build.apply("eq", value, special), 0, otherwise)

    g, over, wide = c.g, axes(dim, x), c.tensor(x, c.dtype.accumulator)
    top = elementwise(g, "shift", lambda m: unless(m, -math.inf, m), reductions.reduce(g, wide, over, Reducer.MAX_ANY))
    terms = elementwise(g, "exp", lambda value, m: build.apply("exp", sub(value, m)), wide, top)
    scale = elementwise(
        g, "inverse", lambda total: unless(total, 0, reciprocal(total)), reductions.total(g, terms, over)
    )
    return elementwise(g, "softmax", mul, terms, scale)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    c: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: Value,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: Value | None,
) -> list[Tensor]:
    if fixed(dropout):
        raise UnsupportedError("it drops elements at random")
    g, heads, wide = c.g, q.shape[1], c.dtype.accumulator

    def shared(x: Tensor) -> Tensor:
        """Several heads of the queries may have one of the keys."""
        group = heads // x.shape[1]
        return g.compute(
            "heads", replaced(x.shape, 1, heads), lambda i: build.cast(x[replaced(i, 1, i[1] // group)], wide)
        )

    def scaled(i: Shape) -> Expr:
        value = mul(
            products[i], arithmetic.rsqrt(c.scalar(q.shape[3], wide)) if scale is None else c.scalar(scale, wide)
        )
        value = value if mask is None else add(value, mask[i])
        return build.select(build.less(i[2], i[3]), -math.inf, value) if is_causal else value

    products = matmul(g, widen(g, q), views.transpose(g, shared(k), [0, 1, 3, 2]))
    mask = attn_mask and expand(g, c.tensor(attn_mask, wide), products.shape)
    scores = g.compute("scores", products.shape, scaled)
    return [
        matmul(g, normalization.softmax(g, scores, [3]) if mask is None else _safe_softmax(c, scores, 3), shared(v))
    ]


def _or(c: Call, x: Tensor | None, value: int, shape: Sequence[Int] = ()) -> Tensor:
    return x or expand(c.g, c.tensor(value), shape)


@converts("native_layer_norm")
def _layer_norm(
    c: Call, x: Tensor, shape: Sequence[Int], weight: Tensor | None, bias: Tensor | None, eps: Value
) -> Sequence[Tensor]:
    return normalization.layer_norm(c.g, x, _or(c, weight, 1), bias, range(x.rank - len(shape), x.rank), fixed(eps))


@converts("native_group_norm")
def _group_norm(
    c: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    n: Int,
    channels: Int,
    _: Int,
    groups: int,
    eps: Value,
) -> list[Tensor]:
    scale, shift = _or(c, weight, 1, [channels]), _or(c, bias, 0, [channels])
    mean, variance = normalization.moments(c.g, views.reshape(c.g, x, [n, groups, product(x.shape[1:]) // groups]), [2])
    inverse = elementwise(c.g, "inverse", lambda value: arithmetic.rsqrt(add(value, fixed(eps))), variance)
    return [normalization.group_norm(c.g, x, scale, shift, groups, fixed(eps)), mean, inverse]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: Value, eps: Value
) -> list[Tensor]:
    operands = (_or(c, weight, 1, mean.shape), _or(c, bias, 0, mean.shape), mean, variance)
    scale, shift, mean, variance = (normalization.per_channel(c.g, operand, x) for operand in operands)
    return [normalization.batch_norm(c.g, x, scale, shift, mean, variance, fixed(eps))]


@converts("_cdist_forward")
def _distances(c: Call, a: Tensor, b: Tensor, p: float, mode: object) -> Tensor:
    gaps = apply(c.g, "abs", apply(c.g, "sub", views.unsqueeze(c.g, a, [-2]), views.unsqueeze(c.g, b, [-3])))
    if p == math.inf:
        return reductions.reduce(c.g, gaps, [-1], Reducer.MAX)
    if p == 0:
        return reductions.total(c.g, c.tensor(c.tensor(gaps, DType.BOOL)), [-1])
    powers = c.map(lambda gap: build.apply("pow", gap, p), gaps)
    return c.map(lambda total: build.apply("pow", total, 1 / p), reductions.total(c.g, powers, [-1]))
