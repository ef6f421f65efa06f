"""Attention and rotary embeddings over tensors of [batch, heads, positions, features]."""

from collections.abc import Callable

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import Index, IndexLike
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.normalization import softmax
from einfuse._ops.scalars import add, div, mul, number, sub
from einfuse._ops.views import reshape, transpose
from einfuse._tensor.ir import Reducer, Shape, Tensor

Adjust = Callable[[Expr, Shape], Expr]  # a scaled score, given its batch, head, query and key


def split_heads(g: Builder, x: Tensor, heads: IndexLike) -> Tensor:
    check_rank(x, 3, 3)
    g.require(heads - 1, "there must be at least one head, not {}", heads)
    return transpose(g, reshape(g, x, [*x.shape[:2], heads, x.shape[2] // heads]), [0, 2, 1, 3])


def merge_heads(g: Builder, x: Tensor) -> Tensor:
    return reshape(g, transpose(g, x, [0, 2, 1, 3]), [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


def attend(g: Builder, q: Tensor, k: Tensor, v: Tensor, scale: float | None, adjust: Adjust) -> Tensor:
    """Neighbouring heads of `q` share one of `k` and `v`. `scale` defaults to one over the root of the features."""
    for operand in (q, k, v):
        check_rank(operand, 4, 4)
    g.equate_shapes(k.shape[:3], v.shape[:3], "the keys and the values")
    g.equate_shapes(q.shape[::3], k.shape[::3], "the batch and the features of queries and keys")
    g.require(-(q.shape[1] % k.shape[1]), "{} heads cannot share {}", q.shape[1], k.shape[1])
    dtype, sharing, (q, k, v) = q.dtype, q.shape[1] // k.shape[1], (widen(g, x) for x in (q, k, v))
    factor = scale or div(1, build.apply("sqrt", number(q.shape[3], q.dtype)))

    def score(i: Shape, d: Shape) -> Expr:
        return mul(q[(*i[:3], *d)], k[i[0], i[1] // sharing, i[3], d[0]])

    scores = g.reduce("scores", [*q.shape[:3], k.shape[2]], q.shape[3:], Reducer.SUM, score)
    weights = softmax(g, g.compute("logits", scores.shape, lambda i: adjust(mul(scores[i], factor), i)), [3])

    def term(i: Shape, t: Shape) -> Expr:
        return mul(weights[(*i[:3], *t)], v[i[0], i[1] // sharing, t[0], i[3]])

    return cast(g, g.reduce("attention", [*q.shape[:3], v.shape[3]], k.shape[2:3], Reducer.SUM, term), dtype)


def rotate(
    g: Builder, x: Tensor, cos: Tensor, sin: Tensor, position: Callable[[Index, Index], Expr], interleaved: bool
) -> Tensor:
    """The tables have a row for each `position` of a batch and token, and a column for each pair that turns."""
    g.equate_shapes(cos.shape, sin.shape, "the cosines and the sines")
    check_rank(cos, 2, 2)
    half, wide = cos.shape[1], widen(g, x)
    g.require(x.shape[3] - 2 * half, "cannot rotate {} pairs in a head of {}", half, x.shape[3])

    def rotated(i: Shape) -> Expr:
        row = build.lookup(build.cast(position(i[0], i[2]), DType.INT64), cos.shape[0])

        def turn(pair: Index) -> tuple[Expr, Expr]:
            first, second = (wide[(*i[:3], 2 * pair + n if interleaved else pair + n * half)] for n in (0, 1))
            c, s = (build.cast(table[row, pair], wide.dtype) for table in (cos, sin))
            return sub(mul(first, c), mul(second, s)), add(mul(second, c), mul(first, s))

        if interleaved:
            turned = build.select(build.less(i[3] % 2, 1), *turn(i[3] // 2))
        else:  # dividing would split the features' axis, in attention and its caches too
            turned = build.when(build.less(i[3], half), turn(i[3])[0], turn(i[3] - half)[1])
        return build.when(build.less(i[3], 2 * half), turned, wide[i])

    return cast(g, g.compute("rotary", x.shape, rotated), x.dtype)
