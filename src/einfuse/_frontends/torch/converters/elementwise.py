"""Arithmetic, logic, activations and casts."""

from collections.abc import Callable
from functools import partial

from einfuse._base.dtypes import DType
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.build import apply, select
from einfuse._expr.scalar import Expr
from einfuse._frontends.torch.call import Call, Value, converts, fixed
from einfuse._ops import arithmetic, scalars
from einfuse._ops.broadcast import elementwise, expand
from einfuse._ops.scalars import div, mul, sub
from einfuse._tensor.ir import Tensor

_SAME_NAME = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p neg sin sinh sqrt tan tanh"
_RENAMED = {"maximum": "max", "minimum": "min"}
_RENAMED |= {f"bitwise_{name}": name for name in ("and", "or", "xor", "not")}
_RENAMED |= {"bitwise_left_shift": "shl", "__lshift__": "shl", "bitwise_right_shift": "shr", "__rshift__": "shr"}
_RENAMED |= {f"logical_{name}": name for name in ("and", "or", "xor", "not")}


def _add(a: Expr, b: Expr) -> Expr:
    return apply("or" if a.dtype is DType.BOOL else "add", a, b)


def _mul(a: Expr, b: Expr) -> Expr:
    return apply("and" if a.dtype is DType.BOOL else "mul", a, b)


def _whole(name: str, x: Expr) -> Expr:
    return apply(name, x) if x.dtype.is_float else x


def _dividing(function: Callable[..., Expr], a: Expr, b: Expr) -> Expr:
    """A failed check hands the call to PyTorch, which raises its own error."""
    return function(a, b if b.dtype.is_float else arithmetic.checked_divisor(b))


# Each takes all the arguments, in the type of the result.
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    **{name: partial(apply, operator) for name, operator in _RENAMED.items()},
    **{name: partial(_whole, name) for name in ("ceil", "floor", "round", "trunc")},
    "abs": partial(apply, "abs"),
    "copysign": arithmetic.copy_sign,
    "elu": lambda x, alpha, scale, rate: mul(
        select(apply("lt", 0, x), x, mul(sub(apply("exp", mul(x, rate)), 1), alpha)), scale
    ),
    "erfc": arithmetic.erfc,
    "exp2": lambda x: apply("pow", 2, x),
    "fmax": lambda a, b: select(apply("or", apply("lt", a, b), scalars.is_nan(a)), b, a),
    "fmin": lambda a, b: select(apply("or", apply("lt", b, a), scalars.is_nan(a)), b, a),
    "hardsigmoid": partial(scalars.hard_sigmoid, alpha=1 / 6, beta=0.5),
    "hardswish": scalars.hard_swish,
    "hardtanh": scalars.clip,
    "leaky_relu": scalars.leaky_relu,
    "log10": arithmetic.log10,
    "log2": arithmetic.log2,
    "mish": scalars.mish,
    "reciprocal": scalars.reciprocal,
    "relu": scalars.relu,
    "rsqrt": arithmetic.rsqrt,
    "sigmoid": scalars.sigmoid,
    "sign": lambda x: select(apply("lt", 0, x), 1, select(apply("lt", x, 0), build.const(-1, x.dtype), 0)),
    "silu": partial(scalars.swish, alpha=1),
}

_DIVISIONS: dict[str | None, Callable[..., Expr]] = {
    None: div,
    "trunc": partial(_dividing, arithmetic.truncated_divide),
    "floor": partial(_dividing, arithmetic.floor_divide),
}

# Each takes two operands, both rounded to the type of the result.
_BINARY: dict[str, Callable[..., Expr]] = {
    "atan2": arithmetic.atan2,
    "fmod": partial(_dividing, partial(apply, "rem")),
    "remainder": partial(_dividing, partial(apply, "mod")),
}

# Each takes its arguments in the type that they are promoted to.
_TESTS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "isnan": scalars.is_nan,
    "isinf": lambda x: scalars.is_inf(x, True, True) if x.dtype.is_float else build.FALSE,
    "signbit": lambda x: arithmetic.sign_bit(build.cast(x, x.dtype.accumulator)),
}


@converts(" ".join(_FUNCTIONS))
def _function(c: Call, *operands: Value) -> Tensor:
    return c.map(_FUNCTIONS[c.name], *operands)


@converts(" ".join(_TESTS))
def _test(c: Call, *operands: Value) -> Tensor:
    return c.map(_TESTS[c.name], *operands, dtype=c.promoted(0, len(operands) - 1))


@converts("add sub")
def _sum(c: Call, a: Value, b: Value, alpha: Value = 1) -> Tensor:
    combine = _add if c.name == "add" else sub
    return c.map(lambda x, y, scale: combine(x, _mul(y, scale)), *map(c.rounded, (a, b, alpha)))


@converts(" ".join(_BINARY))
def _binary(c: Call, a: Value, b: Value) -> Tensor:
    return c.map(_BINARY[c.name], c.rounded(a), c.rounded(b))


@converts("mul div floor_divide")
def _product(c: Call, a: Value, b: Value, rounding_mode: str | None = None) -> Tensor:
    """Only in these does a single number on the right keep its digits."""
    function = _mul if c.name == "mul" else _DIVISIONS["floor" if c.name == "floor_divide" else rounding_mode]
    return c.map(function, c.rounded(a), c.rounded(b) if isinstance(b, Tensor) and b.size.value != 1 else b)


@converts("pow")
def _power(c: Call, base: Value, exponent: Value) -> Tensor:
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # PyTorch takes a root, which differs at -0 and -inf
        return c.map(_FUNCTIONS["sqrt" if exponent > 0 else "rsqrt"], base)
    return c.map(scalars.power, c.rounded(base), c.rounded(exponent))


@converts("round.decimals")
def _round(c: Call, x: Tensor, decimals: int) -> Tensor:
    there, back = (mul, div) if decimals >= 0 else (div, mul)
    return c.map(lambda value, scale: back(_whole("round", there(value, scale)), scale), x, 10.0 ** abs(decimals))


@converts("clamp")
def _clamp(c: Call, x: Tensor, low: Value | None, high: Value | None) -> Tensor:
    for operator, bound in (("max", low), ("min", high)):
        x = x if bound is None else c.map(partial(apply, operator), x, bound)
    return x


@converts("gelu")
def _gelu(c: Call, x: Tensor, approximate: str) -> Tensor:
    return c.map(scalars.gelu_tanh if approximate == "tanh" else scalars.gelu, x)


@converts("where")
def _where(c: Call, condition: Tensor, a: Value, b: Value) -> Tensor:
    return elementwise(c.g, "where", select, c.tensor(condition, DType.BOOL), c.tensor(a), c.tensor(b))


@converts("alias clone detach _to_copy lift_fresh_copy convert_element_type")
def _identity(c: Call, x: Tensor, *_: object) -> Tensor:
    return x


@converts("copy")
def _copy(c: Call, _: Tensor, source: Value, non_blocking: bool) -> Tensor:
    return expand(c.g, c.tensor(source), c.shape)


@converts("view.dtype")
def _bit_cast(c: Call, x: Tensor, _: object) -> Tensor:
    if x.dtype.bits != c.dtype.bits or DType.BOOL in (x.dtype, c.dtype):
        raise UnsupportedError(f"from {x.dtype} to {c.dtype}")
    return elementwise(c.g, "bitcast", lambda value: build.bitcast(value, c.dtype), x)


@converts("native_dropout")
def _dropout(c: Call, x: Tensor, p: Value, train: bool | None) -> list[Tensor]:
    if train is not False and fixed(p):
        raise UnsupportedError("it is in training mode; call model.eval()")
    return [x, expand(c.g, c.tensor(True), c.shape)]
