"""Indices as 64-bit arithmetic, and as 32-bit where their range allows a cheaper instruction."""

from collections import defaultdict
from collections.abc import Callable

from einfuse._backends.cpu.emit.memory import offset_pointer
from einfuse._backends.cpu.emit.text import Text, Value, constant, constant_vector
from einfuse._expr.index import Atom, Binary, FloorDiv, Index, Max, Min, Monomial, Terms, Var
from einfuse._expr.scalar import Expr, Lookup
from einfuse._loops.ir import Lane

_NARROW = 1 << 30


def varying_part(index: Index) -> Index:
    """The terms that differ from lane to lane."""
    return Index.from_terms(
        term for term in index.terms if any(isinstance(var, Lane) for atom in term[0] for var in atom.vars)
    )


class Indices:
    """`looked_up` gives the value of an expression inside an index."""

    def __init__(self, text: Text, looked_up: Callable[[Expr], Value]) -> None:
        self.text, self.looked_up = text, looked_up
        self.vars: dict[Var, Value] = {}

    def value(self, index: Index) -> Value:
        terms = [self._term(monomial, coefficient) for monomial, coefficient in index.terms]
        return self._sum([*terms, _wrapped(index.offset)] if index.offset or not terms else terms)

    def offsets(self, index: Index, width: int) -> Value:
        """For a gather or a scatter."""
        offsets = self.text.splat(self.value(index), width)
        return self.text.convert("trunc", offsets, "i32") if index.lo >= -_NARROW and index.hi <= _NARROW else offsets

    def nonneg(self, index: Index) -> Value:
        text, varying = self.text, varying_part(index)
        if not varying.terms or varying.lo < -_NARROW // 64 or varying.hi > _NARROW // 64:
            return text.binary("icmp sge", self.value(index), constant(0, "i64"))
        bound = self.value(varying - index)
        for name, limit in (("smax", -_NARROW), ("smin", _NARROW)):
            bound = text.intrinsic(name, bound, constant(limit, "i64"))
        return text.binary("icmp sge", *(text.convert("trunc", side, "i32") for side in (self.value(varying), bound)))

    def advanced(self, pointer: Value, element: str, terms: Terms) -> Value:
        """One step for each loop level, so that all but the last lie outside the innermost loop."""
        levels: dict[int, list[Value]] = defaultdict(list)
        for monomial, coefficient in terms:
            term = self._term(monomial, coefficient)
            levels[term.level].append(term)
        for level in sorted(levels):
            pointer = offset_pointer(self.text, pointer, element, self._sum(levels[level]))
            if pointer.level < self.text.level:
                # Were LLVM to see through it, it would move the arithmetic back into the loop.
                pointer = self.text.pure(f"freeze {pointer}", "ptr", pointer.width, pointer)
        return pointer

    def _sum(self, terms: list[Value]) -> Value:
        total, *rest = sorted(terms, key=lambda term: (term.width, term.level))
        for term in rest:
            total = self.text.binary("add", term, total)
        return total

    def _term(self, monomial: Monomial, coefficient: int) -> Value:
        factors = [self._atom(atom) for atom in monomial]
        total, *rest = sorted(factors, key=lambda factor: (factor.width, factor.level))
        for factor in [_wrapped(coefficient)] * (coefficient != 1) + rest:
            total = self.text.binary("mul", total, factor)
        return total

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Lane):
            return constant_vector(list(range(atom.width)), "i64")
        if isinstance(atom, Var):
            return self.vars[atom]
        if isinstance(atom, Lookup):
            return self.looked_up(atom.value)
        assert isinstance(atom, Binary)
        if atom.lookups:
            return self._binary(atom)
        return self.text.cache.get(atom) or self.text.remember(atom, self._binary(atom))

    def _binary(self, atom: Binary) -> Value:
        text, a, b = self.text, self.value(atom.a), self.value(atom.b)
        if isinstance(atom, Min | Max):
            return text.intrinsic("smin" if isinstance(atom, Min) else "smax", a, b)
        if atom.b.value is None:
            b = text.intrinsic("smax", b, constant(1, "i64"))
        if atom.a.lo >= 0:
            opcode = "udiv" if isinstance(atom, FloorDiv) else "urem"
            if max(atom.a.hi, atom.b.hi) >= _NARROW:
                return text.binary(opcode, a, b)
            narrow_a = text.convert("trunc", a, "i32")
            narrow_b = text.intrinsic("umax", text.convert("trunc", b, "i32"), constant(1, "i32"))
            divisor = narrow_b if atom.b.value is None else constant(atom.b.value, "i32")
            return text.convert("zext", text.binary(opcode, narrow_a, divisor), "i64")
        # floor(a / b) is ~(~a / b) for a negative a.
        sign = text.binary("ashr", a, constant(63, "i64"))
        quotient = text.binary("xor", text.binary("udiv", text.binary("xor", a, sign), b), sign)
        return quotient if isinstance(atom, FloorDiv) else text.binary("sub", a, text.binary("mul", quotient, b))


def _wrapped(number: int) -> Value:
    return constant((number + 2**63) % 2**64 - 2**63, "i64")
