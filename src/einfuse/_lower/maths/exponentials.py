"""Exponentials, logarithms, and the functions that are made of them."""

import math
from collections.abc import Sequence

from einfuse._expr.build import apply, bitcast, cast, const, select
from einfuse._expr.scalar import Expr
from einfuse._lower.maths import coefficients as fits
from einfuse._lower.maths.formats import (
    F32,
    F64,
    FORMATS,
    add,
    bits_of,
    clamp,
    div,
    eq,
    flipped,
    fma,
    lt,
    magnitude,
    mul,
    nan_where,
    negated,
    polynomial,
    sign_of,
    small_integer,
    sqrt,
    sub,
    unless_hard,
)  # fmt: skip

_RAISED = 64  # powers of 2, by which a result that may be subnormal is computed too large


def nearest_power(x: Expr, offset: int) -> tuple[Expr, Expr]:
    """The `n` for which `2**n` is nearest to `e**x`, and the bits of `2**(n + offset)`."""
    form = FORMATS[x.dtype]
    shifted = fma(x, 1 / math.log(2), form.rounder + form.bias + offset)
    return sub(shifted, form.rounder + form.bias + offset), apply("shl", bits_of(shifted), form.fraction_bits)


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`x = n * ln(2) + r`. The bits are those of `2**(n - 1)`, so that the top of the range is reached."""
    (n, scale), (high, low) = nearest_power(x, -1), FORMATS[x.dtype].ln2
    return n, fma(n, -low, fma(n, -high, x)), scale


def _twice_exp(r: Expr) -> Expr:
    return polynomial(r, [2 * c for c in (1, 1, *(fits.EXP_32 if r.dtype is F32 else fits.EXPM1_64))])


def exp(x: Expr) -> Expr:
    """`2**n * e**r` with `|r| <= ln(2) / 2`.

    A float instruction that makes a subnormal is very slow on x86, so small results are computed too large, and brought
    down as integers. Adding `least` rounds them where a subnormal would be.
    """
    form = FORMATS[x.dtype]
    x = clamp(x, -105.0, 89.0) if x.dtype is F32 else clamp(x, -746.0, 710.0)
    is_small, least, (_, r, scale) = lt(x, -64), 2.0 ** (_RAISED + 1 - form.bias), _reduced(x)
    y = mul(_twice_exp(r), bitcast(select(is_small, add(scale, _RAISED << form.fraction_bits), scale), x.dtype))
    lowered = sub(bits_of(add(y, apply("max", y, least))), (_RAISED + 1) << form.fraction_bits)
    return bitcast(select(is_small, lowered, bits_of(y)), x.dtype)


def decay(x: Expr) -> Expr:
    """As `exp`, whose scale is 0 at the clamp."""
    _, r, scale = _reduced(apply("max", x, -87.3 if x.dtype is F32 else -708.4))
    return mul(_twice_exp(r), bitcast(scale, x.dtype))


def normal_exp(x: Expr) -> Expr:
    """As `exp`, but 0 for a result that would be subnormal."""
    return decay(apply("min", x, 89.0 if x.dtype is F32 else 710.0))


def expm1(x: Expr) -> Expr:
    n, r, scale = _reduced(clamp(x, -40.0, FORMATS[x.dtype].largest_exponent + 0.1))
    near = fma(mul(r, r), polynomial(r, fits.EXPM1_32 if x.dtype is F32 else fits.EXPM1_64), r)
    half = bitcast(scale, x.dtype)
    return select(eq(x, 0), x, select(eq(n, 0), near, mul(fma(half, near, sub(half, 0.5)), 2)))


def split_exponent(x: Expr, may_be_subnormal: bool = True) -> tuple[Expr, Expr]:
    """`x = 2**n * (1 + f)`, with `1 + f` between the square roots of 1/2 and 2."""
    form, bits = FORMATS[x.dtype], bits_of(x)
    if may_be_subnormal:
        # A subnormal's bits, as an integer, are its value over the least subnormal.
        whole = const(2.0**form.fraction_bits, x.dtype)
        count = cast(bits, F32) if x.dtype is F32 else sub(bitcast(apply("or", bits, bits_of(whole)), F64), whole)
        normalized = sub(bits_of(count), (form.bias - 1 + form.fraction_bits) << form.fraction_bits)
        bits = select(lt(x, 2.0 ** (1 - form.bias)), normalized, bits)
    n = apply("shr", sub(bits, bits_of(const(math.sqrt(0.5), x.dtype))), form.fraction_bits)
    return small_integer(n, x.dtype), sub(bitcast(sub(bits, apply("shl", n, form.fraction_bits)), x.dtype), 1)


def log(x: Expr) -> Expr:
    """`n * ln(2) + log(1 + f)`. In float64 the last is `2 * atanh(s)`, with `s = f / (2 + f)`."""
    (n, f), (high, low) = split_exponent(x), FORMATS[x.dtype].ln2
    if x.dtype is F32:
        tail = fma(mul(f, f), polynomial(f, fits.LOG_32), mul(n, low))
    else:
        s, half_square = div(f, add(f, 2)), mul(mul(f, f), 0.5)
        series = fma(mul(s, s), polynomial(mul(s, s), fits.ATANH_64), half_square)
        tail = sub(fma(s, series, mul(n, low)), half_square)
    not_positive = nan_where(lt(x, 0), const(-math.inf, x.dtype))
    return select(apply("le", x, 0), not_positive, select(lt(x, math.inf), fma(n, high, add(f, tail)), x))


def log1p(x: Expr) -> Expr:
    """The rounding of `1 + x` is undone by scaling with `x / ((1 + x) - 1)`."""
    rounded = add(x, 1)
    corrected = mul(log(rounded), div(x, sub(rounded, 1)))
    return select(apply("or", eq(rounded, 1), eq(x, math.inf)), x, corrected)


def _odd_rational(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """`x * P(x**2) / Q(x**2)`, for a function that is 1 from `limit` on."""
    x = clamp(x, -limit, limit)
    square = mul(x, x)
    return clamp(div(mul(x, polynomial(square, above)), polynomial(square, below)), -1, 1)


def tanh(x: Expr) -> Expr:
    if x.dtype is F32:
        return _odd_rational(x, 9.5, fits.TANH_ABOVE_32, fits.TANH_BELOW_32)
    t = expm1(mul(apply("min", magnitude(x), 20), 2))
    return flipped(div(t, add(t, 2)), sign_of(x))


def erf(x: Expr) -> Expr:
    if x.dtype is F32:
        return _odd_rational(x, 4.2, fits.ERF_ABOVE_32, fits.ERF_BELOW_32)
    a = apply("min", magnitude(x), 6)
    square = mul(a, a)
    far = fma(negated(decay(negated(square))), polynomial(div(sub(a, 3), add(a, 3)), fits.ERFC_64), 1)
    return flipped(select(lt(a, 1), fma(a, polynomial(square, fits.ERF_64), a), far), sign_of(x))


def _within_exp(x: Expr) -> Expr:
    return lt(magnitude(x), FORMATS[x.dtype].largest_exponent - 3)


def sinh(x: Expr) -> Expr:
    t = expm1(magnitude(x))
    return unless_hard(_within_exp(x), flipped(mul(add(t, div(t, add(t, 1))), 0.5), sign_of(x)), "sinh", x)


def cosh(x: Expr) -> Expr:
    e = decay(magnitude(x))
    return unless_hard(_within_exp(x), fma(e, 0.5, div(0.5, e)), "cosh", x)


def _log_of_twice_or(a: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`; but `log(2 * a)` where a square within `excess` may overflow."""
    is_huge = lt(2.0**60, a)
    return add(log1p(select(is_huge, a, excess)), select(is_huge, math.log(2), const(0, a.dtype)))


def asinh(x: Expr) -> Expr:
    a = magnitude(x)
    return flipped(_log_of_twice_or(a, add(a, div(mul(a, a), add(sqrt(fma(a, a, 1)), 1)))), sign_of(x))


def acosh(x: Expr) -> Expr:
    t = sub(x, 1)
    return nan_where(lt(x, 1), _log_of_twice_or(x, add(t, sqrt(fma(t, t, add(t, t))))))


def atanh(x: Expr) -> Expr:
    a = magnitude(x)
    return flipped(mul(log1p(div(add(a, a), sub(1, a))), 0.5), sign_of(x))
