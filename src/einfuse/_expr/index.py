"""Integer index algebra: polynomials over sizes and axes, with `//`, `%`, min and max.

An `Index` is an exact integer: it never wraps, `//` floors, and `%` takes the divisor's sign. Nodes are interned and
kept in a canonical form, so `a is b` (or `a == b`) tests equality of form.

Simplification and proofs assume that every axis is within its extent and that every divisor is positive, so
`n * m // n` is `m` and `i % n < n`. A divisor that is 0 at run time (an empty tensor's extent) counts as 1: nothing
traps and `[lo, hi]` still holds, but the value is otherwise unspecified.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from einfuse._expr.memo import intern, interned, remembered

LARGEST_SIZE = 1 << 47  # no address space holds a longer axis
_PROOF_DEPTH = 10
_LONGEST_KEY = 200


class Atom:
    """A factor that is not itself a sum or product. Subclasses are interned on their constructor's arguments."""

    __slots__ = ("__weakref__", "hi", "index", "key", "level", "lo", "lookups", "vars")

    lo: int
    hi: int
    key: str  # orders factors the same way in every process
    level: int  # above that of every atom that this one's bounds mention
    vars: frozenset[Var]
    lookups: frozenset[Atom]
    index: Index

    def __new__(cls, *fields: Any) -> Self:
        entry = interned.get(key := (cls, *fields))
        found: Self | None = entry() if entry else None
        if found is None:
            found = super().__new__(cls)
            found._define(*fields)
            if len(found.key) > _LONGEST_KEY:
                found.key = "#" + hashlib.sha1(found.key.encode()).hexdigest()
            found.index = Index._fresh((((found,), 1),), 0)
            intern(key, found)
        return found

    def _define(self, *fields: Any) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.key


class Var(Atom):
    """A variable: a size or an axis."""

    __slots__ = ("name",)
    name: str


class Size(Var):
    """`Size(name)`: a non-negative integer that is known at the call."""

    __slots__ = ()

    def _define(self, *fields: Any) -> None:
        (self.name,) = fields
        self.lo, self.hi, self.key, self.level = 0, LARGEST_SIZE, self.name, 0
        self.vars, self.lookups = frozenset([self]), frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.name,)


class Axis(Var):
    """`Axis(name, extent)`: runs over `range(extent)`. Axes with one name and extent are the same axis."""

    __slots__ = ("extent",)
    extent: Index

    def _define(self, *fields: Any) -> None:
        self.name, self.extent = fields
        self.lo, self.hi, self.level = 0, max(self.extent.hi - 1, 0), self.extent.level + 1
        self.key = f"{self.name}<{self.extent.key}"
        self.vars, self.lookups = frozenset([self]), frozenset()

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Axis, (self.name, self.extent)


class Binary(Atom):
    """An operation on two indices that polynomials cannot express. Build it with `//`, `%`, `minimum`, `maximum`."""

    __slots__ = ("a", "b")
    a: Index
    b: Index
    spelling: ClassVar[str]

    def _define(self, *fields: Any) -> None:
        a, b = self.a, self.b = fields
        self.lo, self.hi = self._range()
        self.key = f"{type(self).__name__}({a.key},{b.key})"
        self.level = max(a.level, b.level) + 1
        self.vars, self.lookups = a.vars | b.vars, a.lookups | b.lookups

    def _range(self) -> tuple[int, int]:
        raise NotImplementedError

    @staticmethod
    def build(a: Index, b: Index) -> Index:
        """This operation on other operands, simplified."""
        raise NotImplementedError

    @staticmethod
    def compute(a: int, b: int) -> int:
        """This operation on numbers."""
        raise NotImplementedError

    def __repr__(self) -> str:
        if self.spelling.isalpha():
            return f"{self.spelling}({self.a}, {self.b})"
        a, b = (str(side) if side.atom or side.value is not None else f"({side})" for side in (self.a, self.b))
        return f"({a} {self.spelling} {b})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.a, self.b)


class FloorDiv(Binary):
    __slots__ = ()
    spelling = "//"

    def _range(self) -> tuple[int, int]:
        corners = [a // max(b, 1) for a in (self.a.lo, self.a.hi) for b in (self.b.lo, self.b.hi)]
        return min(corners), max(corners)

    @staticmethod
    def build(a: Index, b: Index) -> Index:
        return _floor_divide(a, b)

    @staticmethod
    def compute(a: int, b: int) -> int:
        return a // max(b, 1)


class Mod(Binary):
    __slots__ = ()
    spelling = "%"

    def _range(self) -> tuple[int, int]:
        top = max(self.b.hi - 1, 0)
        return 0, min(top, self.a.hi) if self.a.lo >= 0 else top

    @staticmethod
    def build(a: Index, b: Index) -> Index:
        return _modulo(a, b)

    @staticmethod
    def compute(a: int, b: int) -> int:
        return a % max(b, 1)


class Min(Binary):
    __slots__ = ()
    spelling = "min"

    def _range(self) -> tuple[int, int]:
        return min(self.a.lo, self.b.lo), min(self.a.hi, self.b.hi)

    @staticmethod
    def build(a: Index, b: Index) -> Index:
        return minimum(a, b)

    @staticmethod
    def compute(a: int, b: int) -> int:
        return min(a, b)


class Max(Binary):
    __slots__ = ()
    spelling = "max"

    def _range(self) -> tuple[int, int]:
        return max(self.a.lo, self.b.lo), max(self.a.hi, self.b.hi)

    @staticmethod
    def build(a: Index, b: Index) -> Index:
        return maximum(a, b)

    @staticmethod
    def compute(a: int, b: int) -> int:
        return max(a, b)


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Index:
    """`offset + sum(coefficient * product(monomial))`, known to lie in `[lo, hi]`. Make one with `as_index`."""

    __slots__ = ("__weakref__", "_nonneg", "hi", "level", "lo", "lookups", "offset", "terms", "value", "vars")

    terms: Terms
    offset: int
    value: int | None  # set when this is a plain number
    lo: int
    hi: int
    level: int
    vars: frozenset[Var]
    lookups: frozenset[Atom]
    _nonneg: bool | None

    @staticmethod
    def _make(terms: Terms, offset: int) -> Index:
        entry = interned.get(key := (terms, offset))
        found: Index | None = entry() if entry else None
        if found is not None:
            return found
        if not offset and len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1:
            # The atom owns this index. As a key of the table it would keep itself, and any tensor it looks up, alive.
            return terms[0][0][0].index
        intern(key, made := Index._fresh(terms, offset))
        return made

    @staticmethod
    def _fresh(terms: Terms, offset: int) -> Index:
        made = Index()
        made.terms, made.offset, made.value, made._nonneg = terms, offset, None if terms else offset, None
        least = most = offset
        level, variables, lookups = 0, _NONE, _NONE
        for monomial, coefficient in terms:
            lo = hi = coefficient
            for atom in monomial:
                if atom.lo >= 0:
                    lo, hi = lo * (atom.lo if lo >= 0 else atom.hi), hi * (atom.hi if hi >= 0 else atom.lo)
                else:
                    corners = (lo * atom.lo, lo * atom.hi, hi * atom.lo, hi * atom.hi)
                    lo, hi = min(corners), max(corners)
                if atom.level > level:
                    level = atom.level
                variables = variables | atom.vars if variables else atom.vars
                if atom.lookups:
                    lookups |= atom.lookups
            least += lo
            most += hi
        made.lo, made.hi, made.level, made.vars, made.lookups = least, most, level, variables, lookups
        return made

    def _shifted(self, amount: int) -> Index:
        """Unrolling makes many of these, and they share nearly all that `_fresh` works out."""
        terms, offset = self.terms, self.offset + amount
        if not offset or not terms or (terms, offset) in interned:
            return Index._make(terms, offset)
        made = Index()
        made.terms, made.offset, made.value, made._nonneg = terms, offset, None, None
        made.lo, made.hi = self.lo + amount, self.hi + amount
        made.level, made.vars, made.lookups = self.level, self.vars, self.lookups
        intern((terms, offset), made)
        return made

    @staticmethod
    def from_terms(terms: Iterable[tuple[Monomial, int]], offset: int = 0) -> Index:
        """The sum of `terms`, whose monomials are each in canonical order but may repeat or be empty."""
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        offset += total.pop((), 0)
        kept = [term for term in total.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=_order)
        return Index._make(tuple(kept), offset)

    @property
    def all_terms(self) -> Terms:
        """The terms, with the offset as one more."""
        return (*self.terms, ((), self.offset)) if self.offset else self.terms

    @property
    def key(self) -> str:
        return "+".join("*".join([str(c), *(atom.key for atom in monomial)]) for monomial, c in self.all_terms)

    @property
    def atom(self) -> Atom | None:
        """The atom, when this index is exactly one."""
        if len(self.terms) == 1 and not self.offset:
            monomial, coefficient = self.terms[0]
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones included, outermost first."""
        for monomial, _ in self.terms:
            for atom in monomial:
                yield atom
                if isinstance(atom, Binary):
                    yield from atom.a.atoms()
                    yield from atom.b.atoms()

    def without(self, terms: Container[tuple[Monomial, int]]) -> Index:
        """This polynomial less some of its own terms."""
        return Index._make(tuple([term for term in self.terms if term not in terms]), self.offset)

    @remembered
    def separate(self, atom: Atom) -> tuple[Index, Index]:
        """`(c, rest)` with `self == c * atom + rest`. Either may still hold `atom` nested in another."""
        inside, outside = [], []
        for monomial, coefficient in self.terms:
            if atom in monomial:
                place = monomial.index(atom)
                inside.append((monomial[:place] + monomial[place + 1 :], coefficient))
            else:
                outside.append((monomial, coefficient))
        return Index.from_terms(inside), Index._make(tuple(outside), self.offset)

    @remembered
    def stride(self, var: Var) -> Index | None:
        """How much this index grows when `var` grows by one; None unless that is the same everywhere."""
        if var not in self.vars:
            return ZERO
        coefficient, rest = self.separate(var)
        return None if var in coefficient.vars or var in rest.vars else coefficient

    def is_contiguous_along(self, var: Var) -> bool:
        """Whether its `stride` is 1, found without making any index."""
        uses = [term for term in self.terms for atom in term[0] if var in atom.vars]
        return uses == [((var,), 1)]

    def map_atoms(self, replace: Callable[[Atom], Index]) -> Index:
        """This polynomial with each of its own atoms replaced."""
        if (only := self.atom) is not None:
            return replace(only)
        terms, offset = list[tuple[Monomial, int]](), self.offset
        for monomial, coefficient in self.terms:
            term = replace(monomial[0])
            for atom in monomial[1:]:
                term = term * replace(atom)
            terms += term.terms if coefficient == 1 else [(inner, factor * coefficient) for inner, factor in term.terms]
            offset += term.offset * coefficient
        return Index.from_terms(terms, offset)

    def substitute(self, values: Mapping[Any, Index]) -> Index:
        """Replace variables, all at once. For an index that holds lookups, use `Mapper.index`."""

        def replace(atom: Atom) -> Index:
            if isinstance(atom, Binary) and not atom.vars.isdisjoint(values):
                return atom.build(atom.a.substitute(values), atom.b.substitute(values))
            return values.get(atom, atom.index) if isinstance(atom, Var) else atom.index

        return self if self.vars.isdisjoint(values) else self.map_atoms(replace)

    def renamed(self, sizes: Mapping[Any, Index]) -> Index:
        """As `substitute`, for distinct sizes. That leaves nothing new to simplify, so no proof is tried again."""

        def replace(atom: Atom) -> Index:
            if not isinstance(atom, Binary):
                return sizes.get(atom, atom.index)
            a, b = atom.a.renamed(sizes), atom.b.renamed(sizes)
            return (type(atom)(b, a) if isinstance(atom, Min | Max) and b.key < a.key else type(atom)(a, b)).index

        return self if self.vars.isdisjoint(sizes) else self.map_atoms(replace)

    def evaluate(self, value_of: Callable[[Var], int]) -> int:
        """The number that this is when each variable has the given value."""
        total = self.offset
        for monomial, term in self.terms:
            for atom in monomial:
                if isinstance(atom, Binary):
                    term *= atom.compute(atom.a.evaluate(value_of), atom.b.evaluate(value_of))
                else:
                    assert isinstance(atom, Var)
                    term *= value_of(atom)
            total += term
        return total

    @remembered
    def __add__(self, other: IndexLike) -> Index:
        if isinstance(other, int):
            return self._shifted(other)
        if not other.terms or not self.terms:
            return self._shifted(other.offset) if self.terms else other._shifted(self.offset)
        return Index.from_terms(self.terms + other.terms, self.offset + other.offset)

    @remembered
    def __mul__(self, other: IndexLike) -> Index:
        if not isinstance(other, int):
            if self.value is not None:
                return other * self.value
            if other.value is None:
                return Index.from_terms(
                    (tuple(sorted(m + n, key=lambda atom: atom.key)), c * d)
                    for m, c in self.all_terms
                    for n, d in other.all_terms
                )
            other = other.value
        if other in (0, 1):
            return self if other else ZERO
        return Index._make(tuple([(m, c * other) for m, c in self.terms]), self.offset * other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: IndexLike) -> Index:
        return _floor_divide(self, as_index(other))

    def __mod__(self, other: IndexLike) -> Index:
        return _modulo(self, as_index(other))

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.all_terms:
            factors = [repr(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return "-" + text[3:] if text.startswith(" -") else text[3:] or "0"

    def __reduce__(self) -> tuple[Any, ...]:
        return Index._make, (self.terms, self.offset)


IndexLike = Index | int
_NONE: frozenset[Any] = frozenset()


def _order(term: tuple[Monomial, int]) -> list[str]:
    monomial = term[0]
    return [monomial[0].key] if len(monomial) == 1 else [atom.key for atom in monomial]


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else Index._make((), int(value))


ZERO, ONE = as_index(0), as_index(1)


def product(factors: Iterable[IndexLike]) -> Index:
    return math.prod(map(as_index, factors), start=ONE)


def ceil_div(a: IndexLike, b: IndexLike) -> Index:
    return (as_index(a) + b - 1) // b


def round_up(a: IndexLike, multiple: IndexLike) -> Index:
    return ceil_div(a, multiple) * multiple


def minimum(a: IndexLike, b: IndexLike) -> Index:
    return _extreme(Min, as_index(a), as_index(b), 1)


def maximum(a: IndexLike, b: IndexLike) -> Index:
    return _extreme(Max, as_index(a), as_index(b), -1)


@remembered
def _extreme(kind: type[Min | Max], a: Index, b: Index, sign: int) -> Index:
    gap = (b - a) * sign
    if is_nonneg(gap):
        return a
    if is_nonneg(-gap):
        return b
    return (kind(a, b) if a.key < b.key else kind(b, a)).index


def _quotient_and_rest(a: Index, b: Index) -> tuple[Index, Index]:
    """`(q, r)` with `a == q * b + r`, taking into `q` all that `b` plainly divides."""
    if b.value is not None:
        whole = [(m, c // b.value) for m, c in a.terms if c % b.value == 0]
        rest = [(m, c) for m, c in a.terms if c % b.value]
        return Index._make(tuple(whole), a.offset // b.value), Index._make(tuple(rest), a.offset % b.value)
    leading, scale = max(b.terms, key=lambda term: len(term[0]))
    quotient = ZERO
    for _ in range(4 * len(a.terms)):
        for monomial, coefficient in sorted(a.terms, key=lambda term: -len(term[0])):
            if coefficient % scale == 0 and all(monomial.count(x) >= leading.count(x) for x in leading):
                others = list(monomial)
                for atom in leading:
                    others.remove(atom)
                term = Index.from_terms([(tuple(others), coefficient // scale)])
                quotient, a = quotient + term, a - term * b
                break
        else:
            break
    return quotient, a


def _inner_factor(a: Index, b: Index) -> tuple[Index, Index, Index] | None:
    """`(g, q, r)` with `a == g * q + r` and `0 <= r < g`, for some proper factor `g` of `b`."""
    if len(b.all_terms) != 1:
        return None
    ((factors, scale),) = b.all_terms
    for monomial, coefficient in a.terms:
        common = Index.from_terms([(tuple(x for x in factors if x in monomial), math.gcd(coefficient, scale))])
        if common is not ONE and common is not b:
            quotient, rest = _quotient_and_rest(a, common)
            if is_within(rest, common):
                return common, quotient, rest
    return None


@remembered
def _floor_divide(a: Index, b: Index) -> Index:
    if b.hi <= 1:
        return a
    quotient, rest = _quotient_and_rest(recombine(a), b)
    if b.value is not None and rest.lo // b.value == rest.hi // b.value:
        return quotient + rest.lo // b.value
    if rest is ZERO or is_within(rest, b):
        return quotient
    if b.value is None and is_within(rest + b, b):
        return quotient - 1
    if isinstance(inner := rest.atom, FloorDiv) and inner.b.lo >= 0:
        return quotient + inner.a // (inner.b * b)
    if isinstance(inner, Mod):
        # `i % 12 // 4` -> `i // 4 % 3`: a digit of `i` has one form, which `recombine` can then put back.
        base, excess = _quotient_and_rest(inner.b, b)
        if excess is ZERO:
            return quotient + inner.a // b % base
    if factored := _inner_factor(rest, b):
        return quotient + factored[1] // (b // factored[0])
    return quotient + FloorDiv(rest, b).index


@remembered
def _modulo(a: Index, b: Index) -> Index:
    if b.hi <= 1:
        return ZERO
    _, rest = _quotient_and_rest(recombine(a), b)
    if b.value is not None and rest.lo // b.value == rest.hi // b.value:
        return rest - rest.lo // b.value * b.value
    if rest is ZERO or is_within(rest, b):
        return rest
    if b.value is None and is_within(rest + b, b):
        return rest + b
    if isinstance(inner := rest.atom, Mod) and _quotient_and_rest(inner.b, b)[1] is ZERO:
        return inner.a % b
    if factored := _inner_factor(rest, b):
        common, quotient, remainder = factored
        return quotient % (b // common) * common + remainder
    return Mod(rest, b).index


@remembered
def recombine(index: Index) -> Index:
    """`i // n * n + i % n` -> `i`: undo the splitting of an index, wherever that leaves fewer divisions."""

    def divisions(of: Index) -> int:
        return sum(isinstance(atom, FloorDiv | Mod) for atom in of.atoms())

    if len(index.terms) > 1:
        for monomial, _ in index.terms:
            for atom in monomial:
                if isinstance(atom, Mod):
                    coefficient, rest = index.separate(atom)
                    expanded = coefficient * (atom.a - atom.a // atom.b * atom.b) + rest
                    if divisions(expanded) < divisions(index):
                        return recombine(expanded)
    return index


def is_within(index: Index, extent: Index) -> bool:
    """Whether `0 <= index < extent` can be proved."""
    return is_nonneg(index) and is_nonneg(extent - 1 - index)


def is_nonneg(index: Index) -> bool:
    """Whether `index >= 0` can be proved. False means unknown."""
    if index._nonneg is None:
        index._nonneg = _prove(index, _PROOF_DEPTH)
    return index._nonneg


def _prove(index: Index, depth: int) -> bool:
    """Replace the most derived atom by the bound that makes `index` least, until its numeric range decides."""
    if index.lo >= 0:
        return True
    if index.hi < 0 or not depth or not index.level:
        return False
    atom = max((x for monomial, _ in index.terms for x in monomial), key=lambda x: x.level)
    coefficient, rest = index.separate(atom)
    if any(atom in monomial for monomial, _ in coefficient.terms):
        return False

    def holds(claim: Index) -> bool:
        return _prove(claim, depth - 1)

    def holds_at(bound: IndexLike) -> bool:
        return holds(coefficient * bound + rest)

    rising = holds(coefficient)
    if isinstance(atom, Min | Max):
        # The atom is one of its operands, and on the right side of both.
        either = rising if isinstance(atom, Max) else not rising and holds(-coefficient)
        return holds_at(atom.a) or holds_at(atom.b) if either else holds_at(atom.a) and holds_at(atom.b)
    if not rising and not holds(-coefficient):
        return False
    if isinstance(atom, FloorDiv) and atom.b.lo > 0:
        scaled = atom.a - atom.b + 1 if rising else atom.a
        if holds(coefficient * scaled + (rest + 1) * atom.b - 1):
            return True
    elif isinstance(atom, FloorDiv) and not rising and holds(atom.a):
        # The divisor may be 0, so only a numerator that then vanishes or cannot occur gives a bound.
        return holds(coefficient * atom.a + (rest + 1) * atom.b - 1) or holds_at(atom.a)
    if rising:
        return holds_at(atom.lo)
    if isinstance(atom, Mod):
        return holds_at(atom.b - 1) or (holds(atom.a) and holds_at(atom.a))
    extent: Index | None = getattr(atom, "extent", None)
    return holds_at(atom.hi if extent is None else extent - 1)
