"""The functions that `.call` and `f_op` can name."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr.build import apply, select
from einfuse._expr.scalar import Const, Expr
from einfuse._frontends.einstein import values
from einfuse._frontends.einstein.values import Value
from einfuse._ops import arithmetic


def _normcdf(x: Expr) -> Expr:
    return apply("mul", apply("add", apply("erf", apply("mul", x, math.sqrt(0.5))), 1), 0.5)


def _round(x: Expr) -> Expr:
    """C takes ties away from zero. Adding a half first would round twice."""
    whole = apply("trunc", x)
    away = select(apply("lt", x, 0), apply("sub", whole, 1), apply("add", whole, 1))
    return select(apply("le", 0.5, apply("abs", apply("sub", x, whole))), away, whole)


def _skipping_nan(name: str, a: Expr, b: Expr) -> Expr:
    return select(apply("ne", a, a), b, select(apply("ne", b, b), a, apply(name, a, b)))


_SAME_NAME = "exp expm1 log log1p sqrt erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh trunc floor ceil"
_RENAMED = {"rfloor": "floor", "rceil": "ceil", "rint": "round", "nearbyint": "round", "fabs": "abs"}

# Functions on floats: the number of operands, and how to build the result.
_FLOAT: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (1, partial(apply, name)) for name in _SAME_NAME.split()},
    **{name: (1, partial(apply, operator)) for name, operator in _RENAMED.items()},
    "round": (1, _round),
    "remainder": (1, lambda x: apply("sub", x, apply("floor", x))),
    "rsqrt": (1, lambda x: apply("div", 1, apply("sqrt", x))),
    "sigmoid": (1, lambda x: apply("div", 1, apply("add", 1, apply("exp", apply("neg", x))))),
    "normcdf": (1, _normcdf),
    "exp2": (1, partial(apply, "pow", 2)),
    "log2": (1, arithmetic.log2),
    "log10": (1, arithmetic.log10),
    "pow": (2, partial(apply, "pow")),
    "fmod": (2, partial(apply, "rem")),
    "fmax": (2, partial(_skipping_nan, "max")),
    "fmin": (2, partial(_skipping_nan, "min")),
    "fma": (3, partial(apply, "fma")),
}
_ARITY = {name: arity for name, (arity, _) in _FLOAT.items()} | {"abs": 1, "max": 2, "min": 2}
_ROUNDING = ("floor", "ceil", "rfloor", "rceil", "round", "rint", "nearbyint", "trunc")


def call(name: str, args: Sequence[Value], dtype: DType | None) -> Value:
    """The function `name` on `args`. Without `dtype`, the result has the first one's type, but for floor and ceil."""
    if name not in _ARITY:
        raise ProgramError(f"unknown call {name}; use one of {', '.join(sorted(_ARITY))}")
    if len(args) != _ARITY[name]:
        raise ProgramError(f"{name} takes {_ARITY[name]} operand(s), counting the first, but has {len(args)}")
    x = args[0]
    if dtype is None and name in ("floor", "ceil"):
        dtype = DType.INT64 if x.dtype is DType.FLOAT64 else DType.INT32
    return values.cast(_compute(name, args), dtype or x.dtype)


def _compute(name: str, args: Sequence[Value]) -> Value:
    x, y = args[0], args[-1]
    if name in ("max", "min"):
        return values.arithmetic(name, x, y, values.common(x, y))
    if name == "abs":
        if x.position is None:
            return values.derive(apply("abs", x.to(x.dtype)), x)
        return values.arithmetic("max", x, values.arithmetic("sub", values.literal(0), x, x.dtype), x.dtype)
    if name in _ROUNDING and x.dtype.is_integer:
        return x
    if name == "pow" and x.dtype.is_integer and y.dtype.is_integer:
        return _integer_power(x, y)
    # C takes integers to double.
    dtypes = {arg.dtype for arg in args}
    dtype = DType.FLOAT64 if x.dtype.is_integer or DType.FLOAT64 in dtypes else DType.FLOAT32
    return values.derive(_FLOAT[name][1](*(arg.to(dtype) for arg in args)), *args)


def _integer_power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent.expr, Const) and exponent.expr.value >= 0:
        dtype = base.dtype if base.dtype.bits >= 32 else DType.INT32

        def step(total: Value, bit: str) -> Value:
            square = values.arithmetic("mul", total, total, dtype)
            return values.arithmetic("mul", square, base, dtype) if bit == "1" else square

        return reduce(step, f"{int(exponent.expr.value):b}", values.literal(1, dtype))
    power = exponent.to(DType.FLOAT64)
    result = apply("pow", base.to(DType.FLOAT64), power)
    # The cast that follows truncates, so a result just short of a whole number must be rounded first.
    whole = values.derive(select(apply("lt", power, 0), result, apply("round", result)), base, exponent)
    return values.cast(whole, DType.INT64)
