"""Symbolic extents, as users hold them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._expr.index import Index, as_index, product
from einfuse._frontends.python.dispatch import Value, call
from einfuse._frontends.python.record import Node
from einfuse._frontends.python.tracing import ACTIVE, decide, is_disguised, value_of
from einfuse._ops.builder import Builder
from einfuse._tensor import ir

_EXACT: dict[object, Callable[[Index, Index], Index]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod,
}  # fmt: skip


def _arithmetic(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[[Size, Value], Value]:
    def method(size: Size, other: Value) -> Value:
        if isinstance(other, tuple | list | str):
            return NotImplemented  # which repeats the sequence
        operands = (other, size) if is_reflected else (size, other)
        if ufunc in _EXACT and _keeps_a_size(other):
            return _combined(_EXACT[ufunc], *operands)
        return call("operator", ufunc, *operands)

    return method


def _keeps_a_size(operand: object) -> bool:
    """With one of NumPy's integers, a Python one gives a scalar, whose type then counts."""
    return isinstance(operand, Size | int) if ACTIVE.get() else is_whole(operand)


def _comparison(ufunc: np.ufunc, holds: Callable[[Index], bool]) -> Callable[[Size, Value], Value]:
    def method(size: Size, other: Value) -> Value:
        if is_whole(other):
            return holds(size._index - index_of(other))
        is_numeric = isinstance(other, float) or hasattr(other, "__array__")
        return call("operator", ufunc, size, other) if is_numeric else NotImplemented

    return method


def _as_int(name: str) -> Callable[..., Value]:
    return lambda size, *args: getattr(int(size), name)(*map(operator.index, args))


class Size:
    """A whole number that is known only at the call. Take one from `Tensor.shape`, and use `+ - * // %` on it."""

    ndim = 0  # or `numpy.ndim` would make an array of it, and so pin it

    def __init__(self, index: Index, measured: tuple[Node, ...]) -> None:
        self._index, self._measured = index, measured

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if is_disguised() else Size

    __add__, __radd__ = _arithmetic(np.add), _arithmetic(np.add, True)
    __sub__, __rsub__ = _arithmetic(np.subtract), _arithmetic(np.subtract, True)
    __mul__, __rmul__ = _arithmetic(np.multiply), _arithmetic(np.multiply, True)
    __floordiv__, __rfloordiv__ = _arithmetic(np.floor_divide), _arithmetic(np.floor_divide, True)
    __mod__, __rmod__ = _arithmetic(np.remainder), _arithmetic(np.remainder, True)
    __truediv__, __rtruediv__ = _arithmetic(np.divide), _arithmetic(np.divide, True)
    __pow__, __rpow__ = _arithmetic(np.power), _arithmetic(np.power, True)
    __eq__ = _comparison(np.equal, lambda gap: decide(gap) and decide(-gap))
    __ne__ = _comparison(np.not_equal, lambda gap: not (decide(gap) and decide(-gap)))
    __lt__, __le__ = _comparison(np.less, lambda d: not decide(d)), _comparison(np.less_equal, lambda d: decide(-d))
    __gt__, __ge__ = _comparison(np.greater, lambda gap: not decide(-gap)), _comparison(np.greater_equal, decide)
    __and__, __rand__, __or__, __ror__ = map(_as_int, ("__and__", "__rand__", "__or__", "__ror__"))
    __lshift__, __rlshift__, __rshift__ = map(_as_int, ("__lshift__", "__rlshift__", "__rshift__"))
    __xor__, __rxor__, __round__, bit_length = map(_as_int, ("__xor__", "__rxor__", "__round__", "bit_length"))

    def __divmod__(self, other: Value) -> tuple[Value, Value]:
        return self // other, self % other

    def __neg__(self) -> Extent:
        return _combined(operator.sub, 0, self)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Extent:
        return self if decide(self._index) else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return value_of(self._index, pin=True)

    def __float__(self) -> float:
        return float(value_of(self._index, pin=False))

    def __hash__(self) -> int:
        return hash(int(self) if ACTIVE.get() else self._index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **kwargs: Any) -> Value:
        if ufunc in _EXACT and method == "__call__" and not kwargs and all(map(is_whole, inputs)) and not ACTIVE.get():
            return _combined(_EXACT[ufunc], *inputs)
        return call("ufunc", ufunc, method, *inputs, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if ACTIVE.get() else format(repr(self), spec)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        is_known = (trace := ACTIVE.get()) is not None and self._index.vars <= trace.sizes.keys()
        return repr(value_of(self._index, pin=False) if is_known and is_disguised() else self._index)


Extent = int | Size


def is_whole(value: object) -> bool:
    return isinstance(value, Size | int | np.integer)


def extent_of(index: Index, measured: Iterable[Node]) -> Extent:
    return Size(index, tuple(dict.fromkeys(measured))) if index.value is None else index.value


def index_of(extent: Extent) -> Index:
    try:
        return extent._index if isinstance(extent, Size) else as_index(operator.index(extent))
    except TypeError:
        raise ProgramError(f"a size must be a whole number or come from a tensor's shape, not {extent!r}") from None


def symbolic(extent: Extent) -> Size | Index:
    """As an argument of an operator that takes an `Index`."""
    return extent if isinstance(extent, Size) else index_of(extent)


def derived(function: Callable[..., Index], *extents: Extent) -> Extent:
    """A function of indices, on extents."""
    measured = [node for extent in extents if isinstance(extent, Size) for node in extent._measured]
    return extent_of(function(*map(index_of, extents)), measured)


def count_of(extents: Iterable[Extent]) -> Extent:
    return derived(lambda *indices: product(indices), *extents)


def _combined(operation: Callable[[Index, Index], Index], a: Extent, b: Extent) -> Extent:
    if operation not in (operator.floordiv, operator.mod) or (divisor := index_of(b)).lo >= 1:
        return derived(operation, a, b)
    if (trace := ACTIVE.get()) and divisor.vars <= trace.sizes.keys():
        if decide(divisor - 1):
            return derived(operation, a, b)
        return int(a) // int(b) if operation is operator.floordiv else int(a) % int(b)
    check = Node(_positive_divisor, divisor, measured=b._measured if isinstance(b, Size) else ())
    return derived(lambda _, m, n: operation(m, n), Size(divisor, (check,)), a, b)


def _positive_divisor(g: Builder, divisor: Index) -> ir.Tensor:
    """The index algebra takes divisors to be positive, so each call must see that they are."""
    g.require(divisor - 1, "a size can be divided only by a positive number, not by {}", divisor)
    return ir.Tensor("divisor", (), DType.INT64)
