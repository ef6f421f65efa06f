"""NumPy's two protocols, Python's operators, and the ufuncs with their methods."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._frontends.python.dispatch import Value, call, implementations, implements, name_of, xp
from einfuse._frontends.python.known import known_value
from einfuse._frontends.python.operands import (
    apply,
    as_array,
    cast,
    constant_of,
    inexact,
    insisting,
    is_complex,
    is_float,
    is_weak,
    numpy_type,
    operand,
    parts_of,
    resolved,
    tensor_of,
)
from einfuse._frontends.python.record import leaves
from einfuse._frontends.python.sizes import Size, count_of, is_whole
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.tracing import NeedsArray
from einfuse._frontends.python.vocabulary.complex_numbers import COMPLEX
from einfuse._frontends.python.vocabulary.elements import COMPOSED, DIRECT
from einfuse._frontends.python.vocabulary.indexing import combine_at
from einfuse._frontends.python.vocabulary.reductions import accumulate, reduce
from einfuse._frontends.python.vocabulary.shapes import reshaped
from einfuse._ops import broadcast
from einfuse._ops.builder import Builder
from einfuse._tensor import ir

_COMPARISONS = {
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": operator.eq, "not_equal": operator.ne,
}  # fmt: skip
_MOST_FACTORS = 8  # in a power of a size that stays symbolic


@implements("function")
def _function(function: Any, args: Any, kwargs: Any) -> Value:
    if function in implementations():
        return call(function, *args, **kwargs)
    return _in_numpy(function, args, kwargs, name_of(function))


def _in_numpy(function: Callable[..., Any], args: Any, kwargs: Any, name: str) -> Value:
    """A function that has no translation is still of use on what does not come from data."""

    def known(value: Value) -> Value:
        if isinstance(value, tuple | list):
            return type(value)(map(known, value))
        if not isinstance(value, Tensor):
            return int(value) if isinstance(value, Size) else value
        if (array := known_value(value._parts)) is None:
            raise UnsupportedError(f"{name} cannot be compiled")
        return array.item() if value._is_weak else array

    result = function(*known(args), **{key: known(value) for key, value in kwargs.items()})
    return as_array(constant_of(result)) if isinstance(result, np.ndarray) else result


@implements("operator")
def _operator(ufunc: np.ufunc, *inputs: Value) -> Value:
    name, first, last = ufunc.__name__, inputs[0], inputs[-1]
    if all(map(is_weak, inputs)):
        return _on_python_numbers(ufunc, *inputs)
    if name == "power" and isinstance(first, Tensor) and not first._is_scalar and type(last) in (int, float):
        if last == 2 and type(last) is int:
            return _ufunc(np.square, "__call__", first)
        if last == 0.5 and is_float(first):
            return _ufunc(np.sqrt, "__call__", first)
    return _ufunc(ufunc, "__call__", *inputs)


def _on_python_numbers(ufunc: np.ufunc, *inputs: Value) -> Value:
    name = ufunc.__name__
    if name in _COMPARISONS and not any(isinstance(x, Tensor) and x._is_from_data for x in inputs):
        return _COMPARISONS[name](*(float(x) if isinstance(x, Size | Tensor) else x for x in inputs))
    if name == "power" and all(map(is_whole, inputs)):
        base, exponent = inputs[0], int(inputs[1])
        return count_of([base] * exponent) if 0 <= exponent <= _MOST_FACTORS else int(base) ** exponent
    if not name.startswith("bitwise"):  # Python counts with truth values
        inputs = tuple(_python_number(x, np.int64) if isinstance(x, Tensor) and x.dtype == bool else x for x in inputs)
    result = _ufunc(ufunc, "__call__", *inputs)
    for tensor in leaves(result):
        if tensor.dtype.kind == "i" and name in ("multiply", "power", "left_shift"):
            raise UnsupportedError("a Python integer that comes from data could outgrow 64 bits; keep NumPy's")
        tensor._is_weak = True
    return result


def _python_number(x: Tensor, dtype: Any) -> Tensor:
    number = Tensor(*cast(reshaped(x, []), np.dtype(dtype))._parts)
    number._is_weak = True
    return number


@implements(int)
def _int(x: Tensor) -> Tensor:
    if not np.can_cast(x.dtype, np.int64):
        x = insisting(x, abs(x.astype(np.float64)) < 2.0**63, "this number is no integer of 64 bits")
    return _python_number(x, np.int64)


implements(float)(lambda x: _python_number(x, np.float64))
implements(bool)(lambda x: _python_number(x, bool))


@implements(np.ndarray.item)
def _item(x: Tensor, *place: Value) -> Tensor:
    x = x[place] if len(place) > 1 else x.ravel()[place] if place else x
    return _int(x) if x.dtype.kind in "iu" else _python_number(x, type(np.zeros((), x.dtype).item()))


@implements("ufunc")
def _ufunc(ufunc: np.ufunc, method: str, *inputs: Value, out: Value = (), **options: Any) -> Value:
    name = ufunc.__name__
    is_known = any(getattr(library, name, None) is ufunc for library in (np, sys.modules.get("scipy.special")))
    targets = [x for x in (inputs[:1] if method == "at" else out) if x is not None]
    if not all(isinstance(target, Tensor) for target in targets):
        raise NeedsArray("a tensor cannot be written into a NumPy array; make that with numpy.zeros_like")
    if not is_known or not (name in DIRECT or name in COMPOSED or name == "divmod" or ufunc in implementations()):
        options |= {"out": out} if out else {}
        return _in_numpy(getattr(ufunc, method), inputs, options, f"the ufunc {name}")
    mask = options.pop("where", True) if method == "__call__" else True
    match method:
        case "__call__" if ufunc in implementations():
            result = call(ufunc, *inputs, **options)
        case "__call__" if name == "divmod" and not targets:
            return tuple(_ufunc(part, method, *inputs, where=mask, **options) for part in (np.floor_divide, np.mod))
        case "__call__" if name != "divmod":
            result = _elementwise(ufunc, inputs, **options)
        case "outer":
            a, b = map(tensor_of, inputs)
            result = _elementwise(ufunc, [a[(..., *[None] * b.ndim)], b], **options)
        case "reduce":
            result = reduce(ufunc, *inputs, **options)
        case "accumulate":
            result = accumulate(ufunc, *inputs, **options)
        case "at":
            return combine_at(ufunc, *inputs)
        case _:
            raise UnsupportedError(f"this use of numpy.{name}.{method} cannot be compiled")
    if not targets:
        return result  # where a mask is false, NumPy's result is undefined
    (target,) = targets
    rule = options.get("casting", "same_kind")
    if not (np.can_cast(result.dtype, target.dtype, rule) or (is_float(result) and is_float(target))):
        raise ProgramError(f"the {result.dtype} result of {name} cannot be stored as {target.dtype}")
    if result.ndim > target.ndim:
        raise ProgramError(f"a result of shape {list(result.shape)} does not fit in {list(target.shape)}")
    result = cast(result, target.dtype)
    target[...] = result if mask is True else xp.where(mask, result, target)
    return target


def _elementwise(ufunc: np.ufunc, inputs: Any, dtype: Any = None, casting: Any = "same_kind") -> Value:
    name, operands = ufunc.__name__, list(map(operand, inputs))
    if name in _COMPARISONS and not any(isinstance(x, Tensor) and x.dtype.kind not in "biu" for x in operands):
        operands = [_comparable(a, b) for a, b in (operands, operands[::-1])]
    options = {} if dtype is None else {"signature": (*[None] * ufunc.nin, numpy_type(dtype))}
    types = resolved(lambda kinds: xp.ufunc.resolve_dtypes(ufunc, (*kinds, None), casting=casting, **options), operands)
    tensors = list(map(tensor_of, operands, types))
    if not any(map(is_complex, tensors)):
        return apply(_on_elements, name, DType.of(types[-1]), *tensors)
    if name.startswith("logical"):
        return ufunc(*(x.astype(bool) for x in tensors))
    if name in ("multiply", "divide") and (scaled := _scaled(ufunc, operands, tensors)) is not None:
        return scaled
    if name not in COMPLEX:
        raise UnsupportedError(f"numpy.{name} cannot be compiled for complex numbers")
    return COMPLEX[name](*tensors)


def _scaled(ufunc: Any, operands: list[Value], tensors: list[Tensor]) -> Tensor | None:
    """A complex number times or over a real one takes two operations."""
    for place in (1, 0) if ufunc is np.multiply else (1,):
        given = operands[place]
        if not (is_complex(given) if isinstance(given, Tensor) else isinstance(given, complex)):
            factor = parts_of(tensors[place])[0]
            return Tensor(*(ufunc(part, factor)._parts[0] for part in parts_of(tensors[1 - place])), is_dense=False)
    return None


def _comparable(value: Value, other: Value) -> Value:
    """A Python integer is compared exactly, even with a type that cannot hold it."""
    if isinstance(value, Size):
        return tensor_of(value)
    if type(value) is not int or not isinstance(other, Tensor) or other.dtype.kind == "b":
        return value
    if np.iinfo(other.dtype).min <= value <= np.iinfo(other.dtype).max:
        return value
    return tensor_of(np.float32(np.inf if value > 0 else -np.inf))


def _on_elements(g: Builder, name: str, dtype: DType, *operands: ir.Tensor) -> ir.Tensor:
    def element(*values: Expr) -> Expr:
        if name in DIRECT:
            return DIRECT[name](*values)
        return build.cast(COMPOSED[name](*(build.cast(x, x.dtype.accumulator) for x in values)), dtype)

    return broadcast.elementwise(g, name, element, *operands)


@implements(np.modf)
def _fraction_and_whole(x: Value) -> tuple[Value, Value]:
    whole = xp.trunc(x := inexact(x))
    return xp.copysign(xp.where(xp.isinf(x), 0, x - whole), x), whole
