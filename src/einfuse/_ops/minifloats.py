"""Floats of 8 bits and fewer, held as the bytes that encode them. A format is its NumPy type from ml_dtypes."""

import math
from typing import Any

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, bitcast, cast, select
from einfuse._expr.index import as_index
from einfuse._expr.scalar import Expr
from einfuse._ops.scalars import add, clip, is_nan, mul, sub
from einfuse._tensor.ir import Constant

Format = np.dtype[Any]
_SMALLEST_POWER, _NAN_POWER = -127, 255


def decode(code: Expr, form: Format) -> Expr:
    """As float32, which holds every value."""
    values = Constant(form.name, np.arange(256, dtype=np.uint8).view(form).astype(np.float32))
    return values[build.lookup(code, as_index(256))]


def _exponent(x: Expr) -> Expr:
    """Of a positive float32 or float64, as an integer of its width."""
    bias = np.finfo(x.dtype.numpy).maxexp - 1
    return sub(apply("shr", bitcast(x, DType(f"int{x.dtype.bits}")), x.dtype.precision - 1), bias)


def _power_of_two(exponent: Expr, dtype: DType) -> Expr:
    return bitcast(apply("shl", add(exponent, np.finfo(dtype.numpy).maxexp - 1), dtype.precision - 1), dtype)


def encode(value: Expr, form: Format, saturates: bool) -> Expr:
    """The nearest code, with ties to even. What is too large becomes the largest, or else infinity or NaN."""
    import ml_dtypes

    def code_of(number: float) -> int:
        return int(np.array(number, np.float32).astype(form).view(np.uint8))

    x = cast(value, value.dtype.accumulator if value.dtype.is_float else DType.FLOAT64)
    limits = ml_dtypes.finfo(form)  # type: ignore[no-untyped-call, unused-ignore]
    size, largest = apply("min", apply("abs", x), 2 * float(limits.max)), code_of(float(limits.max))
    exponent = clip(_exponent(size), limits.minexp, limits.maxexp)
    steps = cast(apply("round", mul(size, _power_of_two(sub(limits.nmant, exponent), x.dtype))), exponent.dtype)
    code = add(apply("shl", sub(exponent, limits.minexp), limits.nmant), steps)
    code = select(apply("lt", largest, code), largest if saturates else code_of(math.inf), code)
    is_negative = apply("lt", bitcast(x, code.dtype), 0)
    if not code_of(-0.0):
        is_negative = apply("and", is_negative, apply("ne", code, 0))
    code = select(is_negative, apply("or", code, code_of(-1) - code_of(1)), code)
    return cast(select(is_nan(x), code_of(math.nan), code), DType.UINT8)


def encode_power(value: Expr, threshold: float, saturates: bool) -> Expr:
    """The format of scales, which holds only an exponent. It is rounded up if the significand reaches `threshold`."""
    size = apply("abs", cast(value, DType.FLOAT64))
    exponent = clip(_exponent(size), _SMALLEST_POWER - 2, 1 - _SMALLEST_POWER)
    is_raised = apply("le", mul(_power_of_two(exponent, size.dtype), threshold), size)
    code = sub(add(exponent, cast(is_raised, exponent.dtype)), _SMALLEST_POWER)
    kept = clip(code, 0, _NAN_POWER - 1)
    is_lost = is_nan(size) if saturates else apply("or", is_nan(size), apply("ne", kept, code))
    return cast(select(is_lost, _NAN_POWER, kept), DType.UINT8)
