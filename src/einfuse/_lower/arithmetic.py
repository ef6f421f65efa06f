"""Rewrites a body in the operations that the hardware has, before any loop is made.

16-bit floats are computed in float32, products are fused with sums, and on a CPU functions become polynomials. Nothing
later fuses within a body, so an expression is rounded alike in every stage and tile that computes it.
"""

import math

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, Op
from einfuse._loops.ir import Dot
from einfuse._lower import maths
from einfuse._lower.maths.exponentials import normal_exp
from einfuse._target.units import Unit, vector_unit


class Arithmetic(Mapper):
    def __init__(self, inlines_functions: bool, units: tuple[Unit, ...] = (), has_fma: bool = False) -> None:
        super().__init__({})
        self._units, self._has_fma = units, has_fma
        self._functions = maths.INLINE if inlines_functions else {}

    def op(self, node: Op, args: list[Expr]) -> Expr:
        if node.name in build.MARKERS:
            return args[1]
        if node.name.startswith("dot_"):
            return Dot(*args, build.const(0, node.dtype), vector_unit(self._units, node.name))
        if node.name == "add" and isinstance(args[1], Dot):
            return fused_add(*args)
        if node.name == "cast" and (node.dtype.is_half or args[0].dtype.is_half):
            return cast(_to_single(args[0]), node.dtype)
        if node.name in ("cast", "bitcast", "select", "word") or not args[0].dtype.is_float:
            return super().op(node, args)
        if args[0].dtype.is_half:
            return cast(self._computed(node.name, [cast(arg, DType.FLOAT32) for arg in args]), node.dtype)
        if node.name == "add" and self._functions and any(map(_absorbs_subnormals, node.args)):
            args = [normal_exp(self.expr(x.args[0])) if _is_exp(x) else y for x, y in zip(node.args, args, strict=True)]
        return self._computed(node.name, args)

    def _computed(self, name: str, args: list[Expr]) -> Expr:
        # In `a * b - max(a * b)` both products must be rounded alike, however the difference is spelt.
        if name == "add" and not any(map(_is_negation, args)):
            return fused_add(*args)
        if name == "round" and self._has_fma:
            args = [_without_division(args[0])]
        result = apply(name, *args)
        if isinstance(result, Op) and result.name == name and name in self._functions:
            return self._functions[name](*result.args)
        return result


def fused_add(a: Expr, b: Expr) -> Expr:
    """`a + b`, in one rounding with a product that either is."""
    for product, other in ((b, a), (a, b)):
        if isinstance(product, Op) and product.name == "mul" and a.dtype.is_float and not a.dtype.is_half:
            return apply("fma", *product.args, other)
        if isinstance(product, Dot):
            x, y, start = product.args
            is_bare = isinstance(start, Const) and not start.value
            return Dot(x, y, other if is_bare else fused_add(other, start), product.unit)
    return apply("add", a, b)


def _without_division(value: Expr) -> Expr:
    """A quotient that is about to be rounded, as in quantising, as a product corrected by its remainder.

    The result is the division's own, except among subnormals, which round to 0 all the same.
    """
    match value:
        case Op(name="div", args=(x, Const(value=divisor)), dtype=DType.FLOAT32) if 2.0**-60 < divisor < 2.0**60:
            inverse = apply("div", 1, value.args[1])
            guess = apply("mul", x, inverse)
            corrected = apply("fma", apply("fma", guess, divisor, apply("neg", x)), apply("neg", inverse), guess)
            return build.select(apply("lt", apply("abs", guess), math.inf), corrected, guess)
    return value


def _absorbs_subnormals(value: Expr) -> bool:
    """As the 1 in a sigmoid does, whose exponential then need not make them."""
    return isinstance(value, Const) and abs(value.value) >= 2.0**-60


def _is_exp(value: Expr) -> bool:
    return isinstance(value, Op) and value.name == "exp"


def _is_negation(value: Expr) -> bool:
    if not isinstance(value, Op):
        return False
    return value.name == "neg" or (
        value.name == "mul" and any(isinstance(arg, Const) and arg.value == -1 for arg in value.args)
    )


def _to_single(value: Expr) -> Expr:
    """To float32. A float64 is rounded to odd, so that rounding it again to float16 is as if done once."""
    single = cast(value, DType.FLOAT32)
    if value.dtype is not DType.FLOAT64:
        return single
    back, bits = apply("abs", cast(single, DType.FLOAT64)), build.bitcast(single, DType.INT32)
    exact = apply("abs", value)
    truncated = apply("sub", bits, cast(apply("lt", exact, back), DType.INT32))
    return build.bitcast(apply("or", truncated, cast(apply("ne", exact, back), DType.INT32)), DType.FLOAT32)
