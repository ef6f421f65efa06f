"""Arithmetic on sizes as a list of steps, which `evaluate` in `driver.ll` carries out."""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from einfuse._base.errors import InputError
from einfuse._expr.index import Atom, FloorDiv, Index, Max, Min, Mod, Size


class Operation(enum.IntEnum):
    NUMBER = 0
    SIZE = 1
    ADD = 2
    MULTIPLY = 3
    DIVIDE = 4  # floors; the divisor is positive
    MIN = 5
    MAX = 6


class Step(NamedTuple):
    """`a` and `b` are the places of earlier steps, except that `a` is itself a NUMBER, or says which SIZE."""

    operation: Operation
    a: int
    b: int = 0


class Tape:
    """Each method gives the place of the step that has the result. Equal steps are shared."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        self.steps: dict[Step, int] = {}
        self._atoms: dict[Atom, int] = {size: self._add(Step(Operation.SIZE, k)) for k, size in enumerate(sizes)}

    def _add(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def number(self, value: int) -> int:
        if not -(2**63) <= value < 2**63:
            raise InputError(f"the model's sizes need the number {value:,}, which 64 bits cannot hold")
        return self._add(Step(Operation.NUMBER, value))

    def apply(self, operation: Operation, places: Iterable[int]) -> int:
        return functools.reduce(lambda a, b: self._add(Step(operation, a, b)), places)

    def index(self, index: Index) -> int:
        terms = [
            self.apply(Operation.MULTIPLY, [self.number(factor), *map(self._atom, atoms)])
            for atoms, factor in index.all_terms
        ]
        return self.apply(Operation.ADD, terms or [self.number(0)])

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            assert isinstance(atom, FloorDiv | Mod | Min | Max)
            a, b = self.index(atom.a), self.index(atom.b)
            if isinstance(atom, Min | Max):
                place = self.apply(Operation.MIN if isinstance(atom, Min) else Operation.MAX, [a, b])
            else:
                b = self.apply(Operation.MAX, [b, self.number(1)])
                place = self.apply(Operation.DIVIDE, [a, b])
                if isinstance(atom, Mod):
                    place = self.apply(Operation.ADD, [a, self.apply(Operation.MULTIPLY, [place, b, self.number(-1)])])
            self._atoms[atom] = place
        return self._atoms[atom]
