"""Where x86 code flushes subnormal numbers, each of which can cost an Intel core over a hundred cycles.

Only the products and sums of a contraction do. All that computes its operands, and its epilogue, follow IEEE 754.
"""

from math import prod

from einfuse._expr.scalar import Const, Expr, Read, When
from einfuse._schedule.regions import Spans
from einfuse._tensor.contraction import contraction_of, unwidened
from einfuse._tensor.ir import Stage

_PRODUCTS_TO_HIDE_A_SWITCH = 512  # switching the mode there and back takes about 15 cycles


def flushes(stage: Stage, spans: Spans) -> bool:
    """Whether to flush while `stage` is computed over `spans`."""
    contraction = contraction_of(stage)
    if contraction is None or not contraction.factors or not stage.dtype.is_float:
        return False
    is_long = prod(span.capacity.hi for span in spans) >= _PRODUCTS_TO_HIDE_A_SWITCH
    return is_long and all(_is_stored(x) and not x.vars.isdisjoint(stage.reduce_axes) for x in contraction.factors)


def _is_stored(factor: Expr) -> bool:
    """Whether it is an element as it lies in memory, perhaps padded. A subscript from data may be computed."""
    match factor := unwidened(factor):
        case When(args=(condition, inner, Const())) if not condition.sources:
            return _is_stored(inner)
    return isinstance(factor, Read) and not factor.children()
