"""Tensors, as users hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from einfuse._base.dtypes import Array, DType
from einfuse._base.errors import ProgramError
from einfuse._frontends.python.record import Node, Pinning
from einfuse._frontends.python.sizes import Extent, Size, extent_of, index_of, measured_by
from einfuse._ops import broadcast, contractions, reductions, scalars, views
from einfuse._ops.builder import axes_of
from einfuse._tensor import ir

Axes = int | Sequence[int] | None


class Tensor:
    """A value in a program that has yet to be compiled. Operators broadcast as NumPy's do, but widen only bool."""

    __array_ufunc__ = None  # so that `array + tensor` comes here too

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def shape(self) -> tuple[Extent, ...]:
        return tuple(extent_of(extent, [self._node]) for extent in self._node.outline.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.outline.dtype.numpy

    def astype(self, dtype: DTypeLike) -> Tensor:
        return applied("astype", lambda g, x: broadcast.cast(g, x, DType.of(dtype)), self)

    def reshape(self, *shape: Extent) -> Tensor:
        """The same elements in row-major order. One extent may be -1."""
        extents = [index_of(extent) for extent in shape]
        return applied("reshape", lambda g, x: views.reshape(g, x, [*map(g.pinned, extents)]), self, sizes=shape)

    def transpose(self, *order: int) -> Tensor:
        """Axis `k` of the result is axis `order[k]`. With no order, the axes are reversed."""
        axes = axes_in(self, order) or axes_in(self, None)[::-1]
        return applied("transpose", lambda g, x: views.transpose(g, x, axes), self)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _reduced(self, ir.Reducer.SUM, axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _reduced(self, ir.Reducer.MAX, axis, keepdims)

    def __neg__(self) -> Tensor:
        return pointwise("neg", self)

    def __add__(self, other: Operand) -> Tensor:
        return pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return pointwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return pointwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return pointwise("div", other, self)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else pointwise("eq", self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else pointwise("ne", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return pointwise("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return pointwise("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return pointwise("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return pointwise("le", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return pointwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return pointwise("or", self, other)

    def __invert__(self) -> Tensor:
        return pointwise("not", self)

    __rand__, __ror__ = __and__, __or__
    __hash__ = object.__hash__

    def __matmul__(self, other: Tensor | Array) -> Tensor:
        return applied("matmul", contractions.matmul, self, other)

    def __rmatmul__(self, other: Array) -> Tensor:
        return applied("matmul", contractions.matmul, other, self)

    def __bool__(self) -> NoReturn:
        raise ProgramError("a tensor has no value until the call, so Python cannot branch on it")

    def __repr__(self) -> str:
        return f"<einfuse.ops.Tensor {self.dtype}{list(self.shape)}>"


Operand = Tensor | Array | Size | float


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A copy of `array` as part of the program, so that it can be packed when compiling."""
    try:
        copy = np.array(array, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ProgramError(f"cannot make a constant: {error}") from None
    copy = copy.astype(DType.of(copy.dtype).numpy, copy=False)  # into this machine's byte order
    return Tensor(Node("constant", lambda g: ir.Constant("constant", copy)))


def tensor_of(operand: object) -> Tensor:
    if not isinstance(operand, Tensor | np.ndarray):
        raise ProgramError(f"an operand must be a tensor or a NumPy array, not {type(operand).__name__}")
    return operand if isinstance(operand, Tensor) else constant(operand)


def applied(name: str, make: Callable[..., ir.Tensor], *operands: object, sizes: Sequence[object] = ()) -> Tensor:
    """The result of `make(builder, *operands)`, which also uses `sizes`."""
    return Tensor(Node(name, make, [tensor_of(operand)._node for operand in operands], measured_by(sizes)))


def pointwise(operator: str, *operands: Operand) -> Tensor:
    """A scalar operator on each element. Numbers, sizes and truth values take the type of the other tensors."""
    typed = [operand.dtype for operand in operands if isinstance(operand, Tensor | np.ndarray)]
    if not typed:
        raise ProgramError(f"{operator} needs a tensor among its operands")
    dtype = DType.of(next((kind for kind in typed if kind != np.bool_), typed[0]))
    if operator == "div" and not dtype.is_float:
        raise ProgramError(f"/ needs floats, not {dtype}; convert with astype")
    tensors = [x if isinstance(x, Tensor | np.ndarray) else _scalar(x, dtype) for x in operands]

    def make(g: Pinning, *xs: ir.Tensor) -> ir.Tensor:
        return broadcast.apply(g, operator, *(broadcast.cast(g, x, dtype) if x.dtype is DType.BOOL else x for x in xs))

    return applied(operator, make, *tensors)


def axes_in(x: Tensor, axis: Axes) -> list[int]:
    rank = len(x.shape)
    return axes_of(range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis], rank)


def _scalar(value: Size | float, dtype: DType) -> Tensor:
    if isinstance(value, Size):
        index = index_of(value)
        return applied(
            "size", lambda g: g.compute("size", (), lambda _: scalars.number(g.pinned(index), dtype)), sizes=[value]
        )
    if not isinstance(value, int | float | np.integer | np.floating):
        raise ProgramError(f"an operand must be a tensor, a NumPy array or a number, not {type(value).__name__}")
    if not dtype.is_float and not (dtype.lowest <= value <= dtype.highest and value == int(value)):
        raise ProgramError(f"{value} is not a value of {dtype}; convert the tensor with astype")
    return constant(value, dtype.numpy)


def _reduced(x: Tensor, reducer: ir.Reducer, axis: Axes, keepdims: bool) -> Tensor:
    axes = axes_in(x, axis)

    def make(g: Pinning, operand: ir.Tensor) -> ir.Tensor:
        result = reductions.reduce(g, operand, axes, reducer)
        return result if keepdims else views.squeeze(g, result, axes)

    if reducer is ir.Reducer.SUM and x.dtype == np.bool_:
        raise ProgramError("cannot sum bool; convert with astype")
    return applied(reducer.name.lower(), make, x)
