"""Functions of single elements that are composed from the scalar operators: activations and the like."""

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr.build import Operand, apply, cast, const, index_value, select
from einfuse._expr.index import IndexLike
from einfuse._expr.scalar import Const, Expr, Op

_P = ParamSpec("_P")
_LARGEST_EXACT_POWER = 64

add, sub, mul, div = (functools.partial(apply, name) for name in ("add", "sub", "mul", "div"))


def number(index: IndexLike, dtype: DType) -> Expr:
    """An index as a value of any type."""
    return cast(index_value(index), dtype)


def _rounded_once(function: Callable[Concatenate[Expr, _P], Expr]) -> Callable[Concatenate[Expr, _P], Expr]:
    """Do the steps of a half-precision function in single precision."""

    def widened(x: Expr, /, *args: _P.args, **kwargs: _P.kwargs) -> Expr:
        return cast(function(cast(x, x.dtype.accumulator), *args, **kwargs), x.dtype)

    return widened


def clip(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def relu(x: Expr) -> Expr:
    return apply("max", x, 0)


def leaky_relu(x: Expr, alpha: Operand) -> Expr:
    return select(apply("lt", x, 0), mul(x, alpha), x)


def thresholded_relu(x: Expr, alpha: float) -> Expr:
    return select(apply("lt", alpha, x), x, 0)


@_rounded_once
def sigmoid(x: Expr) -> Expr:
    return div(1, add(1, apply("exp", apply("neg", x))))


@_rounded_once
def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return clip(add(mul(x, alpha), beta), 0, 1)


@_rounded_once
def hard_swish(x: Expr) -> Expr:
    return mul(x, hard_sigmoid(x, 1 / 6, 0.5))


@_rounded_once
def swish(x: Expr, alpha: float) -> Expr:
    return mul(x, sigmoid(mul(x, alpha)))


@_rounded_once
def softplus(x: Expr) -> Expr:
    return add(relu(x), apply("log1p", apply("exp", apply("neg", apply("abs", x)))))


@_rounded_once
def softsign(x: Expr) -> Expr:
    return div(x, add(1, apply("abs", x)))


@_rounded_once
def mish(x: Expr) -> Expr:
    return mul(x, apply("tanh", softplus(x)))


@_rounded_once
def elu(x: Expr, alpha: float, gamma: float = 1) -> Expr:
    """With `gamma`, this is SELU."""
    return mul(select(apply("lt", x, 0), mul(sub(apply("exp", x), 1), alpha), x), gamma)


@_rounded_once
def celu(x: Expr, alpha: float) -> Expr:
    return add(relu(x), apply("min", mul(sub(apply("exp", div(x, alpha)), 1), alpha), 0))


@_rounded_once
def gelu(x: Expr) -> Expr:
    return mul(mul(x, 0.5), add(1, apply("erf", mul(x, math.sqrt(0.5)))))


@_rounded_once
def gelu_tanh(x: Expr) -> Expr:
    scale = math.sqrt(2 / math.pi)
    return mul(mul(x, 0.5), add(1, apply("tanh", mul(x, add(mul(mul(x, x), 0.044715 * scale), scale)))))


def shrink(x: Expr, threshold: float, bias: float) -> Expr:
    real = x if x.dtype.is_float else cast(x, DType.FLOAT64)
    above = select(apply("lt", threshold, real), sub(real, bias), 0)
    return cast(select(apply("lt", real, -threshold), add(real, bias), above), x.dtype)


def sign(x: Expr) -> Expr:
    return select(apply("lt", 0, x), 1, select(apply("lt", x, 0), -1, x))


def reciprocal(x: Expr) -> Expr:
    return div(1, x)


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def is_inf(x: Expr, negative: bool, positive: bool) -> Expr:
    return apply(
        "or", apply("and", apply("eq", x, -math.inf), negative), apply("and", apply("eq", x, math.inf), positive)
    )


def through_float(name: str, x: Expr) -> Expr:
    """An operator that only floats have, on any number."""
    return apply(name, x) if x.dtype.is_float else cast(apply(name, cast(x, DType.FLOAT64)), x.dtype)


def power(base: Expr, exponent: Expr) -> Expr:
    """The result has the type of `base`; the exponent may have any."""
    if base.dtype.is_float:
        narrowed = cast(exponent, base.dtype)
        if narrowed is exponent or (isinstance(exponent, Const) and cast(narrowed, exponent.dtype) is exponent):
            return apply("pow", base, narrowed)
    elif isinstance(exponent, Const) and exponent.value in range(_LARGEST_EXACT_POWER):
        return functools.reduce(mul, [const(1, base.dtype), *[base] * int(exponent.value)])
    elif exponent.dtype.is_integer:
        return _integer_power(base, exponent)
    return cast(apply("pow", cast(base, DType.FLOAT64), cast(exponent, DType.FLOAT64)), base.dtype)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring, since float64 cannot hold every int64. Larger exponents overflow unless the base is -1, 0 or 1."""
    exponent = cast(exponent, DType.INT64)
    result: Expr = const(1, base.dtype)
    square = base
    for bit in range(_LARGEST_EXACT_POWER.bit_length() - 1):
        result = select(apply("eq", apply("and", exponent, 1 << bit), 0), result, mul(result, square))
        square = mul(square, square)
    is_small = apply("eq", apply("and", exponent, -_LARGEST_EXACT_POWER), 0)
    return select(apply("or", is_small, apply("eq", apply("abs", base), 1)), result, 0)


def saturate(x: Expr, dtype: DType) -> Expr:
    """The nearest integer of `dtype` to a float; ties go to even."""
    highest = const(dtype.highest, x.dtype).value
    if highest > dtype.highest:
        highest = np.nextafter(x.dtype.numpy.type(highest), 0).item()
    is_whole = isinstance(x, Op) and x.name == "round"
    return cast(clip(x if is_whole else apply("round", x), dtype.lowest, highest), dtype)
