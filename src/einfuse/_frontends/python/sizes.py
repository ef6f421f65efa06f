"""Symbolic extents, as users hold them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import NoReturn, cast

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr.index import Index, as_index
from einfuse._frontends.python.record import Node, Pinning
from einfuse._tensor import ir


class Size:
    """A whole number that is known only at the call. Take one from `Tensor.shape`, and use `+ - * // %` on it."""

    def __init__(self, index: Index, measured: tuple[Node, ...]) -> None:
        self._index, self._measured = index, measured

    def __add__(self, other: Extent) -> Extent:
        return _combined(operator.add, self, other)

    def __sub__(self, other: Extent) -> Extent:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: int) -> Extent:
        return _combined(operator.sub, other, self)

    def __mul__(self, other: Extent) -> Extent:
        return _combined(operator.mul, self, other)

    def __floordiv__(self, other: Extent) -> Extent:
        return _combined(operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> Extent:
        return _combined(operator.floordiv, other, self)

    def __mod__(self, other: Extent) -> Extent:
        return _combined(operator.mod, self, other)

    def __rmod__(self, other: int) -> Extent:
        return _combined(operator.mod, other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        """Only the same size is known to be equal; of any other, only the call can tell."""
        if not isinstance(other, Size | int):
            return NotImplemented
        if (difference := (self._index - index_of(other)).value) is None:
            raise ProgramError(f"whether {self} equals {other} is not known until the call")
        return difference == 0

    def __hash__(self) -> int:
        return hash(self._index)

    def __bool__(self) -> NoReturn:
        raise ProgramError(f"the size {self} is not known until the call, so Python cannot branch on it")

    def __repr__(self) -> str:
        return repr(self._index)


Extent = int | Size


def extent_of(index: Index, measured: Iterable[Node]) -> Extent:
    return Size(index, tuple(dict.fromkeys(measured))) if index.value is None else index.value


def index_of(extent: Extent) -> Index:
    try:
        return extent._index if isinstance(extent, Size) else as_index(operator.index(extent))
    except TypeError:
        raise ProgramError(f"a size must be a whole number or come from a tensor's shape, not {extent!r}") from None


def measured_by(extents: Iterable[object]) -> list[Node]:
    """The nodes whose shapes these extents were taken from."""
    return [node for extent in extents if isinstance(extent, Size) for node in extent._measured]


def _combined(operation: Callable[[Index, Index], Index], a: Extent, b: Extent) -> Extent:
    if not all(isinstance(side, Size) or hasattr(side, "__index__") for side in (a, b)):
        return cast(Extent, NotImplemented)  # so that a tensor on the right gets its turn
    measured = measured_by([a, b])
    if operation in (operator.floordiv, operator.mod) and (divisor := index_of(b)).lo < 1:
        measured.append(_divisor_check(divisor))
    return extent_of(operation(index_of(a), index_of(b)), measured)


def _divisor_check(divisor: Index) -> Node:
    """The index algebra takes divisors to be positive, so each call must see that they are."""

    def make(g: Pinning) -> ir.Tensor:
        g.require(
            g.pinned(divisor) - 1, "a size can be divided only by a positive number, not by {}", g.pinned(divisor)
        )
        return ir.Tensor("divisor", (), DType.INT64)

    return Node("division", make)
