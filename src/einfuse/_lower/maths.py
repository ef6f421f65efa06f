"""float32 `exp`, `log`, `tanh`, `erf`, `sin` and the like as inline polynomials, since LLVM's own are scalar calls.

The coefficients are minimax fits that `tools/fit_polynomials.py` prints. Errors are stated in docs/numerics.md.
"""

import math
from collections.abc import Callable, Sequence

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import Operand, apply, bitcast, cast, select
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import Rarely

_F32, _F64, _I32 = DType.FLOAT32, DType.FLOAT64, DType.INT32
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is left in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP = (0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613)
_LOG = (-0.4999999, 0.3333395, -0.25001755, 0.19962072, -0.16570508, 0.14917974, -0.14307521, 0.08734841)
_SIN = (-0.1666666, 0.0083330665, -0.00019809602, 2.6057808e-06)
_TANH_ABOVE = (0.99999994, 0.13348757, 0.003457425, 1.9989368e-05, 1.2517212e-08)
_TANH_BELOW = (1.0, 0.46682063, 0.025731359, 0.00032235534, 7.428911e-07)
_ERF_ABOVE = (1.1283791, 0.2025737, 0.054194644, 0.0042370562, 0.00028689692, 1.8487121e-06)
_ERF_BELOW = (1.0, 0.51285815, 0.11898862, 0.015927544, 0.0012603459, 3.6098223e-05)


def _fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = _fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = _fma(total, x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def exp(x: Expr) -> Expr:
    """`2**n * e**r` with `|r| <= ln(2) / 2`. The scale is `2**(n - 1)` and the polynomial doubled, to reach the top.

    A float instruction that makes a subnormal is very slow on x86, so small results are computed `2**64` times too
    large, and brought down as integers. Adding `least` rounds them where a subnormal would be.
    """
    x, least = _clamp(x, -105.0, 89.0), 2.0 ** (64 - 126)
    is_small = apply("lt", x, -64)
    shifted = _fma(x, 1 / math.log(2), _ROUNDER + 126)
    n = apply("sub", shifted, _ROUNDER + 126)
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    scale = apply("shl", bitcast(shifted, _I32), 23)
    scale = select(is_small, apply("add", scale, 64 << 23), scale)
    y = apply("mul", _polynomial(r, [2 * c for c in (1, 1, *_EXP)]), bitcast(scale, _F32))
    lowered = apply("sub", bitcast(apply("add", y, apply("max", y, least)), _I32), (64 + 1) << 23)
    return bitcast(select(is_small, lowered, bitcast(y, _I32)), _F32)


def decay(x: Expr) -> Expr:
    """As `exp`, whose scale is 0 at the clamp."""
    x = apply("max", x, -87.3)
    shifted = _fma(x, 1 / math.log(2), _ROUNDER + 126)
    n = apply("sub", shifted, _ROUNDER + 126)
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    scale = bitcast(apply("shl", bitcast(shifted, _I32), 23), _F32)
    return apply("mul", _polynomial(r, [2 * c for c in (1, 1, *_EXP)]), scale)


def log(x: Expr) -> Expr:
    """`n * ln(2) + log(1 + f)` with `1 + f` between the square roots of 1/2 and 2."""
    # A subnormal's bits, as an integer, are its value over 2**-149.
    normalized = apply("sub", bitcast(cast(bitcast(x, _I32), _F32), _I32), 149 << 23)
    bits = select(apply("lt", x, 2.0**-126), normalized, bitcast(x, _I32))
    n = apply("shr", apply("sub", bits, 0x3F3504F3), 23)
    f = apply("sub", bitcast(apply("sub", bits, apply("shl", n, 23)), _F32), 1)
    power = cast(n, _F32)
    tail = _fma(apply("mul", f, f), _polynomial(f, _LOG), apply("mul", power, _LN2_LOW))
    finite = _fma(power, _LN2_HIGH, apply("add", f, tail))
    not_positive = select(apply("lt", x, 0), build.const(math.nan, _F32), -math.inf)
    return select(apply("le", x, 0), not_positive, select(apply("lt", x, math.inf), finite, x))


def log1p(x: Expr) -> Expr:
    """The rounding of `1 + x` is undone by scaling with `x / ((1 + x) - 1)`."""
    rounded = apply("add", x, 1)
    corrected = apply("mul", log(rounded), apply("div", x, apply("sub", rounded, 1)))
    return select(apply("or", apply("eq", rounded, 1), apply("eq", x, math.inf)), x, corrected)


def _odd_rational(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """`x * P(x**2) / Q(x**2)`, for a function that is 1 from `limit` on."""
    x = _clamp(x, -limit, limit)
    square = apply("mul", x, x)
    return _clamp(apply("div", apply("mul", x, _polynomial(square, above)), _polynomial(square, below)), -1, 1)


def tanh(x: Expr) -> Expr:
    return _odd_rational(x, 9.5, _TANH_ABOVE, _TANH_BELOW)


def erf(x: Expr) -> Expr:
    return _odd_rational(x, 4.2, _ERF_ABOVE, _ERF_BELOW)


def _sine(x: Expr, phase: float, name: str) -> Expr:
    """`sin(x + phase * pi)`. The argument is reduced in float64; one too large for that goes to the C library."""
    wide = cast(x, _F64)
    turns = apply("round", _fma(wide, 1 / math.pi, phase))
    multiple = apply("sub", turns, phase)
    pi_high = round(math.pi * 2**24) / 2**24
    pi_low = (math.pi - pi_high) + math.sin(math.pi)
    r = cast(apply("sub", apply("sub", wide, apply("mul", multiple, pi_high)), apply("mul", multiple, pi_low)), _F32)
    square = apply("mul", r, r)
    value = _fma(apply("mul", r, square), _polynomial(square, _SIN), r)
    signed = bitcast(apply("xor", bitcast(value, _I32), apply("shl", cast(turns, _I32), 31)), _F32)
    return Rarely(apply("not", apply("lt", apply("abs", x), 2.0**24)), apply(name, x), signed)


def power(x: Expr, y: Expr) -> Expr:
    """`exp(y * log(x))`. The C library takes large results, bases that are not positive, and whole exponents."""
    exponent = apply("mul", y, log(x))
    ordinary = apply("and", apply("lt", apply("abs", exponent), 8), apply("ne", apply("round", y), y))
    return Rarely(apply("not", ordinary), apply("pow", x, y), exp(exponent))


def sin(x: Expr) -> Expr:
    return select(apply("eq", x, 0), x, _sine(x, 0, "sin"))


def cos(x: Expr) -> Expr:
    return _sine(x, 0.5, "cos")


INLINE: dict[str, Callable[..., Expr]] = {f.__name__: f for f in (exp, decay, log, log1p, tanh, erf, sin, cos)}
INLINE["pow"] = power
