"""Extents that guards have made equal. Spelling them alike lets later passes see that loops can be shared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from einfuse._expr.guard import Guard
from einfuse._expr.index import Atom, Binary, Index, Var, is_nonneg
from einfuse._expr.mapper import Mapper, ReadRule
from einfuse._tensor.control import Rebuilder
from einfuse._tensor.ir import Program


class AllEqual(Exception):
    """A probe has found that all sizes of one name are equal, and need not go on."""


def hinted_pairs(a: Index, b: Index, hints: Mapping[Var, Index]) -> list[tuple[Index, Index]]:
    """If the names of their sizes say that two extents are equal, the sizes that would then be."""
    if not hints or a is b or a.substitute(hints) is not b.substitute(hints):
        return []
    ours, theirs = ({hints[size]: size.index for size in x.vars if size in hints} for x in (a, b))
    if ours.keys() != theirs.keys() or len(a.vars & hints.keys()) + len(b.vars & hints.keys()) > 2 * len(ours):
        return []
    return [(ours[name], theirs[name]) for name in sorted(ours, key=str) if ours[name] is not theirs[name]]


class Equalities:
    """Maps extents to simpler ones of the same value. `ages` numbers the measured sizes in the order of their birth."""

    def __init__(self) -> None:
        self._simpler: dict[Index, Index] = {}
        self.ages: dict[Var, int] = {}

    def copy(self) -> Equalities:
        copied = Equalities()
        copied._simpler, copied.ages = dict(self._simpler), self.ages
        return copied

    def _complexity(self, index: Index) -> tuple[int, int, int, str]:
        """What is known earlier is simpler, or a size could come to depend on itself."""
        age = max((self.ages.get(var, 0) for var in index.vars), default=0)
        return age, sum(1 for _ in index.atoms()), len(index.all_terms), index.key

    def add(self, a: Index, b: Index) -> Index:
        """Record that two resolved extents are equal, and return the one that stands for both."""
        kept, dropped = sorted((a, b), key=self._complexity)
        if dropped.value is None:
            self._simpler[dropped] = kept
        return kept

    def resolve(self, index: Index) -> Index:
        while self._simpler and index.value is None:
            simpler = self._simpler.get(index) or index.map_atoms(self._atom)
            if simpler is index:
                break
            index = simpler
        return index

    def _atom(self, atom: Atom) -> Index:
        if atom.index in self._simpler:
            return self._simpler[atom.index]
        return atom.build(self.resolve(atom.a), self.resolve(atom.b)) if isinstance(atom, Binary) else atom.index

    def apply(self, program: Program) -> Program:
        """With every extent resolved. What comes from the host keeps its own sizes, which the guards compare."""
        if not self._simpler:
            return program
        # A stage that no longer mentions a measured size may run before that size's guards, so it gets its own.
        measured = [guard for guard in program.guards if not guard.nonneg.vars.isdisjoint(self.ages)]
        respelt = [
            Guard(nonneg, guard.message, tuple(map(self.resolve, guard.shown)))
            for guard in measured
            if (nonneg := self.resolve(guard.nonneg)) is not guard.nonneg and not is_nonneg(nonneg)
        ]
        return _Respeller(self).program(replace(program, guards=(*program.guards, *respelt)))


class _Respeller(Rebuilder):
    def __init__(self, equalities: Equalities) -> None:
        super().__init__({})
        self._equalities = equalities

    def extent(self, index: Index) -> Index:
        return self._equalities.resolve(index)

    def mapper(self, axes: Mapping[Var, Index]) -> Mapper:
        return _Resolver(self._equalities, axes, self.read)


class _Resolver(Mapper):
    def __init__(self, equalities: Equalities, axes: Mapping[Var, Index], read: ReadRule) -> None:
        super().__init__(axes, read)
        self._equalities = equalities

    def index(self, index: Index) -> Index:
        return self._equalities.resolve(super().index(index))
