"""Makes every read of a tensor safe.

Each end of each subscript is a claim `index >= 0` under the conditions of the `When`s around it. The first of these
that can decide a claim does: a linear proof; its worst corner, which gives a `Guard` if that depends on sizes;
enumeration of the axes involved. A subscript that is still undecided becomes a `Lookup`, which the run checks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr.guard import Guard
from einfuse._expr.index import (
    ZERO,
    Atom,
    Axis,
    Binary,
    FloorDiv,
    Index,
    Max,
    Min,
    Mod,
    Monomial,
    Var,
    as_index,
    is_nonneg,
    is_within,
    maximum,
    minimum,
)
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, Lookup, NonNeg, Op, Read, When, postorder
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Scatter, Stage, Tensor, tensor_of

_MOST_CASES = 256
_MOST_INEQUALITIES = 200
_MOST_POINTS = 1 << 20

Case = tuple[Index, ...]  # holds if each of these is at least 0
Clause = tuple[Case, ...]  # holds if one of these does
Point = dict[Var, Index]


class OutOfRangeError(ProgramError):
    """`read` leaves its tensor. Front ends use the node to point at the text."""

    def __init__(self, message: str, read: Read) -> None:
        super().__init__(message)
        self.read = read


def check_reads(tensor: Tensor, axis_names: Mapping[Axis, str] | None = None) -> tuple[Tensor, list[Guard]]:
    """`tensor` with run-time checks where they are needed, and the guards on sizes under which its reads are in range.

    Raises `OutOfRangeError` for a read that is sure to leave its tensor. `axis_names` only affects messages.
    """
    if not isinstance(tensor, Stage | Scatter):
        return tensor, []
    axes = tensor.all_axes if isinstance(tensor, Stage) else tensor.axes
    names = {axis: (axis_names or {}).get(axis, axis.name) for axis in axes}
    guards: list[Guard] = []
    checker = _Checker(_Region(axes), names, guards)
    if isinstance(tensor, Stage):
        tensor = tensor.with_body(checker.expr(tensor.body))
    else:
        position, value = checker.read(Read(tensor.base, tensor.position)).indices, checker.expr(tensor.value)
        if (position, value) != (tensor.position, tensor.value):
            tensor = Scatter(tensor.name, tensor.base, axes, position, value, tensor.reducer)
    return tensor, list(dict.fromkeys(guards))


def is_in_range(tensor: Stage | Scatter, facts: Sequence[Index]) -> bool:
    """Whether linear reasoning shows that it is, given that each of the `facts` about sizes is at least 0."""
    axes = tensor.all_axes if isinstance(tensor, Stage) else tensor.axes
    pending: list[Sequence[Expr]] = [
        [tensor.body] if isinstance(tensor, Stage) else [Read(tensor.base, tensor.position), tensor.value]
    ]
    regions = [_Region(axes, tuple(((fact,),) for fact in facts))]
    while pending:
        region = regions.pop()
        for node in postorder(pending.pop(), lambda node: node.args[:1] if isinstance(node, When) else node.children()):
            if isinstance(node, When):
                pending += [node.args[1:2], node.args[2:]]
                regions += [region.where(node.args[0], truth) for truth in (True, False)]
            for index, extent in (
                zip(node.indices, tensor_of(node).shape, strict=True) if isinstance(node, Read) else ()
            ):
                if not (is_within(index, extent) or (region.implies(index) and region.implies(extent - 1 - index))):
                    return False
    return True


def divisors(index: Index) -> list[Index]:
    """The divisors in `index` that an empty tensor could make 0. Proofs about `index` hold only where none is."""
    found = (atom.b for atom in index.atoms() if isinstance(atom, FloorDiv | Mod) and atom.b.lo <= 0)
    return [divisor for divisor in found if not _axes_in(divisor)]


class _Checker(Mapper):
    """Checks the reads that are evaluated in `region`, and adds to `guards`."""

    def __init__(self, region: _Region, names: Mapping[Axis, str], guards: list[Guard]) -> None:
        super().__init__({})
        self.region, self.names, self.guards = region, names, guards

    def when(self, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        inside = _Checker(self.region.where(condition, True), self.names, self.guards)
        outside = _Checker(self.region.where(condition, False), self.names, self.guards)
        return build.when(condition, inside.expr(then), outside.expr(otherwise))

    def op(self, node: Op, args: list[Expr]) -> Expr:
        """`i >= 0 and max(i, 0) < 4` -> `i >= 0 and i < 4`."""
        last = args[-1]
        if node.name == "and" and isinstance(last, NonNeg) and not last.sources and _has_extremes(last.index):
            args = [args[0], build.nonneg(self.region.where(args[0], True).simplify(last.index))]
        return super().op(node, args)

    def read(self, node: Read) -> Expr:
        return Read(node.source, tuple(self._subscript(node, place) for place in range(len(node.indices))))

    def _subscript(self, read: Read, place: int) -> Index:
        tensor, region = tensor_of(read), self.region
        index, extent = region.simplify(self.index(read.indices[place])), tensor.shape[place]
        if isinstance(index.atom, Lookup) and index.atom.extent is extent:
            return index
        for divisor in divisors(index):
            if not region.implies(divisor - 1):
                message = f"{self._spell(read)} divides by {divisor}, which is 0"
                self.guards.append(Guard(region.unless_empty(divisor - 1), message))
        decided = True
        for claim in (index, extent - 1 - index):
            if region.implies(claim):
                continue
            if (corner := region.worst_corner(claim)) is not None:
                least = claim.substitute(corner)
                if region.implies(least):
                    continue
                if region.implies(-1 - least):
                    raise self._refusal(read, place, corner)
                message = f"{self._spell(read)} reaches index {{}} in dimension {place} of {tensor.name}, of size {{}}"
                self.guards.append(Guard(region.unless_empty(least), message, (index.substitute(corner), extent)))
                continue
            witness, certain = region.search(claim)
            if witness is not None and certain:
                raise self._refusal(read, place, witness)
            decided &= certain
        return index if decided else build.lookup(build.index_value(index), extent)

    def _refusal(self, read: Read, place: int, point: Point) -> OutOfRangeError:
        tensor, index = tensor_of(read), read.indices[place]
        values = ", ".join(f"{name}={point.get(axis, 0)}" for axis, name in self.names.items() if axis in index.vars)
        mend = []
        for dimension, (subscript, extent) in enumerate(zip(read.indices, tensor.shape, strict=True)):
            size = extent if extent.value is not None else f"{tensor.name}.val({dimension})"
            for claim, test in ((subscript, ">= 0"), (extent - 1 - subscript, f"< {size}")):
                if subscript.vars and not self.region.implies(claim):
                    mend.append(f"{self._show(subscript)} {test}")
        zero = {DType.FLOAT32: "0.0", DType.INT32: "0"}.get(tensor.dtype, f"const(0, `{tensor.dtype}`)")
        reached = index.substitute(dict.fromkeys(self.names, ZERO) | point)
        return OutOfRangeError(
            f"{self._spell(read)} is out of range: it reaches index {reached}{values and ' at '}{values} "
            f"in dimension {place} of {tensor.name}, whose size is {tensor.shape[place]}"
            + (f"; guard it with .when([{', '.join(mend)}], {zero})" if mend else ""),
            read,
        )

    def _spell(self, read: Read) -> str:
        return f"{read.source.name}[{', '.join(map(self._show, read.indices))}]"

    def _show(self, index: Index) -> str:
        return str(Mapper({axis: Axis(name, axis.extent).index for axis, name in self.names.items()}).index(index))


@dataclass(frozen=True)
class _Region:
    """The points of `axes` where all `clauses` hold. Unless `exact`, a condition on data may rule out more."""

    axes: tuple[Axis, ...]
    clauses: tuple[Clause, ...] = ()
    exact: bool = True

    def where(self, condition: Expr, truth: bool) -> _Region:
        clauses, exact, pending = list(self.clauses), self.exact, [(condition, truth)]
        while pending:
            node, wanted = pending.pop()
            if isinstance(node, Op) and node.name == "not":
                pending.append((node.args[0], not wanted))
            elif isinstance(node, Op) and node.name == ("and" if wanted else "or"):
                pending += [(arg, wanted) for arg in node.args]
            else:
                clause, whole = _as_clause(node, wanted, self._can_reason_from)
                exact &= whole
                if () not in clause:
                    clauses.append(clause)
        return _Region(self.axes, tuple(clauses), exact)

    def _can_reason_from(self, fact: Index) -> bool:
        return not fact.lookups and all(self.implies(divisor - 1) for divisor in divisors(fact))

    @cached_property
    def facts(self) -> list[Index]:
        """What holds whichever cases do."""
        return _tightest(fact for clause in self.clauses if len(clause) == 1 for fact in clause[0])

    def implies(self, claim: Index) -> bool:
        """Whether `claim >= 0` can be proved throughout."""
        if is_nonneg(claim) or any(is_nonneg(claim - fact) for fact in reversed(self.facts)):
            return True
        known = [-1 - claim, *self.facts, *_nonempty(self.axes)]
        choices = [clause for clause in self.clauses if len(clause) != 1 and _variables(clause) & claim.vars]
        for atom in dict.fromkeys(claim.atoms()):
            if isinstance(atom, Min | Max):
                sign = 1 if isinstance(atom, Min) else -1
                choices.append(tuple(((atom.index - side) * sign,) for side in (atom.a, atom.b)))
        while math.prod(map(len, choices)) > _MOST_CASES:
            del choices[0]
        return _contradictory(known) or (
            bool(choices) and all(_contradictory(itertools.chain(known, *pick)) for pick in itertools.product(*choices))
        )

    def simplify(self, index: Index) -> Index:
        """Drop each min and max that the conditions decide, which turns a truncating division into a plain one."""

        def decide(atom: Atom) -> Index:
            if not isinstance(atom, Binary):
                return atom.index
            a, b = self.simplify(atom.a), self.simplify(atom.b)
            if isinstance(atom, Min | Max):
                for low, high in ((a, b), (b, a)):
                    if self.implies(high - low):
                        return low if isinstance(atom, Min) else high
            return atom.build(a, b)

        return index.map_atoms(decide) if self.clauses and _has_extremes(index) else index

    @cached_property
    def _box(self) -> tuple[dict[Axis, tuple[Index, Index]], list[Index], bool]:
        """The first and last value of each axis, the facts about sizes alone, and whether those say everything."""
        ends = {axis: (ZERO, axis.extent - 1) for axis in self.axes}
        on_sizes, whole = [], self.exact and all(len(clause) == 1 for clause in self.clauses)
        for fact in self.facts:
            axes = _axes_in(fact)
            stride = fact.stride(axes[0]) if len(axes) == 1 else None
            if not axes:
                on_sizes.append(fact)
            elif stride is None or not stride.value:
                whole = False
            else:
                first, last = ends[axes[0]]
                limit = (fact - stride * axes[0].index) // abs(stride.value)
                ends[axes[0]] = (maximum(first, -limit), last) if stride.value > 0 else (first, minimum(last, limit))
        return ends, on_sizes, whole

    def unless_empty(self, claim: Index) -> Index:
        """An index over sizes that is at least 0 if `claim` is, or if the region has no points."""
        ends, on_sizes, _ = self._box
        needed = [last - first for first, last in ends.values()] + on_sizes
        return reduce(maximum, (-1 - fact for fact in needed if not is_nonneg(fact)), claim)

    def worst_corner(self, claim: Index) -> Point | None:
        """Where `claim` is least, if the region is a box and `claim` is monotonic along each of its axes."""
        ends, _, whole = self._box
        if not whole or claim.lookups:
            return None
        corner: Point = {}
        for axis in _axes_in(claim):
            step = claim.substitute({axis: axis.index + 1}) - claim
            if not (is_nonneg(step) or is_nonneg(-step)):
                return None
            corner[axis] = ends[axis][not is_nonneg(step)]
        return corner

    def search(self, claim: Index) -> tuple[Point | None, bool]:
        """A point where `claim` fails, if enumeration finds one, and whether that answer is certain."""
        variables, near, far = claim.vars, [], list(self.clauses)
        while linked := [clause for clause in far if _variables(clause) & variables]:
            near += linked
            far = [clause for clause in far if clause not in linked]
            variables = variables.union(*map(_variables, linked))
        witness, exhaustive = _find_point([((-1 - claim,),), *near])
        if witness is None:
            return None, exhaustive
        # The other conditions are about other axes, but could still hold nowhere.
        rest, exhaustive = _find_point(far)
        return (None, exhaustive) if rest is None else (witness, self.exact)


def _axes_in(index: Index) -> list[Axis]:
    return sorted((var for var in index.vars if isinstance(var, Axis)), key=lambda axis: axis.key)


def _variables(clause: Clause) -> frozenset[Var]:
    return frozenset(var for case in clause for fact in case for var in fact.vars)


def _has_extremes(index: Index) -> bool:
    return any(isinstance(atom, Min | Max) for atom in index.atoms())


def _as_clause(condition: Expr, truth: bool, usable: Callable[[Index], bool]) -> tuple[Clause, bool]:
    """A clause that holds wherever `condition` is `truth`, and whether it holds only there."""

    def operands(node: Expr) -> Sequence[Expr]:
        return node.args if isinstance(node, Op) and node.name in ("and", "or", "not") else ()

    unknown: tuple[Clause, bool] = ((),), False
    done: dict[tuple[Expr, bool], tuple[Clause, bool]] = {}
    for node, wanted in itertools.product(postorder([condition], operands), (False, True)):
        result = unknown
        if isinstance(node, NonNeg) and usable(node.index):
            result = ((node.index if wanted else -1 - node.index,),), True
        elif isinstance(node, Const):
            result = ((),) if node.value == wanted else (), True
        elif isinstance(node, Op) and node.name == "not":
            result = done[node.args[0], not wanted]
        elif isinstance(node, Op) and operands(node):
            (a, a_exact), (b, b_exact) = (done[arg, wanted] for arg in node.args)
            both = (node.name == "and") == wanted
            if (len(a) * len(b) if both else len(a) + len(b)) <= _MOST_CASES:
                result = tuple(x + y for x in a for y in b) if both else a + b, a_exact and b_exact
        done[node, wanted] = result
    return done[condition, truth]


def _tightest(facts: Iterable[Index]) -> list[Index]:
    """`2 * i - 3 >= 0, i >= 0` -> `i - 2 >= 0`: variables are integers."""
    offsets: dict[tuple[tuple[Monomial, int], ...], int] = {}
    for fact in facts:
        scale = math.gcd(*(coefficient for _, coefficient in fact.terms)) or 1
        terms, offset = tuple((monomial, c // scale) for monomial, c in fact.terms), fact.offset // scale
        offsets[terms] = min(offset, offsets.get(terms, offset))
    return [Index.from_terms(terms, offset) for terms, offset in offsets.items()]


def _nonempty(axes: Iterable[Axis]) -> Iterator[Index]:
    """What follows from each axis having a value."""
    for axis in axes:
        yield axis.extent - 1
        if len(axis.extent.all_terms) == 1:
            yield from (atom.index - 1 for atom in axis.extent.all_terms[0][0] if atom.lo == 0)


def _definition(atom: Atom) -> list[Index]:
    """Facts that tie an atom to what it is made of."""
    match atom:
        case Axis() | Lookup():
            return [atom.extent - 1 - atom.index]
        case Min():
            return [atom.a - atom.index, atom.b - atom.index]
        case Max():
            return [atom.index - atom.a, atom.index - atom.b]
        case FloorDiv() if atom.b.lo > 0:
            remainder = atom.a - atom.index * atom.b
            return [remainder, atom.b - 1 - remainder]
        case Mod() if atom.b.lo > 0:
            zero = atom.a - atom.a // atom.b * atom.b - atom.index
            return [zero, -zero, atom.b - 1 - atom.index]
    return []


def _contradictory(facts: Iterable[Index]) -> bool:
    """Whether Fourier-Motzkin elimination, with each monomial as an unknown, shows that `facts` cannot all hold."""
    rows, seen = list(facts), set()
    for row in rows:  # grows as definitions bring in more atoms
        for monomial, _ in row.terms:
            if monomial not in seen:
                seen.add(monomial)
                unknown = Index.from_terms([(monomial, 1)])
                rows += [unknown - unknown.lo, unknown.hi - unknown]
                rows += [fact for atom in monomial for fact in _definition(atom)]
    while len(rows := _tightest(rows)) <= _MOST_INEQUALITIES:
        if any(is_nonneg(-1 - row) for row in rows):
            return True
        uses: dict[Monomial, tuple[dict[Index, int], dict[Index, int]]] = {}
        for row in rows:
            for monomial, coefficient in row.terms:
                uses.setdefault(monomial, ({}, {}))[coefficient < 0][row] = abs(coefficient)
        if not uses:
            break
        lower, upper = min(uses.values(), key=lambda sides: len(sides[0]) * len(sides[1]))
        rows = [row for row in rows if row not in lower and row not in upper]
        rows += [low * b + high * a for low, a in lower.items() for high, b in upper.items()]
    return False


def _find_point(clauses: Sequence[Clause]) -> tuple[Point | None, bool]:
    """A point where all `clauses` hold, and whether every point was tried. Of a large space, only the edges are."""
    facts = [fact for clause in clauses for case in clause for fact in case]
    variables = sorted({var for fact in facts for var in fact.vars}, key=lambda var: var.key)
    extents = {var: var.extent.value for var in variables if isinstance(var, Axis) and var.extent.value is not None}
    if len(extents) < len(variables) or any(fact.lookups or max(-fact.lo, fact.hi) >= 2**63 for fact in facts):
        return None, False
    counts = dict(extents)
    while math.prod(counts.values()) > _MOST_POINTS:
        counts[max(counts, key=counts.__getitem__)] //= 2
    steps = [Axis(axis.name, as_index(count)) for axis, count in counts.items()]
    samples: Point = {}
    for step, (axis, count) in zip(steps, counts.items(), strict=True):
        samples[axis] = step.index + step.index // ((count + 1) // 2) * (extents[axis] - count)

    def holds(clause: Clause) -> Expr:
        cases = (build.all_of(build.nonneg(fact.substitute(samples)) for fact in case) for case in clause)
        return build.apply("not", build.all_of(build.apply("not", case) for case in cases))

    found = evaluate(Stage("found", steps, build.all_of(map(holds, clauses))), {}, {})
    if not found.any():
        return None, counts == extents
    place = np.unravel_index(found.argmax(), found.shape)
    first: Point = {step: as_index(int(value)) for step, value in zip(steps, place, strict=True)}
    return {axis: sample.substitute(first) for axis, sample in samples.items()}, True
