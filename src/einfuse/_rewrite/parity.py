"""Splits a product whose terms are mostly stuffed zeros, as a strided transposed convolution's are, by parity.

y[h] = sum(x[(h - r) // 2].when((h - r) % 2 == 0, 0) * w[r])   ->   y[2q + p] = sum(x[q - t] * w[2t + p]), for each p
"""

from einfuse._expr import build
from einfuse._expr.index import Axis, Mod, ceil_div
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Const, Expr, NonNeg, Op, Read, postorder
from einfuse._rewrite.affine import inlined
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._tensor.ir import Program, Reducer, Stage
from einfuse._tensor.patterns import axes_in

_MOST_PHASES = 64  # each is a kernel of its own


def split_by_parity(program: Program) -> Program:
    rewriter = Rewriter(program)

    def split(stage: Stage, phases: int) -> Expr | None:
        """The stage's element, from one stage for each phase of some axis."""
        is_product = isinstance(stage.body, Op) and stage.body.name == "mul"
        if not is_product or (found := _stuffed_axis(stage)) is None or phases * found[2] > _MOST_PHASES:
            return None
        axis, tap, period = found
        choices = []
        for phase in range(period):
            row = Axis(f"{axis.name}q", ceil_div(axis.extent - phase, period))
            parts = [x for first in range(period) if (x := _part(stage, axis, row, tap, period, phase, first))]
            if len(parts) > 1:
                return None
            choices.append((row, parts))
        value: Expr | None = None
        for phase, (row, parts) in reversed(list(enumerate(choices))):
            total: Expr = build.const(0, stage.dtype)
            for part in parts:
                total = Mapper({row: axis.index // period}).expr(split(part, phases * period) or rewriter.define(part))
            value = total if value is None else build.when(build.less(axis.index % period, phase + 1), total, value)
        return value

    def rule(_: Stage, stage: Stage) -> Form | None:
        if stage.reducer is not Reducer.SUM or not (isinstance(stage.body, Op) and stage.body.name == "mul"):
            return None
        value = split(stage.with_body(build.apply("mul", *map(_opened, stage.body.args))), 1)
        return None if value is None else rewriter.keep(Stage(stage.name, stage.axes, value, origins=stage.origins))

    return rewriter.run(rule)


def _remainders(value: Expr) -> list[Mod]:
    """Those that its conditions test."""
    tests = [node.index for node in postorder([value]) if isinstance(node, NonNeg) and not node.index.lookups]
    return [atom for index in tests for atom in index.atoms() if isinstance(atom, Mod) and atom.b.value]


def _opened(factor: Expr) -> Expr:
    """The zeros may have been stuffed by a stage of their own."""
    match factor:
        case Read(source=Stage(reducer=None, body=body)) if _remainders(body):
            return inlined(factor)
    return factor


def _stuffed_axis(stage: Stage) -> tuple[Axis, Axis, int] | None:
    """An output axis and a tap whose remainder by some period is tested."""
    for remainder in _remainders(stage.body):
        outputs, taps = (
            [axis for axis in axes if axis in axes_in(remainder.a)] for axes in (stage.axes, stage.reduce_axes)
        )
        if len(outputs) == len(taps) == 1 and taps[0].extent.value:
            return outputs[0], taps[0], remainder.b.hi
    return None


def _part(stage: Stage, axis: Axis, row: Axis, tap: Axis, period: int, phase: int, first: int) -> Stage | None:
    """The terms of one phase from every `period`th tap; None if they are all zero."""
    turn = Axis(f"{tap.name}q", ceil_div(tap.extent - first, period))
    mapper = Mapper({axis: row.index * period + phase, tap: turn.index * period + first})
    factors = list(map(mapper.expr, stage.body.args))
    if turn.extent.hi <= 0 or row.extent.hi <= 0 or any(isinstance(x, Const) and not x.value for x in factors):
        return None
    axes, over = ([{axis: row, tap: turn}.get(x, x) for x in group] for group in (stage.axes, stage.reduce_axes))
    return Stage(stage.name, axes, build.apply("mul", *factors), over, Reducer.SUM, stage.origins)
