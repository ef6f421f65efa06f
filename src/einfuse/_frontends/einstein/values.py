"""Typed values, and the language's operators on them.

Arithmetic on axes is carried twice: as an exact `Index`, for subscripts and comparisons, and as an expression in
int32 or int64, which wraps. Truth values stay bool until they are used as numbers.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._base.errors import ProgramError
from einfuse._expr import build
from einfuse._expr import index as ix
from einfuse._expr.index import Index, as_index
from einfuse._expr.scalar import Const, Expr, Read
from einfuse._tensor.bounds import divisors
from einfuse._tensor.ir import Tensor

_RANKING = tuple(map(DType, ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8"]))
_INDEX_TYPES = (DType.INT32, DType.INT64)
_WRAPPING = ("add", "sub", "mul")  # wrapping before these is the same as wrapping after
_LARGEST_FACTOR = 1 << 16  # sizes scaled by more than this are being hashed, not used as a position
_MOST_ATOMS = 200
_HIGHEST_LEVEL = 16

# Passes recurse through choices and subscripts from data, the latter with more frames.
_DEEPEST = 200
_LOOKUP_DEPTH = 4


@dataclass(frozen=True)
class Value:
    """`index` is the value without wrapping, if that is an index. `risky` says that a read in it may need a guard.

    `digits` is a float literal as it was written, for use beside a float64.
    """

    expr: Expr
    index: Index | None = None
    risky: bool = False
    depth: int = 0
    digits: Expr | None = None

    @property
    def dtype(self) -> DType:
        return DType.INT8 if self.expr.dtype is DType.BOOL else self.expr.dtype

    @property
    def position(self) -> Index | None:
        """`index`, unless it may really wrap. Sizes alone are not taken to make it."""
        index = self.index
        return index if index is not None and (_fits(index, self.dtype) or _is_modest(index, self.dtype)) else None

    def to(self, dtype: DType) -> Expr:
        if dtype is DType.FLOAT64 and self.digits is not None:
            return self.digits
        return build.cast(self.expr, dtype)

    def truth(self) -> Expr:
        if (position := self.position) is not None:
            return build.apply("not", build.equal(position, 0))
        return self.to(DType.BOOL)


def derive(expr: Expr, *operands: Value, index: Index | None = None, risky: bool = False, depth: int = 0) -> Value:
    """The value of an expression that was made from `operands`."""
    depth += max((operand.depth for operand in operands), default=0)
    own = build.to_index(expr) if expr.dtype in _INDEX_TYPES else None
    if depth > _DEEPEST or (own is not None and _is_unwieldy(own)):
        raise ProgramError("this is nested too deeply; split it into several statements")
    if index is None or isinstance(expr, Const):
        index = own
    return Value(expr, index, risky or any(operand.risky for operand in operands), depth)


def from_index(index: Index, dtype: DType = DType.INT32) -> Value:
    return Value(build.cast(build.index_value(index), dtype), index)


def whole_number(index: Index) -> Value:
    return from_index(index) if index.value is None else literal(index.value)


def literal(number: int | float, dtype: DType | None = None) -> Value:
    """An integer that int32 cannot hold is an int64, so that no digit is lost before a cast."""
    if dtype is None and isinstance(number, int):
        dtype = DType.INT32 if _fits(as_index(number), DType.INT32) else DType.INT64
    if dtype is None:
        return plain_float(build.const(number, DType.FLOAT64))
    if not dtype.is_float and not dtype.lowest - 1 < number < dtype.highest + 1:
        raise ProgramError(f"{number} does not fit {dtype}")
    return derive(build.const(float(number) if dtype.is_float else int(number), dtype))


def plain_float(digits: Expr) -> Value:
    return Value(build.cast(digits, DType.FLOAT32), digits=digits)


def _fits(index: Index, dtype: DType) -> bool:
    return dtype.lowest <= index.lo and index.hi <= dtype.highest


def _is_modest(index: Index, dtype: DType) -> bool:
    def small(atom: ix.Atom) -> Index:
        return as_index(1 if not _fits(atom.index, DType.INT32) else max(-atom.lo, atom.hi))

    growing = [term for term in index.terms if any(not _fits(atom.index, DType.INT32) for atom in term[0])]
    factor = sum(abs(Index.from_terms([term]).map_atoms(small).offset) for term in growing)
    return factor <= _LARGEST_FACTOR and _fits(index - Index.from_terms(growing), dtype)


def _is_unwieldy(index: Index) -> bool:
    return index.level > _HIGHEST_LEVEL or any(itertools.islice(index.atoms(), _MOST_ATOMS, None))


def _is_plain(value: Value) -> bool:
    """Whether the value is its index, wrapped once at the end."""
    return value.index is not None and value.expr is from_index(value.index, value.dtype).expr


def promoted(a: Value, b: Value) -> DType:
    """The type of `a + b`."""
    if a.dtype.is_half and b.dtype.is_half and a.dtype is not b.dtype:
        return DType.FLOAT32
    return next((dtype for dtype in _RANKING if dtype in (a.dtype, b.dtype)), a.dtype)


def common(a: Value, b: Value) -> DType:
    """The type in which to compare: one that holds both, but any float before an integer."""
    for x, y in ((a, b), (b, a)):
        if isinstance(y.expr, Const) and x.dtype.is_float >= y.dtype.is_float:
            # Widening for the sake of a literal that the narrow type holds would only halve the vectors.
            narrowed = y.to(x.dtype)
            if isinstance(narrowed, Const) and narrowed.value == y.expr.value and x.dtype.bits <= y.dtype.bits:
                return x.dtype
    if a.dtype.is_float or b.dtype.is_float:
        return promoted(a, b)
    wide = DType.of(np.promote_types(a.dtype.numpy, b.dtype.numpy))
    return wide if wide.is_integer else DType.UINT64


def cast(value: Value, dtype: DType) -> Value:
    if dtype is value.dtype:
        return value
    index = value.position if dtype in _INDEX_TYPES else None
    return derive(value.to(dtype), value, index=index)


def arithmetic(name: str, a: Value, b: Value, dtype: DType) -> Value:
    """The scalar operator `name`, computed in `dtype`."""
    a, b = cast(a, dtype), cast(b, dtype)
    x, y = (a.index, b.index) if name in _WRAPPING else (a.position, b.position)
    index = None if x is None or y is None else _on_indices(name, x, y)
    if x is None or y is None or index is None or _is_unwieldy(index):
        return derive(build.apply(name, a.to(dtype), b.to(dtype)), a, b)
    if _is_plain(a) and _is_plain(b) and (name in _WRAPPING or (_fits(x, dtype) and _fits(y, dtype))):
        return from_index(index, dtype)
    return derive(build.apply(name, a.expr, b.expr), a, b, index=index)


def _on_indices(name: str, a: Index, b: Index) -> Index | None:
    # A divisor made of sizes is taken as positive; where it matters, the check of reads guards that.
    positive = b.lo > 0 or (b.lo == 0 < b.hi and all(isinstance(var, ix.Size) for var in b.vars))
    match name:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "mul" if len(a.terms) * len(b.terms) <= _MOST_ATOMS:
            return a * b
        case "min":
            return ix.minimum(a, b)
        case "max":
            return ix.maximum(a, b)
        case "mod" if positive:
            return a % b
        case "div" if positive:
            return a // b if ix.is_nonneg(a) else ix.maximum(a, 0) // b - ix.maximum(-a, 0) // b
        case "shl" if b.value is not None and 0 <= b.value < 31:
            return a * (1 << b.value)
        case "shr" if b.value is not None and 0 <= b.value < 31:
            return a // (1 << b.value)
    return None


def keeping_left(name: str, a: Value, b: Value) -> Value:
    """An operator whose result has the type of `a`, though `b` may need a wider one."""
    return cast(arithmetic(name, a, b, common(a, b)), a.dtype)


def compare(name: str, a: Value, b: Value) -> Value:
    """`name` is one of `lt`, `le`, `eq` and `ne`."""
    x, y = a.position, b.position
    if x is None or y is None:
        dtype = common(a, b)
        expr = build.apply(name, a.to(dtype), b.to(dtype))
        for signed in (a, b):
            if dtype is DType.UINT64 and signed.dtype.is_signed:
                below = name == "ne" or (name != "eq" and signed is a)
                expr = build.select(build.apply("lt", signed.to(DType.INT64), 0), build.const(below, DType.BOOL), expr)
    elif name in ("lt", "le"):
        expr = build.less(x, y + int(name == "le"))
    else:
        expr = build.equal(x, y) if name == "eq" else build.apply("not", build.equal(x, y))
    return derive(expr, a, b)


def logical(name: str, *operands: Value) -> Value:
    return derive(build.apply(name, *(operand.truth() for operand in operands)), *operands)


def choose(condition: Value, then: Value, otherwise: Value) -> Value:
    """Evaluating both sides needs no branch, so only a side that may need the guard makes the choice lazy."""
    dtype = then.dtype
    if otherwise.dtype is not dtype:
        raise ProgramError(
            f"both sides of .when must have one type, but they are {dtype} and {otherwise.dtype}; "
            f"cast one, or write a literal as const(0, `{dtype}`)"
        )
    if then.expr.dtype is otherwise.expr.dtype:
        dtype = then.expr.dtype
    make = build.when if then.risky or otherwise.risky else build.select
    return derive(make(condition.truth(), then.to(dtype), otherwise.to(dtype)), condition, then, otherwise, depth=1)


def read(tensor: Tensor, subscripts: Sequence[Value]) -> Value:
    position, risky = [], False
    for subscript, extent in zip(subscripts, tensor.shape, strict=True):
        index = build.lookup(subscript.expr, extent) if subscript.index is None else subscript.index
        risky |= bool(index.lookups or divisors(index)) or not ix.is_within(index, extent)
        position.append(index)
    depth = _LOOKUP_DEPTH * any(index.lookups for index in position)
    return derive(Read(tensor, tuple(position)), *subscripts, risky=risky, depth=depth)
