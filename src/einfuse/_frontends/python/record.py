"""The record of the operators that a user has applied."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from einfuse._expr.index import Index, Var
from einfuse._ops.builder import Builder
from einfuse._tensor import ir

_serials = itertools.count()


class Pinning(Builder):
    """A builder that knows numbers for some of the sizes."""

    def __init__(self, pins: Mapping[Var, Index]) -> None:
        super().__init__()
        self._pins = pins

    def pinned(self, index: Index) -> Index:
        return index.substitute(self._pins)


Make = Callable[..., ir.Tensor]  # takes a `Pinning`, and then an IR tensor for each operand


class Node:
    """One operator. It is tried at once, so that a mistake is reported at the line that made it.

    `measured` are the nodes whose shapes it uses. `serial` grows with each node, so it orders them topologically.
    """

    def __init__(self, name: str, make: Make, operands: Sequence[Node] = (), measured: Sequence[Node] = ()) -> None:
        self.name, self.make, self.operands, self.measured = name, make, tuple(operands), tuple(measured)
        self.serial = next(_serials)
        trial = make(Pinning({}), *(operand.outline for operand in operands))
        self.is_input = not operands and isinstance(trial, ir.Input)
        self.outline: ir.Tensor = ir.Input(trial.name, trial.shape, trial.dtype)


def history(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they depend on, in the order in which they were made."""
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands + node.measured
    return sorted(found, key=lambda node: node.serial)
