"""Pools with a given number of windows. Window `i` of `m` covers `i * n / m` to `(i + 1) * n / m`, rounded out."""

from collections.abc import Sequence

from einfuse._expr import build
from einfuse._expr.index import ZERO, Index, ceil_div, product
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder
from einfuse._ops.scalars import div, number
from einfuse._tensor.ir import Reducer, Shape, Tensor


def adaptive_pool(g: Builder, x: Tensor, counts: Sequence[Index], reducer: Reducer) -> Tensor:
    """Over the last axes. A sum is divided by the size of its window."""
    leading, wide = x.rank - len(counts), widen(g, x)
    axes = list(zip(g.resolve(x.shape[leading:]), counts, strict=True))
    longest = [n // m if n % m is ZERO else ceil_div(n, m) + 1 for n, m in axes]

    def bounds(i: Shape) -> list[tuple[Index, Index]]:
        return [(j * n // m, ceil_div((j + 1) * n, m)) for j, (n, m) in zip(i[leading:], axes, strict=True)]

    def term(i: Shape, k: Shape) -> Expr:
        taps = [(start + offset, end) for (start, end), offset in zip(bounds(i), k, strict=True)]
        inside = build.all_of(build.less(tap, end) for tap, end in taps)
        return build.when(inside, wide[(*i[:leading], *(tap for tap, _ in taps))], reducer.identity(wide.dtype))

    def average(i: Shape) -> Expr:
        return div(pooled[i], number(product(end - start for start, end in bounds(i)), wide.dtype))

    pooled = g.reduce("pool", (*x.shape[:leading], *counts), longest, reducer, term)
    return cast(g, g.compute("average", pooled.shape, average) if reducer is Reducer.SUM else pooled, x.dtype)
