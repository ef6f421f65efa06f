"""A call of an operator as its converter sees it; and the table of converters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from einfuse._base.dtypes import DType, Number
from einfuse._base.errors import UnsupportedError
from einfuse._expr import build
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._frontends.torch.memory import dtype_of
from einfuse._frontends.torch.scope import Scope
from einfuse._ops.broadcast import cast, elementwise
from einfuse._ops.builder import axes_of
from einfuse._ops.generators import full
from einfuse._ops.scalars import number
from einfuse._tensor.ir import Tensor

Int = int | Index
Value = Tensor | Number | Index  # a symbolic float or truth value is a tensor with no axes
_Convert = TypeVar("_Convert", bound=Callable[..., Tensor | Sequence[Tensor]])

CONVERTERS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {}


def converts(names: str) -> Callable[[_Convert], _Convert]:
    """A name stands for one overload, as `max.dim` does, or for all the others.

    The converter takes a `Call`, then the arguments of the schema but for those that describe the result. Its results
    are given their types, and the axes of extent 1 that they should have, afterwards.
    """

    def register(convert: _Convert) -> _Convert:
        CONVERTERS.update(dict.fromkeys(names.split(), convert))
        return convert

    return register


class Call:
    """`shape` and `dtype` are those of the first result."""

    def __init__(self, scope: Scope, node: torch.fx.Node) -> None:
        self.scope, self.node, self.g = scope, node, scope.g
        self.name: str = node.target.overloadpacket.__name__
        results = tree_leaves(node.meta["val"])
        self.shapes = [scope.shape(result) for result in results]
        self.shape, self.dtype = self.shapes[0], dtype_of(results[0].dtype)

    def is_read(self, place: int) -> bool:
        """Whether anything reads this one of several results."""
        return any(user.args[1] == place for user in self.node.users)

    def promoted(self, *places: int) -> DType:
        """The type that PyTorch brings two of the arguments to."""
        values = (torch.fx.map_arg(self.node.args[place], lambda node: node.meta["val"]) for place in places)
        plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        return dtype_of(torch.result_type(*(plain.get(type(value), value) for value in values)))

    def scalar(self, value: Value, dtype: DType | None = None) -> Expr:
        dtype = dtype or self.dtype
        if isinstance(value, Tensor):
            return build.cast(value[[0] * value.rank], dtype)
        return number(value, dtype) if isinstance(value, Index) else build.const(value, dtype)

    def tensor(self, value: Value, dtype: DType | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return cast(self.g, value, dtype or self.dtype)
        return full(self.g, [], self.scalar(value, dtype))

    def rounded(self, value: Value) -> Value:
        """An operand of arithmetic, which PyTorch first brings to the type of the result."""
        if not self.dtype.is_half:
            return value
        return self.tensor(value) if isinstance(value, Tensor | Index) else build.const(value, self.dtype).value

    def map(self, function: Callable[..., Expr], *operands: Value, dtype: DType | None = None) -> Tensor:
        """`function` of the operands' elements, in `dtype` or else in the type that the result is computed in."""
        dtype = dtype or self.dtype.accumulator

        def applied(*elements: Expr) -> Expr:
            read = iter(elements)
            values = (
                build.cast(next(read), dtype) if isinstance(x, Tensor) else self.scalar(x, dtype) for x in operands
            )
            return build.cast(function(*values), self.dtype)

        return elementwise(self.g, self.name, applied, *(x for x in operands if isinstance(x, Tensor)))


def is_view(node: torch.fx.Node) -> bool:
    """Whether the node's tensors share the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def base_of(node: torch.fx.Node) -> torch.fx.Node:
    while is_view(node):
        node = node.args[0]
    return node


def fixed(value: Value) -> Any:
    """An argument that must be a plain number."""
    if isinstance(value, Tensor) or (isinstance(value, Index) and value.value is None):
        raise UnsupportedError("an argument that must be constant is symbolic")
    return value.value if isinstance(value, Index) else value


def axes(dims: Int | Sequence[Int] | None, x: Tensor) -> list[int]:
    """None or nothing means all. A tensor without axes accepts 0 and -1."""
    listed = [dims] if isinstance(dims, Int) else dims or range(x.rank)
    return axes_of(map(fixed, listed), x.rank) if x.rank else []


def axis(dim: Int, x: Tensor) -> int:
    return int(fixed(dim) % max(x.rank, 1))
