"""Spells indices and guards as statements of the native language."""

from collections.abc import Callable, Mapping

from einfuse._expr.guard import Guard
from einfuse._expr.index import Atom, Binary, FloorDiv, Index, Max, Min, Mod, Size
from einfuse._runtime.native.arithmetic import OVERFLOW
from einfuse._runtime.native.records import Status

# For operands that are sure to fit, and not negative; and for any.
_SPELLINGS: dict[type[Binary], tuple[str, str]] = {
    FloorDiv: ("{} // {}", "divide({}, {})"),
    Mod: ("{} % {}", "modulo({}, {})"),
    Min: ("min({}, {})", "least({}, {})"),
    Max: ("max({}, {})", "max({}, {})"),
}


class Arithmetic:
    """Appends statements to `lines`, and computes each value once, so no size may change during its life."""

    def __init__(self, lines: list[str], spell: Callable[[Size], str]) -> None:
        self._lines, self._spell = lines, spell
        self._names: dict[Index | Atom, str] = {}
        self._may_overflow: set[Index | Atom] = set()

    def __call__(self, node: Index | Atom) -> str:
        node = (node.atom or node) if isinstance(node, Index) else node
        if node not in self._names:
            if not -OVERFLOW < node.lo <= node.hi < OVERFLOW:
                self._may_overflow.add(node)
            self._names[node] = self._sum(node) if isinstance(node, Index) else self._atom(node)
        return self._names[node]

    def check(self, guard: Guard, statuses: Mapping[Guard, int]) -> None:
        value = self(guard.nonneg)
        self._lines.append(f"if {value} < 0: return {statuses[guard]}")
        if self._is_unsure(guard.nonneg):
            self._lines.append(f"if {value} == {OVERFLOW}: return {Status.BAD_SIZES:d}")

    def _is_unsure(self, node: Index | Atom) -> bool:
        return ((node.atom or node) if isinstance(node, Index) else node) in self._may_overflow

    def _let(self, text: str) -> str:
        self._lines.append(f"v{len(self._lines)} = {text}")
        return f"v{len(self._lines) - 1}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Size):
            return self._spell(atom)
        assert isinstance(atom, Binary)
        a, b = self(atom.a), self(atom.b)
        if self._is_unsure(atom.a) or self._is_unsure(atom.b):
            self._may_overflow.add(atom)
        is_plain = not self._is_unsure(atom) and (isinstance(atom, Min | Max) or (atom.a.lo >= 0 and atom.b.lo > 0))
        return self._let(_SPELLINGS[type(atom)][not is_plain].format(a, b))

    def _sum(self, index: Index) -> str:
        terms = [(list(map(self, atoms)), factor) for atoms, factor in index.all_terms]
        if any(self._is_unsure(atom) for atoms, _ in index.terms for atom in atoms):
            self._may_overflow.add(index)
        plus, times = ("plus({}, {})", "times({}, {})") if self._is_unsure(index) else ("{} + {}", "{} * {}")
        total = None
        for names, factor in terms:
            term, *others = names if factor == 1 and names else [*names, factor if abs(factor) < OVERFLOW else OVERFLOW]
            for other in others:
                term = times.format(term, other)
            total = self._let(str(term) if total is None else plus.format(total, term))
        return total or "0"
