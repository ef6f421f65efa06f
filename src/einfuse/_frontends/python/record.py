"""The record of the operators that a user has applied."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import Index, Size, Var
from einfuse._frontends.python.places import current_place
from einfuse._ops.builder import Builder
from einfuse._ops.generators import full
from einfuse._ops.values import uniform
from einfuse._tensor import ir

Operator = Callable[..., ir.Tensor]  # takes a `Builder` first
_serials = itertools.count()


class Node:
    """`operator(builder, *arguments)`. It is tried at once, so that a mistake is reported at the line that made it.

    The operator closes over nothing. Arguments are nodes, indices, plain values and tuples of those, so a record can be
    replayed with other sizes, and named by a digest. `measured` are the nodes whose shapes the indices came from.
    `serial` grows with each node, so it orders them topologically.
    """

    def __init__(self, operator: Operator, *arguments: Any, measured: Sequence[Node] = ()) -> None:
        self.operator, self.arguments, self.measured = operator, arguments, tuple(measured)
        self.operands = tuple(x for x in leaves(arguments) if isinstance(x, Node))
        self.serial, self.place, g = next(_serials), current_place(), Builder()
        trial = operator(g, *substituted(arguments, lambda node: node.outline, lambda index: index))
        # Each builder numbers the sizes that come from data anew, so they are given names of their own.
        self.found_sizes: dict[int, Var] = {
            axis: Size(f"found{self.serial}_{axis}")
            for axis, extent in enumerate(trial.shape)
            if not extent.vars.isdisjoint(g.equalities.ages)
        }
        shape = [self.found_sizes[a].index if a in self.found_sizes else n for a, n in enumerate(trial.shape)]
        self.outline: ir.Tensor = ir.Input(trial.name, shape, trial.dtype)


def feed(_: Builder, name: str, shape: ir.Shape, dtype: DType) -> ir.Tensor:
    return ir.Input(name, shape, dtype)


def constant(g: Builder, array: Array) -> ir.Tensor:
    tensor = ir.Constant("constant", array)
    value = uniform(tensor) if array.size > 1 else None
    return tensor if value is None else full(g, tensor.shape, value)


def size_value(g: Builder, index: Index, dtype: DType) -> ir.Tensor:
    return full(g, [], build.cast(build.index_value(index), dtype))


def leaves(value: Any) -> Iterator[Any]:
    """All that lies in nested tuples, lists, dicts and slices."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def substituted(value: Any, node: Callable[[Node], Any], index: Callable[[Index], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple([substituted(item, node, index) for item in value])
    return node(value) if isinstance(value, Node) else index(value) if isinstance(value, Index) else value


def history(roots: Iterable[Node], with_measured: bool = True) -> list[Node]:
    """`roots` and all that they depend on, in the order in which they were made."""
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands + node.measured if with_measured else node.operands
    return sorted(found, key=lambda node: node.serial)
