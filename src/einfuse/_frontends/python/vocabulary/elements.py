"""What each ufunc does to real elements, which already have the types of NumPy's loop."""

import math
from collections.abc import Callable
from functools import partial

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr.build import apply, cast, const, select
from einfuse._expr.scalar import Const, Expr
from einfuse._ops import arithmetic, scalars
from einfuse._ops.scalars import add, div, is_nan, mul, sub

Element = Callable[..., Expr]
_SIGNED = DType.INT64


def _or_on_bools(name: str, logical: str) -> Element:
    return lambda a, b: apply(logical if a.dtype is DType.BOOL else name, a, b)


def _on_floats(function: Element, otherwise: Element = lambda x: x) -> Element:
    return lambda x: function(x) if x.dtype.is_float else otherwise(x)


def _never(_: Expr) -> Expr:
    return const(False, DType.BOOL)


def _comparison(name: str, is_swapped: bool = False) -> Element:
    def compare(*operands: Expr) -> Expr:
        a, b = operands[::-1] if is_swapped else operands
        if a.dtype is b.dtype:
            return apply(name, a, b)
        signed = a if a.dtype.is_signed else b  # the other is uint64
        if_negative = const(name == "ne" or (name != "eq" and signed is a), DType.BOOL)
        return select(apply("lt", signed, 0), if_negative, apply(name, cast(a, DType.UINT64), cast(b, DType.UINT64)))

    return compare


def _logical(name: str) -> Element:
    return lambda *operands: apply(name, *(cast(x, DType.BOOL) for x in operands))


def _skipping_nan(name: str) -> Element:
    return lambda a, b: select(is_nan(a), b, select(is_nan(b), a, apply(name, a, b)))


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_float:
        return apply("pow", base, exponent)
    if isinstance(exponent, Const) and exponent.value < 0:
        raise ProgramError("integers cannot be raised to negative powers")
    # NumPy refuses a negative exponent, so one from data fails the run.
    result = cast(arithmetic.checked_divisor(cast(apply("le", 0, exponent), _SIGNED)), base.dtype)
    for bit in range(int(exponent.value).bit_length() if isinstance(exponent, Const) else base.dtype.bits):
        result = select(apply("eq", apply("and", apply("shr", exponent, bit), 1), 0), result, mul(result, base))
        base = mul(base, base)
    return result


def _log_add(a: Expr, b: Expr, exp: Element, per_nat: float) -> Expr:
    rise = mul(apply("log1p", exp(apply("neg", apply("abs", sub(a, b))))), per_nat)
    # Equal operands rise by exactly 1 in base 2, and infinities of one sign have no difference.
    return add(apply("max", a, b), select(apply("eq", a, b), math.log(2) * per_nat, rise))


def _step(x: Expr, at_zero: Expr) -> Expr:
    return select(apply("eq", x, 0), at_zero, select(is_nan(x), x, cast(apply("lt", 0, x), x.dtype)))


def _sign(x: Expr) -> Expr:
    return add(scalars.sign(x), 0) if x.dtype.is_float or x.dtype.is_signed else apply("min", x, 1)


def _reciprocal(x: Expr) -> Expr:
    return div(1, x)  # of the integer 0, NumPy's is whatever a cast of infinity gives


def _exp2(x: Expr) -> Expr:
    return apply("pow", 2, x)


_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_PRIMITIVE = {
    "subtract": "sub", "divide": "div", "negative": "neg", "remainder": "mod", "fmod": "rem", "fabs": "abs",
    "maximum": "max", "minimum": "min", "rint": "round", "bitwise_and": "and", "bitwise_or": "or",
    "bitwise_xor": "xor", "invert": "not", "left_shift": "shl", "right_shift": "shr",
    **{name: name for name in ("sqrt", "exp", "expm1", "log", "log1p", "erf", *_TRIGONOMETRIC)},
    **{f"arc{name}": f"a{name}" for name in _TRIGONOMETRIC},
}  # fmt: skip

# These take half-precision elements as they are.
DIRECT: dict[str, Element] = {
    **{name: partial(apply, operator) for name, operator in _PRIMITIVE.items()},
    **{name: _on_floats(partial(apply, name)) for name in ("floor", "ceil", "trunc")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    "add": _or_on_bools("add", "or"),
    "multiply": _or_on_bools("mul", "and"),
    "square": lambda x: mul(x, x),
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "absolute": lambda x: x if x.dtype is DType.BOOL else apply("abs", x),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("lt", is_swapped=True),
    "greater_equal": _comparison("le", is_swapped=True),
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
}

# These are computed in float32 and rounded once.
COMPOSED: dict[str, Element] = {
    "isnan": _on_floats(is_nan, _never),
    "isinf": _on_floats(lambda x: scalars.is_inf(x, True, True), _never),
    "isfinite": _on_floats(arithmetic.is_finite, lambda x: apply("not", _never(x))),
    "signbit": arithmetic.sign_bit,
    "copysign": arithmetic.copy_sign,
    "sign": _sign,
    "heaviside": _step,
    "fmax": _skipping_nan("max"),
    "fmin": _skipping_nan("min"),
    "reciprocal": _reciprocal,
    "floor_divide": arithmetic.floor_divide,
    "power": _power,
    "float_power": _power,
    "exp2": _exp2,
    "log2": arithmetic.log2,
    "log10": arithmetic.log10,
    "logaddexp": partial(_log_add, exp=partial(apply, "exp"), per_nat=1.0),
    "logaddexp2": partial(_log_add, exp=_exp2, per_nat=1 / math.log(2)),
    "arctan2": arithmetic.atan2,
    "hypot": arithmetic.hypot,
    "cbrt": arithmetic.cube_root,
    "expit": scalars.sigmoid,
    "xlogy": lambda x, y: select(apply("and", apply("eq", x, 0), apply("eq", y, y)), 0, mul(x, apply("log", y))),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: mul(x, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: mul(x, 180 / math.pi)),
}
