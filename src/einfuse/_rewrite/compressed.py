"""Keeps narrow weights narrow: what widens them moves into the contraction, and so happens in registers.

w[k, n] = float32(q[k, n]) * s[n];  y = sum(x[m, k] * w[k, n])   ->   y = sum(x[m, k] * (float32(q[k, n]) * s[n]))
"""

from einfuse._expr import build
from einfuse._expr.index import Index
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Read, Source, postorder, reads_in
from einfuse._rewrite.affine import inlined, is_fixed
from einfuse._rewrite.rewriter import Form, Rewriter, as_written
from einfuse._tensor.contraction import contraction_of, unwidened
from einfuse._tensor.ir import Program, Scatter, Stage, tensor_of
from einfuse._tensor.patterns import axes_in, has_conditions, instructions

_FEWEST_WEIGHTS = 1 << 12  # fewer stay in cache even when wide
_MOST_INSTRUCTIONS = 12  # that decode a vector in the time that its saved bytes would take to arrive
_WORTHWHILE = 0.6  # of the widened bytes


def keep_weights_narrow(program: Program) -> Program:
    def rule(_: Stage, stage: Stage) -> Form | None:
        if not (stage.dtype.is_float and (found := contraction_of(stage)) and found.factors):
            return None
        body = build.apply("mul", *(_opened(factor, stage) for factor in found.factors))
        return as_written(stage.with_body(body))

    has_narrow = any(x.constant and x.dtype.bytes < 4 and x.size.hi >= _FEWEST_WEIGHTS // 4 for x in program.tensors)
    has_narrow |= any(isinstance(x, Scatter) and x.dtype.is_half for x in program.tensors)
    return Rewriter(program).run(rule) if has_narrow else program


def _opened(operand: Expr, stage: Stage) -> Expr:
    value = operand
    while isinstance(narrow := unwidened(value), Read) and isinstance(source := narrow.source, Stage):
        if source.reducer or not isinstance(unwidened(source.body), Read):
            break
        value = build.cast(inlined(narrow), operand.dtype)
    if is_widened_cache(value):
        return value
    if not isinstance(operand, Read) or not is_fixed(weights := tensor_of(operand)):
        return operand

    def expanded(source: Source, indices: tuple[Index, ...]) -> Expr:
        """Smaller stages, such as those of scales, are left to be folded."""
        is_large = isinstance(source, Stage) and source.reducer is None and 8 * source.size.hi > weights.size.hi
        return Mapper({}, expanded).expr(inlined(Read(source, indices))) if is_large else Read(source, indices)

    value = expanded(weights, operand.indices)
    return value if is_compressed(value, stage) else operand


def is_widened_cache(operand: Expr) -> bool:
    """Whether it reads half-precision state that grows in place, all of which would be widened at every call."""
    narrow = unwidened(operand)
    return (
        narrow.dtype.is_half
        and narrow is not operand
        and isinstance(narrow, Read)
        and isinstance(narrow.source, Scatter)
    )


def is_compressed(operand: Expr, stage: Stage) -> bool:
    """Whether an operand of a product without windows is cheaply made from constants of far fewer bytes."""
    sources, count = {tensor_of(read) for read in reads_in(operand)}, 1
    for axis in axes_in(operand):
        count *= axis.extent.hi
    if not sources or not all(map(is_fixed, sources)) or operand.vars != axes_in(operand) or has_conditions(operand):
        return False
    if any(index.lookups for node in postorder([operand]) for index in node.indices):
        return False
    is_plain = (found := contraction_of(stage)) is not None and not found.windows
    is_small = sum(x.size.hi * x.dtype.bytes for x in sources) <= _WORTHWHILE * count * operand.dtype.accumulator.bytes
    is_large = count >= _FEWEST_WEIGHTS and all(axis.extent.value for axis in axes_in(operand))
    return is_plain and is_small and is_large and instructions(operand) <= _MOST_INSTRUCTIONS
