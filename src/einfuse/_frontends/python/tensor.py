"""Tensors, as users hold them. They answer NumPy's protocols, and leave the work to `vocabulary`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._frontends.python.dispatch import Value, call
from einfuse._frontends.python.known import known_value
from einfuse._frontends.python.record import Node
from einfuse._frontends.python.sizes import Extent, count_of, extent_of
from einfuse._frontends.python.tracing import ACTIVE, NeedsArray, is_disguised, refused

Parts = tuple[Node, ...]  # one, or the real and the imaginary part
SHOWN_AS = "<einfuse.ops.Tensor"


@dataclass
class Memory:
    """What a tensor shares with its views. `protection` says why it cannot be written, if so."""

    writes: int = 0
    protection: str = ""


@dataclass(frozen=True)
class View:
    """`read` takes the view from `base`. `write` takes the base and the view's new value, and gives the base's."""

    base: Tensor
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor]


class NoAttribute(UnsupportedError, AttributeError):
    pass


def _unary(ufunc: np.ufunc) -> Callable[[Tensor], Tensor]:
    def method(x: Tensor) -> Tensor:
        result: Tensor = call("operator", ufunc, x)
        return result

    return method


_Binary = Callable[["Tensor", Value], "Tensor"]


def _binary(ufunc: np.ufunc) -> tuple[_Binary, _Binary, _Binary]:
    """An operator, its reflection, and its form in place."""

    def forward(x: Tensor, other: Value) -> Any:
        return call("operator", ufunc, x, other)

    def reflected(x: Tensor, other: Value) -> Any:
        return call("operator", ufunc, other, x)

    def in_place(x: Tensor, other: Value) -> Any:
        return forward(x, other) if x._is_scalar or not ACTIVE.get() else ufunc(x, other, out=x)

    return forward, reflected, in_place


def _method(function: Any) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: call(function, x, *args, **kwargs)


class Tensor:
    """An array whose value is not known until the call. NumPy's operators, methods and functions work on it.

    Like one of NumPy's scalars, a tensor that `_is_scalar` never changes. Like a Python number, one that `_is_weak`
    takes the type of the arrays beside it. `_is_dense` says that NumPy's array would surely be C-contiguous.
    """

    def __init__(self, *parts: Node, is_dense: bool = True) -> None:
        self._latest, self._memory, self._writes_seen = parts, Memory(), 0
        self._view: View | None = None
        self._is_dense, self._is_scalar, self._is_weak = is_dense, not parts[0].outline.rank, False

    @property
    def _parts(self) -> Parts:
        if self._view is not None and self._writes_seen != self._memory.writes:
            self._latest, self._writes_seen = self._view.read(self._view.base)._parts, self._memory.writes
        return self._latest

    def _write(self, value: Tensor) -> None:
        """Take a value of this shape and type."""
        if self._memory.protection or self._is_scalar:
            raise ProgramError(self._memory.protection or "a scalar cannot be written to")
        if self._view is not None:
            self._view.base._write(self._view.write(self._view.base, value))
        else:
            self._latest = value._parts
            self._memory.writes += 1

    def _known(self, use: str) -> Array:
        value = known_value(self._parts)
        if value is None:
            raise refused(NeedsArray(f"a tensor has no value until the call, so {use}"))
        return value

    def _number(self, *place: Any) -> Any:
        return self._known("it cannot become a Python number").item(*place)

    @property
    def _is_from_data(self) -> bool:
        """If not, a trace is taken to rest on its value."""
        return known_value(self._parts) is None

    @property
    def _example(self) -> object:
        """Of the type that NumPy would have in its place."""
        array = np.zeros((), self.dtype)
        return array.item() if self._is_weak else array[()] if self._is_scalar else array

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._example) if is_disguised() else Tensor

    @property
    def shape(self) -> tuple[Extent, ...]:
        return tuple(extent_of(extent, self._latest[:1]) for extent in self._latest[0].outline.shape)

    @shape.setter
    def shape(self, _: object) -> None:
        raise refused(UnsupportedError("a tensor cannot change its shape; use reshape"))

    @property
    def dtype(self) -> np.dtype[Any]:
        part = self._latest[0].outline.dtype.numpy
        return part if len(self._latest) == 1 else np.dtype(f"c{2 * part.itemsize}")

    @property
    def ndim(self) -> int:
        return self._latest[0].outline.rank

    @property
    def size(self) -> Extent:
        return count_of(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Extent:
        return self.size * self.itemsize

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Value:
        return call("function", function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Value, **kwargs: Any) -> Value:
        return call("ufunc", ufunc, method, *inputs, **kwargs)

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __pow__, __rpow__, __ipow__ = _binary(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __divmod__, __rdivmod__ = _binary(np.divmod)[:2]
    __lt__, __gt__ = _binary(np.less)[:2]
    __le__, __ge__ = _binary(np.less_equal)[:2]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def _equality(self, ufunc: np.ufunc, other: Value) -> Value:
        return NotImplemented if other is None or isinstance(other, str) else call("operator", ufunc, self, other)

    def __eq__(self, other: Value) -> Value:
        return self._equality(np.equal, other)

    def __ne__(self, other: Value) -> Value:
        return self._equality(np.not_equal, other)

    def __hash__(self) -> int:
        return hash(self._number()) if self._is_scalar and ACTIVE.get() else object.__hash__(self)

    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)
    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin, all, any = map(_method, (np.max, np.min, np.argmax, np.argmin, np.all, np.any))
    cumsum, cumprod, argsort, argpartition = map(_method, (np.cumsum, np.cumprod, np.argsort, np.argpartition))
    ravel, squeeze, swapaxes, repeat, take = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.repeat, np.take))
    dot, trace, diagonal, clip, round = map(_method, (np.dot, np.trace, np.diagonal, np.clip, np.round))
    astype, view, nonzero, searchsorted = map(_method, (np.astype, np.ndarray.view, np.nonzero, np.searchsorted))
    choose, put = map(_method, (np.choose, np.put))
    flat = property(_method(np.flatiter), lambda x, value: x.flat.__setitem__(..., value))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real = property(_method(np.real), lambda x, value: x.real.fill(value))
    imag = property(_method(np.imag), lambda x, value: x.imag.fill(value))

    def reshape(self, *shape: Value, order: str = "C") -> Tensor:
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, order=order)

    def transpose(self, *order: Value) -> Tensor:
        return _method(np.transpose)(self, order[0] if len(order) == 1 else order or None)

    def copy(self, order: str = "C") -> Tensor:
        return self if self._is_scalar else _method(np.copy)(self, order)

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, _: object) -> Tensor:
        return self.copy("K")

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    def conjugate(self) -> Tensor:
        return self if len(self._latest) == 1 else _unary(np.conjugate)(self)

    conj = conjugate

    def fill(self, value: Value) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = call(np.sort, self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = call(np.partition, self, *args, **kwargs)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without axes has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[place] for place in range(len(self)))

    def __contains__(self, value: Value) -> bool:
        return bool((self == value).any())

    def __bool__(self) -> bool:
        return bool(self._known("Python cannot branch on it; choose with numpy.where"))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"{self!r} is not an integer")
        return int(self)

    def item(self, *place: Any) -> Any:
        return call(np.ndarray.item, self, *place) if ACTIVE.get() and self._is_from_data else self._number(*place)

    def tolist(self) -> Any:
        return self._known("it cannot become a list").tolist()

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None and not self._is_weak:
            return self.round(digits)
        return round(self._number(), digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._known("it cannot become a NumPy array, or be written into one"), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        raise refused(NoAttribute(f"ndarray.{name} cannot be compiled"))

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if self._is_weak and not self._is_from_data else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return f"{SHOWN_AS} {self.dtype}{list(self._latest[0].outline.shape)}>"


def view_of(
    base: Tensor, read: Callable[[Tensor], Tensor], write: Callable[[Tensor, Tensor], Tensor], is_dense: bool = False
) -> Tensor:
    view = Tensor(*read(base)._parts)
    view._is_dense, view._is_scalar = is_dense and base._is_dense, False
    if not base._is_scalar:
        view._view, view._memory, view._writes_seen = View(base, read, write), base._memory, base._memory.writes
    return view
