"""Composes views into their readers, and brings reductions into the form that schedules best."""

from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Index, Var
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, Op, Read
from einfuse._rewrite.rewriter import Form, Rewriter, formula
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.elements import read_tensor
from einfuse._tensor.ir import Program, Reducer, Stage

_MOST_ATOMS_IN_A_VIEW = 64


def compose_views(program: Program) -> Program:
    """Leaves no stage that only moves or repeats data, except where an output needs one."""
    rewriter = Rewriter(program)
    rewriter.forms.update((tensor, form) for tensor in program.tensors if (form := formula(tensor)))

    def rule(_: Stage, stage: Stage) -> Form:
        units: dict[Var, Index] = {axis: ZERO for axis in stage.all_axes if axis.extent is ONE}
        if not stage.body.vars.isdisjoint(units):
            stage = stage.with_body(Mapper(units, read_tensor).expr(stage.body))
        if stage.reducer is None or all(axis in units for axis in stage.reduce_axes):
            return rewriter.dissolve(stage) if _is_view(stage.body) else rewriter.keep(stage)
        if stage.reducer in (Reducer.SUM, Reducer.PRODUCT) and stage.dtype.is_half:
            total = rewriter.define(stage.with_body(build.widened(stage.body)))
            return rewriter.keep(Stage(stage.name, stage.axes, build.cast(total, stage.dtype), origins=stage.origins))
        body, factor = _without_scales(stage)
        if factor == 1:
            return rewriter.keep(stage)
        total = rewriter.define(stage.with_body(body))
        return rewriter.keep(Stage(stage.name, stage.axes, build.apply("mul", total, factor), origins=stage.origins))

    return rewriter.run(rule)


def _is_view(body: Expr) -> bool:
    if body.args or any(index.lookups for index in body.indices):
        return False
    return sum(1 for index in body.indices for _ in index.atoms()) <= _MOST_ATOMS_IN_A_VIEW


def _without_scales(stage: Stage) -> tuple[Expr, float]:
    """`sum((a * 0.35) * (b * 0.35))` -> `sum(a * b)` and 0.1225, so that the operands need no pass of their own."""
    found, factor, operands = contraction_of(stage), 1.0, []
    if not (found and found.columns and found.factors and stage.dtype.is_float):
        return stage.body, factor
    for operand in found.factors:
        if isinstance(operand, Read) and isinstance(source := operand.source, Stage) and source.reducer is None:
            match source.body:
                case Op(name="mul", args=(Read() as value, Const(value=scale))) if 2**-6 <= scale <= 2**6:
                    operand, factor = Form(source.axes, value).at(operand.indices), factor * scale
        operands.append(operand)
    return build.apply("mul", *operands), factor
