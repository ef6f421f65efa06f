"""Extents that guards have made equal. Spelling them alike lets later passes see that loops can be shared."""

from collections.abc import Mapping, Sequence

from einfuse._expr.index import Atom, Axis, Binary, Index, Var
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Source
from einfuse._tensor.ir import Scatter, Stage, Tensor, ancestors


def _complexity(index: Index) -> tuple[int, int, str]:
    return sum(1 for _ in index.atoms()), len(index.all_terms), index.key


class Equalities:
    """Maps extents to simpler ones of the same value."""

    def __init__(self) -> None:
        self._simpler: dict[Index, Index] = {}

    def add(self, a: Index, b: Index) -> Index:
        """Record that two resolved extents are equal, and return the one that stands for both."""
        kept, dropped = sorted((a, b), key=_complexity)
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

    def apply(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """`roots`, rebuilt with every extent resolved. Inputs keep their own sizes, which the guards compare."""
        if not self._simpler:
            return list(roots)
        new: dict[Source, Tensor] = {}
        for old in ancestors(roots):
            new[old] = self._rebuilt(old, new) if isinstance(old, Stage | Scatter) else old
        return [new[root] for root in roots]

    def _rebuilt(self, old: Stage | Scatter, new: Mapping[Source, Tensor]) -> Tensor:
        before = old.all_axes if isinstance(old, Stage) else old.axes
        axes = [Axis(axis.name, self.resolve(axis.extent)) for axis in before]
        mapper = _Resolver(self, {a: b.index for a, b in zip(before, axes, strict=True)}, new)
        if isinstance(old, Stage):
            return Stage(old.name, axes[: old.rank], mapper.expr(old.body), axes[old.rank :], old.reducer, old.origins)
        position = [mapper.index(index) for index in old.position]
        return Scatter(old.name, new[old.base], axes, position, mapper.expr(old.value), old.reducer)


class _Resolver(Mapper):
    def __init__(self, equalities: Equalities, axes: Mapping[Var, Index], tensors: Mapping[Source, Tensor]) -> None:
        def read(source: Source, indices: tuple[Index, ...]) -> Expr:
            return tensors[source][indices]

        super().__init__(axes, read)
        self._equalities = equalities

    def index(self, index: Index) -> Index:
        return self._equalities.resolve(super().index(index))
