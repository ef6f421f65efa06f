"""The two formats of floats, and the small steps that all functions share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from einfuse._base.dtypes import DType
from einfuse._expr.build import Operand, apply, bitcast, cast, const, select
from einfuse._expr.scalar import Expr
from einfuse._loops.ir import Rarely

F32, F64 = DType.FLOAT32, DType.FLOAT64
add, sub, mul, div, fma, lt, eq, sqrt, magnitude, negated = (
    functools.partial(apply, name) for name in ("add", "sub", "mul", "div", "fma", "lt", "eq", "sqrt", "abs", "neg")
)


@dataclass(frozen=True)
class Format:
    """`ln2` is in two parts. The first has few bits, so that its product with an exponent is exact."""

    integer: DType
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]

    @property
    def rounder(self) -> float:
        """Adding it rounds to an integer, which is left in the low bits."""
        return float(3 << (self.fraction_bits - 1))

    @property
    def largest_exponent(self) -> float:
        """Of `e`, to a finite result."""
        return (self.bias + 1) * math.log(2)


FORMATS = {
    F32: Format(DType.INT32, 23, 127, (0.693359375, math.log(2) - 0.693359375)),
    F64: Format(DType.INT64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10)),
}


def bits_of(x: Expr) -> Expr:
    return bitcast(x, FORMATS[x.dtype].integer)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def odd_series(x: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
    """`x + x**3 * P(x**2)`."""
    return fma(mul(x, square), polynomial(square, coefficients), x)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def sign_of(x: Expr) -> Expr:
    """The sign bit, in its place."""
    return apply("and", bits_of(x), FORMATS[x.dtype].integer.lowest)


def flipped(x: Expr, sign: Expr) -> Expr:
    return bitcast(apply("xor", bits_of(x), sign), x.dtype)


def small_integer(n: Expr, dtype: DType) -> Expr:
    """As a float. Before AVX-512, x86 converts no vectors of int64."""
    if dtype is F32:
        return cast(n, F32)
    rounder = const(FORMATS[F64].rounder, F64)
    return sub(bitcast(add(n, bits_of(rounder)), F64), rounder)


def upper_half(x: Expr) -> Expr:
    """The first 26 bits of a float64. The product of two such is exact."""
    return bitcast(apply("and", bits_of(x), -(1 << 27)), F64)


def nan_where(condition: Expr, x: Operand) -> Expr:
    return select(condition, math.nan, x)


def unless_hard(is_easy: Expr, value: Expr, name: str, *operands: Expr) -> Expr:
    return Rarely(apply("not", is_easy), apply(name, *operands), value)
