"""Functions of single elements that frameworks have and ONNX lacks."""

import math

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr.build import apply, bitcast, cast, const, select
from einfuse._expr.scalar import Expr
from einfuse._ops.scalars import add, div, mul, sub

# A least-squares fit at Chebyshev points for |x| up to 11, highest power first.
_ERFC = (
    0.1521693576, -0.7201504233, 1.2489759, -0.8185341708, 0.02035610457,
    -0.05186826626, 0.05253616182, 0.3829236137, 0.9990605399, -1.265468765,
)  # fmt: skip


def rsqrt(x: Expr) -> Expr:
    return div(1, apply("sqrt", x))


def erfc(x: Expr) -> Expr:
    """`t * exp(p(t) - x * x)` with `t = 1 / (1 + |x| / 2)`, since `1 - erf(x)` loses every digit as `x` grows."""
    if x.dtype is DType.FLOAT64:
        raise UnsupportedError("erfc is not supported in float64")
    t = div(1, add(mul(apply("abs", x), 0.5), 1))
    exponent: Expr = const(_ERFC[0], x.dtype)
    for term in _ERFC[1:]:
        exponent = add(mul(exponent, t), term)
    tail = mul(t, apply("exp", sub(exponent, mul(x, x))))
    return select(apply("lt", x, 0), sub(2, tail), tail)


def is_finite(x: Expr) -> Expr:
    return apply("lt", apply("abs", x), math.inf)


def sign_bit(x: Expr) -> Expr:
    return apply("lt", bitcast(x, DType(f"int{x.dtype.bits}")) if x.dtype.is_float else x, 0)


def copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    size = apply("abs", magnitude)
    return select(sign_bit(sign), apply("neg", size), size)


def atan2(y: Expr, x: Expr) -> Expr:
    a, b = apply("abs", y), apply("abs", x)
    angle = select(apply("eq", a, b), mul(cast(apply("ne", a, 0), x.dtype), math.pi / 4), apply("atan", div(a, b)))
    return copy_sign(select(sign_bit(x), sub(math.pi, angle), angle), y)


def truncated_divide(a: Expr, b: Expr) -> Expr:
    return apply("trunc", div(a, b)) if a.dtype.is_float else div(a, b)


def floor_divide(a: Expr, b: Expr) -> Expr:
    """Python's `//`, which for floats is not quite the floor of the rounded quotient."""
    rest = apply("rem", a, b)
    is_over = apply("and", apply("ne", rest, 0), apply("xor", apply("lt", rest, 0), apply("lt", b, 0)))
    if not a.dtype.is_float:
        return sub(div(a, b), cast(is_over, a.dtype))
    whole = apply("floor", add(sub(div(sub(a, rest), b), cast(is_over, a.dtype)), 0.5))
    return select(apply("eq", b, 0), div(a, b), copy_sign(whole, div(a, b)))
