"""Constructors of scalar expressions. They check types and simplify, keeping NaN, infinities and the sign of zero.

int64 arithmetic on indices stays an `Index`, which is how arithmetic on shapes and ranges turns into addresses.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from einfuse._base.dtypes import DType, Number
from einfuse._base.errors import ProgramError
from einfuse._expr import index as ix
from einfuse._expr.index import Index, IndexLike, as_index, is_nonneg
from einfuse._expr.operators import OPERATORS
from einfuse._expr.scalar import Const, Expr, IndexValue, Lookup, NonNeg, Op, When

Operand = Expr | Number
_LARGEST_EXPANDED_POWER = 16
MARKERS = ("wanted", "skippable")


def const(value: Number | np.generic, dtype: DType) -> Const:
    return (
        _const(value, dtype, value == 0 and math.copysign(1, value))
        if type(value) in (int, float)
        else _converted(value, dtype)
    )


@functools.lru_cache(1024, typed=True)
def _const(value: Number, dtype: DType, sign: float) -> Const:
    """`sign` tells the two zeros apart."""
    return _converted(value, dtype)


def _converted(value: Number | np.generic, dtype: DType) -> Const:
    with np.errstate(all="ignore"):
        return Const(np.asarray(value).astype(dtype.numpy).tobytes(), dtype)


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def index_value(index: IndexLike) -> Expr:
    """An index as an int64 value."""
    index = as_index(index)
    return IndexValue(index) if index.value is None else const(np.uint64(index.value % 2**64), DType.INT64)


def to_index(expr: Expr) -> Index | None:
    """The index that an integer expression equals, if it is one."""
    if isinstance(expr, IndexValue):
        return expr.index
    return as_index(int(expr.value)) if isinstance(expr, Const) and expr.dtype.is_integer else None


def lookup(value: Expr, extent: Index) -> Index:
    """An integer as a subscript of an axis of `extent`. Unless it is proved in range, the run checks it."""
    value = cast(value, DType.INT64)
    index = to_index(value)
    return index if index is not None and ix.is_within(index, extent) else Lookup(value, extent).index


def nonneg(index: Index) -> Expr:
    """Whether `index >= 0`."""
    if is_nonneg(index):
        return TRUE
    return FALSE if is_nonneg(-1 - index) else NonNeg(index)


def less(a: IndexLike, b: IndexLike) -> Expr:
    """Whether `a < b`, for indices."""
    return nonneg(as_index(b) - a - 1)


def within(index: Index, extent: IndexLike) -> Expr:
    """Whether `0 <= index < extent`."""
    return apply("and", nonneg(index), less(index, extent))


def equal(a: IndexLike, b: IndexLike) -> Expr:
    """Whether `a == b`, for indices."""
    return within(as_index(a) - b, 1)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def conjuncts(condition: Expr) -> list[Index]:
    """Indices that are not negative wherever the condition holds."""
    if isinstance(condition, Op) and condition.name == "and":
        return [claim for arg in condition.args for claim in conjuncts(arg)]
    return [condition.index] if isinstance(condition, NonNeg) and not condition.index.lookups else []


def cast(value: Expr, dtype: DType) -> Expr:
    """A C conversion; to bool, whether the value is not zero."""
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        return const(value.dtype.numpy.type(value.value), dtype)
    if isinstance(value, Op) and value.name == "cast":
        (inner,) = value.args
        index = to_index(inner)
        if index is not None and value.dtype.is_integer:
            lossless = value.dtype.lowest <= index.lo and index.hi <= value.dtype.highest
        else:
            both_kinds = inner.dtype.is_integer and value.dtype.is_float
            lossless = not both_kinds and np.can_cast(inner.dtype.numpy, value.dtype.numpy)
        if lossless:
            return cast(inner, dtype)
    if value.dtype.is_integer and value.dtype.bits < min(dtype.bits, 32) and (wide := _requantized(value)):
        return cast(wide, dtype)
    return Op("cast", (value,), dtype)


def _whole_range(value: Expr, depth: int = 6) -> tuple[float, float] | None:
    """The bounds of a float that is sure to be a whole number, unless it is NaN."""
    if isinstance(value, Const):
        return (value.value, value.value) if float(value.value).is_integer() else None
    if not isinstance(value, Op) or not depth:
        return None
    if value.name == "round" or (value.name == "cast" and value.args[0].dtype.is_integer):
        return -math.inf, math.inf
    if value.name in ("add", "min", "max") and (a := _whole_range(value.args[0], depth - 1)):
        if (b := _whole_range(value.args[1], depth - 1)) and value.name != "add":
            low, high = map(min if value.name == "min" else max, a, b)
            return low, high
        return b and (-math.inf, math.inf)
    return None


def _requantized(value: Expr) -> Expr | None:
    """A narrow integer that was just made from a float, less any constant, in int32: that needs no packing."""
    match value:
        case Op(name="sub", args=(first, Const(value=shift))):
            pass
        case _:
            first, shift = value, 0
    if not (isinstance(first, Op) and first.name == "cast"):
        return None
    (source,) = first.args
    if source.dtype is DType.INT32 and isinstance(source, Op) and source.name == "cast":
        (source,) = source.args
    bounds = _whole_range(source) if source.dtype is DType.FLOAT32 else None
    if bounds and all(value.dtype.lowest <= x <= value.dtype.highest for end in bounds for x in (end, end - shift)):
        return apply("sub", cast(source, DType.INT32), shift)
    return None


def widened(term: Expr) -> Expr:
    """A half-precision term as it is added up: in float32."""
    if isinstance(term, Op) and term.name in MARKERS:
        return rebuild(term, [term.args[0], widened(term.args[1])])
    if isinstance(term, Op) and term.name == "mul":
        return apply("mul", *(cast(factor, DType.FLOAT32) for factor in term.args))
    return cast(term, DType.FLOAT32)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same width."""
    return Const(value.bits, dtype) if isinstance(value, Const) else Op("bitcast", (value,), dtype)


def word(*parts: Expr) -> Expr:
    """Two 16-bit or four 8-bit numbers as an int32, the first in the lowest bits."""
    return Op("word", parts, DType.INT32)


def wanted(condition: Expr, value: Expr) -> Expr:
    """Marks a stage's whole body: an element is unspecified where the condition, which has no reduction axis, fails."""
    return value if isinstance(condition, Const) else Op("wanted", (condition, value), value.dtype)


def skippable(condition: Expr, term: Expr) -> Expr:
    """Marks a reduction's whole body: terms may be left out where the condition, which is on indices, fails."""
    return term if isinstance(condition, Const) else Op("skippable", (condition, term), term.dtype)


def marked(body: Expr, marker: str) -> Expr:
    """The condition of one of the `MARKERS` at the root of a body; true if it has none."""
    while isinstance(body, Op) and body.name in MARKERS:
        if body.name == marker:
            return body.args[0]
        body = body.args[1]
    return TRUE


def unmarked(body: Expr) -> Expr:
    """The value of a body. Ignoring a marker is always correct."""
    return unmarked(body.args[1]) if isinstance(body, Op) and body.name in MARKERS else body


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """`then` where the condition holds, else `otherwise`. Both sides are evaluated."""
    return _choose(condition, then, otherwise, lambda *args: Op("select", args, args[1].dtype))


def switch(index: Index, choices: Sequence[Expr]) -> Expr:
    chosen = choices[-1]
    for place in reversed(range(len(choices) - 1)):
        chosen = select(less(index, place + 1), choices[place], chosen)
    return chosen


def when(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Like `select`, but the other side is not evaluated: use it where a read is in range only on one side."""
    return _choose(condition, then, otherwise, When)


def _choose(condition: Expr, then: Operand, otherwise: Operand, make: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
    a, b = _same_type("a choice", (then, otherwise))
    if condition.dtype is not DType.BOOL:
        raise ProgramError(f"a condition must be bool, not {condition.dtype}")
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    return make(condition, a, b)


def _same_type(user: str, operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    first, last = operands[0], operands[-1]
    if len(operands) < 3 and isinstance(first, Expr) and isinstance(last, Expr) and first.dtype is last.dtype:
        return (first, last)[: len(operands)]
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    args = tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands])
    for arg in args:
        if arg.dtype is not dtype:
            raise ProgramError(f"{user} needs operands of one type, but got {dtype} and {arg.dtype}")
    return args


def apply(name: str, *operands: Operand) -> Expr:
    """One of `OPERATORS` on operands of one type. A plain number takes the type of the others."""
    operator, args = OPERATORS[name], _same_type(name, operands)
    dtype = args[0].dtype
    if dtype.kind not in operator.kinds or len(args) != operator.arity:
        raise ProgramError(f"{name} is not defined on {len(args)} operand(s) of type {dtype}")
    result = operator.result or dtype
    if type(args[0]) is Const and len(constants := [arg for arg in args if isinstance(arg, Const)]) == len(args):
        with np.errstate(all="ignore"):
            return const(operator.compute(*(np.asarray(arg.value, dtype.numpy) for arg in constants)), result)
    if dtype is DType.BOOL:
        simpler = _simplify_logic(name, args)
    elif dtype.is_float:
        simpler = _simplify_float(name, args)
    else:
        simpler = _simplify_index(name, args) or _simplify_integer(name, args)
    return simpler or Op(name, args, result)


def _simplify_logic(name: str, args: tuple[Expr, ...]) -> Expr | None:
    if name == "not":
        (arg,) = args
        if isinstance(arg, NonNeg):
            return NonNeg(-1 - arg.index)
        return arg.args[0] if isinstance(arg, Op) and arg.name == "not" else None
    if name in ("and", "or"):
        neutral = TRUE if name == "and" else FALSE
        for a, b in (args, args[::-1]):
            if isinstance(a, Const) or a is b:
                return b if a is neutral else a
    return None


def _simplify_index(name: str, args: tuple[Expr, ...]) -> Expr | None:
    indices = [index for index in map(to_index, args) if index is not None]
    if len(indices) != len(args):
        return None
    a, b = indices[0], indices[-1]
    # These commute with wrapping, so they hold however large the index gets.
    match name:
        case "add":
            return index_value(a + b)
        case "sub":
            return index_value(a - b)
        case "mul" if len(a.terms) * len(b.terms) < 64:
            return index_value(a * b)
        case "neg":
            return index_value(-a)
    if not (_cannot_wrap(a) and _cannot_wrap(b)):
        return None
    # A divisor made of sizes is taken as positive: it is 0 only for an empty tensor.
    positive = b.lo > 0 or (b.lo == 0 and b.value is None and all(isinstance(var, ix.Size) for var in b.vars))
    match name:
        case "lt" | "le":
            return less(a, b + (name == "le"))
        case "eq":
            return equal(a, b)
        case "ne":
            return apply("not", equal(a, b))
        case "min":
            return index_value(ix.minimum(a, b))
        case "max" | "max_any":
            return index_value(ix.maximum(a, b))
        case "abs":
            return index_value(ix.maximum(a, -a))
        case "div" if positive:
            return index_value(a // b if is_nonneg(a) else ix.maximum(a, 0) // b - ix.maximum(-a, 0) // b)
        case "mod" | "rem" if positive and (name == "mod" or is_nonneg(a)):
            return index_value(a % b)
    return None


def _cannot_wrap(index: Index) -> bool:
    """True if the range fits int64, or if only sizes widen it: a product of real sizes fits in memory."""
    if index.lo >= -(2**63) and index.hi < 2**63:
        return True
    static_axes = {var: as_index(var.hi) if var.hi < ix.LARGEST_SIZE - 1 else ix.ONE for var in index.vars}
    return not index.lookups and all(
        abs(Index.from_terms([term]).substitute(static_axes).offset) < 2**40 for term in index.all_terms
    )


def _simplify_integer(name: str, args: tuple[Expr, ...]) -> Expr | None:
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(name)
    if isinstance(args[-1], Const) and args[-1].value == neutral:
        return args[0]
    if name in ("add", "mul") and isinstance(args[0], Const) and args[0].value == neutral:
        return args[1]
    return None


def _simplify_float(name: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if name == "round" and _whole_range(a):
        return a
    if name == "mul" and isinstance(a, Const) and a.value == 1:
        return b
    if name == "fma" and any(isinstance(factor, Const) and factor.value == 1 for factor in args[:2]):
        return apply("add", apply("mul", *args[:2]), b)
    if name in ("erf", "tanh") and isinstance(a, Op) and a.name == "div" and isinstance(a.args[1], Const):
        # One more rounding of the argument is within these functions' own error, and saves a division.
        divisor = a.args[1].value
        if a.dtype is DType.FLOAT32 and 1e-6 < abs(divisor) < 1e6:
            return apply(name, apply("mul", a.args[0], 1 / divisor))
    if not isinstance(b, Const):
        return None
    if name in ("mul", "div") and b.value == 1:
        return a
    if name == "div" and abs(math.frexp(b.value)[0]) == 0.5 and 2.0**-14 <= abs(b.value) <= 2.0**14:
        return apply("mul", a, 1 / b.value)
    return _expand_power(a, b.value) if name == "pow" else None


def _expand_power(base: Expr, exponent: float) -> Expr | None:
    """`pow(x, 3)` -> `x * (x * x)`, `pow(x, 0.5)` -> a square root that keeps `pow`'s results at -0 and -inf."""
    if not (abs(exponent) == 0.5 or (abs(exponent) <= _LARGEST_EXPANDED_POWER and exponent == int(exponent))):
        return None
    x = cast(base, base.dtype.accumulator)
    result: Expr = const(1, x.dtype)
    if abs(exponent) == 0.5:
        result = select(apply("eq", x, -math.inf), math.inf, apply("abs", apply("sqrt", x)))
        return cast(result if exponent > 0 else apply("div", 1, result), base.dtype)
    # Inverting first keeps a representable result from overflowing on the way.
    square, remaining = x if exponent > 0 else apply("div", 1, x), abs(int(exponent))
    while remaining:
        if remaining % 2:
            result = apply("mul", result, square)
        square, remaining = apply("mul", square, square), remaining // 2
    return cast(result, base.dtype)


def rebuild(node: Op, args: list[Expr]) -> Expr:
    """The operator of `node` on other operands."""
    match node.name:
        case "cast":
            return cast(args[0], node.dtype)
        case "bitcast":
            return bitcast(args[0], node.dtype)
        case "select":
            return select(*args)
        case "word":
            return word(*args)
        case "wanted":
            return wanted(*args)
        case "skippable":
            return skippable(*args)
    return apply(node.name, *args)


def cost_of(node: Expr) -> int:
    """Roughly the vector instructions of one node, without its children's."""
    if isinstance(node, Op):
        return OPERATORS[node.name].cost if node.name in OPERATORS else int(node.name not in MARKERS)
    return int(isinstance(node, When))
