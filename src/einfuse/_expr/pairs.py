"""Two float32 values in one uint64, which lets a reduction carry both."""

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr.build import apply, bitcast, cast, const, select
from einfuse._expr.scalar import Expr

LOWEST = const(np.finfo(np.float32).min, DType.FLOAT32)


def pair(a: Expr, b: Expr) -> Expr:
    high, low = (cast(bitcast(value, DType.UINT32), DType.UINT64) for value in (a, b))
    return apply("or", apply("shl", high, 32), low)


def first(both: Expr) -> Expr:
    return second(apply("shr", both, 32))


def second(both: Expr) -> Expr:
    return bitcast(cast(both, DType.UINT32), DType.FLOAT32)


def add_scaled(a: Expr, b: Expr) -> Expr:
    """A pair `(m, s)` with a finite `m` stands for `s * exp(m)`. A sum keeps the greater `m`, and cannot overflow."""
    leads = apply("lt", first(b), first(a))
    large, small = (select(leads, second(x), second(y)) for x, y in ((a, b), (b, a)))
    scale = apply("exp", apply("neg", apply("abs", apply("sub", first(a), first(b)))))
    return pair(select(leads, first(a), first(b)), apply("fma", small, scale, large))
