"""Powers and remainders, which need more digits on the way than their results have."""

import math

from einfuse._expr.build import apply, bitcast, cast, select
from einfuse._expr.scalar import Expr
from einfuse._lower.maths import coefficients as fits
from einfuse._lower.maths.exponentials import nearest_power, split_exponent
from einfuse._lower.maths.formats import (
    F32,
    F64,
    FORMATS,
    add,
    clamp,
    div,
    eq,
    flipped,
    fma,
    lt,
    magnitude,
    mul,
    nan_where,
    polynomial,
    sign_of,
    sub,
    unless_hard,
    upper_half,
)  # fmt: skip

_LARGEST_QUOTIENT = 2.0**24


def _power_of_singles(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """In float64, with polynomials that are only as long as a float32 needs."""
    n, f = split_exponent(cast(x, F64), may_be_subnormal=False)
    s = div(f, add(f, 2))
    logarithm = fma(n, math.log(2), mul(s, polynomial(mul(s, s), (2, *fits.ATANH_32))))
    exponent = clamp(mul(cast(y, F64), logarithm), -110, 110)
    k, scale = nearest_power(exponent, 0)
    value = mul(polynomial(fma(k, -math.log(2), exponent), (1, 1, *fits.POWER_32)), bitcast(scale, F64))
    return cast(value, F32), lt(magnitude(y), math.inf)


def _power_of_doubles(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The logarithm and its product with `y` are each a sum of a high part and a low one."""
    (n, f), (ln2_high, ln2_low) = split_exponent(x), FORMATS[F64].ln2
    inverse, below = div(1, add(f, 2)), upper_half(add(f, 2))
    s_high = upper_half(mul(f, inverse))
    s_low = mul(inverse, sub(sub(f, mul(s_high, below)), mul(s_high, sub(f, sub(below, 2)))))
    s = add(s_high, s_low)
    series = mul(mul(s, mul(s, s)), polynomial(mul(s, s), fits.ATANH_64))
    whole, small = mul(n, ln2_high), add(series, fma(n, ln2_low, add(s_low, s_low)))
    log_high = upper_half(add(fma(s_high, 2, whole), small))
    log_low = add(fma(s_high, 2, sub(whole, log_high)), small)
    y_high = upper_half(y)
    high, low = mul(y_high, log_high), fma(sub(y, y_high), log_high, mul(y, log_low))
    k, scale = nearest_power(high, 0)
    high, low = fma(k, -ln2_high, high), fma(k, -ln2_low, low)
    r = add(high, low)
    lost, head = add(sub(high, r), low), add(r, 1)
    # Only the last sum rounds by much, so a result that can be exact is.
    tail = fma(mul(r, r), polynomial(r, fits.EXPM1_64), fma(lost, head, add(sub(1, head), r)))
    is_easy = apply("and", lt(magnitude(mul(y, log_high)), 700), lt(magnitude(mul(y, series)), 0.125))
    return mul(add(head, tail), bitcast(scale, F64)), is_easy


def power(x: Expr, y: Expr) -> Expr:
    a = magnitude(x)
    value, is_easy = (_power_of_singles if x.dtype is F32 else _power_of_doubles)(a, y)
    value = select(eq(a, 0), 0, value)
    is_easy = select(eq(a, 0), lt(0, y), apply("and", is_easy, lt(a, math.inf)))
    is_whole, half = eq(apply("floor", y), y), mul(y, 0.5)
    is_odd = apply("and", is_whole, lt(apply("floor", half), half))
    signed = nan_where(
        apply("and", lt(x, 0), apply("not", is_whole)), select(is_odd, flipped(value, sign_of(x)), value)
    )
    return unless_hard(is_easy, signed, "pow", x, y)


def remainder(x: Expr, y: Expr) -> Expr:
    """Exact, since the quotient has few bits and the divisor is taken in two halves."""
    a, b = (cast(magnitude(side), F64) for side in (x, y))
    quotient = apply("floor", div(a, b))
    high = b if x.dtype is F32 else upper_half(b)
    rest = sub(a, mul(quotient, high))
    if x.dtype is F64:
        rest = sub(rest, mul(quotient, sub(b, high)))
        rest = select(lt(rest, 0), add(rest, b), rest)  # the division rounded up to a whole number
    is_easy = apply("and", lt(quotient, _LARGEST_QUOTIENT), lt(add(a, b), 2.0**1023))
    return unless_hard(is_easy, flipped(cast(rest, x.dtype), sign_of(x)), "rem", x, y)


def modulo(x: Expr, y: Expr) -> Expr:
    rest = remainder(x, y)
    moved = select(apply("xor", lt(rest, 0), lt(y, 0)), add(rest, y), rest)
    return select(eq(rest, 0), bitcast(sign_of(y), x.dtype), moved)
