"""Functions of single elements that frameworks have and ONNX lacks."""

import math

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr.build import apply, bitcast, cast, const, index_value, lookup, select
from einfuse._expr.index import as_index
from einfuse._expr.scalar import Expr
from einfuse._ops.scalars import add, div, mul, sub

# A least-squares fit at Chebyshev points for |x| up to 11, highest power first.
_ERFC = (
    0.1521693576, -0.7201504233, 1.2489759, -0.8185341708, 0.02035610457,
    -0.05186826626, 0.05253616182, 0.3829236137, 0.9990605399, -1.265468765,
)  # fmt: skip
_LOG10_2_HIGH, _LOG10_2_LOW = 1233 / 4096, 4.605038981195214e-06


def rsqrt(x: Expr) -> Expr:
    return div(1, apply("sqrt", x))


def _exponent_and_rest(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `log(m)` such that `x = 2**n * m`, with `m` between the square roots of 1/2 and 2."""
    integer, shift = DType(f"int{x.dtype.bits}"), x.dtype.precision - 1
    is_tiny = apply("lt", x, 2.0**-64)  # so that subnormals have an exponent too
    bits = bitcast(select(is_tiny, mul(x, 2.0**64), x), integer)
    n = apply("shr", sub(bits, bitcast(const(math.sqrt(0.5), x.dtype), integer)), shift)
    is_ordinary = apply("and", apply("lt", 0, x), apply("lt", x, math.inf))
    rest = select(is_ordinary, bitcast(sub(bits, apply("shl", n, shift)), x.dtype), x)
    return sub(cast(cast(n, DType.INT32), x.dtype), mul(cast(is_tiny, x.dtype), 64)), apply("log", rest)


def log2(x: Expr) -> Expr:
    """Exact at the powers of 2."""
    n, rest = _exponent_and_rest(x)
    return add(n, mul(rest, 1 / math.log(2)))


def log10(x: Expr) -> Expr:
    """Exact at the powers of 10. The first part of log10(2) has few bits, so its product is not rounded."""
    n, rest = _exponent_and_rest(x)
    return add(mul(n, _LOG10_2_HIGH), add(mul(n, _LOG10_2_LOW), mul(rest, 1 / math.log(10))))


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


def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by a power of 2 where the squares would overflow or lose digits."""
    a, b = apply("abs", x), apply("abs", y)
    larger, (limit, step) = apply("max", a, b), (2.0**500, 2.0**600) if x.dtype is DType.FLOAT64 else (2.0**50, 2.0**90)
    is_large, is_small, one = apply("lt", limit, larger), apply("lt", larger, 1 / limit), const(1, x.dtype)
    p, q = (mul(side, select(is_large, 1 / step, select(is_small, step, one))) for side in (a, b))
    length = mul(apply("sqrt", add(mul(p, p), mul(q, q))), select(is_large, step, select(is_small, 1 / step, one)))
    return select(apply("or", apply("eq", a, math.inf), apply("eq", b, math.inf)), math.inf, length)


def cube_root(x: Expr) -> Expr:
    """One of Newton's steps removes the error that `exp` magnifies."""
    size = apply("abs", x)
    guess = apply("exp", mul(apply("log", size), 1 / 3))
    root = add(guess, mul(sub(div(size, mul(guess, guess)), guess), 1 / 3))
    return select(apply("and", apply("lt", 0, size), is_finite(x)), copy_sign(root, x), x)


def checked_divisor(b: Expr) -> Expr:
    """An integer, which fails the run as an index out of range does if it is 0."""
    one = lookup(select(apply("eq", b, 0), const(2, DType.INT64), 1), as_index(2))
    return mul(b, cast(index_value(one), b.dtype))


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
