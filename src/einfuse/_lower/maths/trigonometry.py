"""Circular functions and their inverses."""

import math

from einfuse._base.dtypes import DType
from einfuse._expr.build import apply, cast, const, select
from einfuse._expr.scalar import Expr, Op
from einfuse._lower.maths import coefficients as fits
from einfuse._lower.maths.formats import (
    F32,
    F64,
    FORMATS,
    add,
    bits_of,
    div,
    eq,
    flipped,
    fma,
    lt,
    magnitude,
    mul,
    negated,
    odd_series,
    polynomial,
    sign_of,
    sqrt,
    sub,
    unless_hard,
)  # fmt: skip

_LARGEST_ANGLE = {F32: 2.0**24, F64: 2.0**23}  # up to which products with the leading parts of pi are exact


def _reduced(x: Expr, period: float, phase: float) -> tuple[Expr, Expr]:
    """`x = (n * period - phase) * pi + r`, in float64: `r`, and a sign bit that is set if `n` is odd."""
    wide, rounder = cast(x, F64), FORMATS[F64].rounder
    turns = apply("round", fma(wide, 1 / (period * math.pi), phase))
    multiple = mul(sub(turns, phase) if phase else turns, period)
    for part in fits.PI_32 if x.dtype is F32 else fits.PI_64:
        wide = fma(multiple, -part, wide)
    n = cast(turns, DType.INT32) if x.dtype is F32 else bits_of(add(turns, rounder))
    return cast(wide, x.dtype), apply("shl", n, x.dtype.bits - 1)


def _sine(r: Expr) -> Expr:
    return odd_series(r, mul(r, r), fits.SIN_32 if r.dtype is F32 else fits.SIN_64)


def _of_moderate(x: Expr, value: Expr, name: str) -> Expr:
    return unless_hard(lt(magnitude(x), _LARGEST_ANGLE[x.dtype]), value, name, x)


def sin(x: Expr) -> Expr:
    r, sign = _reduced(x, 1, 0)
    return select(eq(x, 0), x, _of_moderate(x, flipped(_sine(r), sign), "sin"))


def cos(x: Expr) -> Expr:
    """Near 0 the sine's polynomial is at its end, and need not give exactly 1."""
    r, sign = _reduced(x, 1, 0.5)
    value = _of_moderate(x, flipped(_sine(r), sign), "cos")
    return value if x.dtype is F32 else select(lt(magnitude(x), 2.0**-14), fma(mul(x, x), -0.5, 1), value)


def tan(x: Expr) -> Expr:
    r, sign = _reduced(x, 0.5, 0)
    sine, cosine = _sine(r), polynomial(mul(r, r), (1, *(fits.COS_32 if x.dtype is F32 else fits.COS_64)))
    is_odd = lt(sign, 0)
    value = div(select(is_odd, negated(cosine), sine), select(is_odd, sine, cosine))
    return select(eq(x, 0), x, _of_moderate(x, value, "tan"))


def _from_right_angle(x: Expr, quarters: int = 1) -> Expr:
    """`quarters * pi / 2 - x`, with the digits of pi that the format lacks."""
    high = const(math.pi / 2, x.dtype).value
    low = (math.pi / 2 - high) + math.sin(math.pi) / 2
    return add(sub(quarters * low, x), quarters * high)


def atan(x: Expr) -> Expr:
    """The series takes the lesser of `x` and `1 / x`. For a quotient, as in `atan2`, that needs no second division."""
    y, z = x.args if isinstance(x, Op) and x.name == "div" else (x, const(1, x.dtype))
    a, b = magnitude(y), magnitude(z)
    is_steep = lt(b, a)
    t = div(select(is_steep, b, a), select(is_steep, a, b))
    angle = odd_series(t, mul(t, t), fits.ATAN_32 if x.dtype is F32 else fits.ATAN_64)
    return flipped(select(is_steep, _from_right_angle(angle), angle), apply("xor", sign_of(y), sign_of(z)))


def _small_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether `|x|` is at most a half. If so `asin(|x|)`, and else half of `acos(|x|)`."""
    a = magnitude(x)
    is_small = apply("le", a, 0.5)
    square = select(is_small, mul(a, a), fma(a, -0.5, 0.5))
    series = fits.ASIN_32 if x.dtype is F32 else fits.ASIN_64
    return is_small, odd_series(select(is_small, a, sqrt(square)), square, series)


def asin(x: Expr) -> Expr:
    is_small, angle = _small_arcsine(x)
    return flipped(select(is_small, angle, _from_right_angle(add(angle, angle))), sign_of(x))


def acos(x: Expr) -> Expr:
    is_small, angle = _small_arcsine(x)
    twice = add(angle, angle)
    return select(
        is_small, _from_right_angle(flipped(angle, sign_of(x))), select(lt(x, 0), _from_right_angle(twice, 2), twice)
    )
