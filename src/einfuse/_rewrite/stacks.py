"""Gives a concatenation of equal reductions an axis for its pieces, so that they share its loops.

y[i] = a[i] if i < n else b[i - n]   ->   y[p, j] = a[j] if p < 1 else b[j]
"""

from einfuse._expr import build
from einfuse._expr.index import Axis, Index
from einfuse._expr.mapper import Mapper
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.ir import Program, Stage, tensor_of
from einfuse._tensor.patterns import tested_axes

_MOST_PIECES = 8


def stack_reductions(program: Program) -> Program:
    rewriter = Rewriter(program)

    def rule(_: Stage, stage: Stage) -> Form | None:
        if stage.reducer or (found := _joined_axis(stage)) is None:
            return None
        axis, length = found
        piece, inner = Axis("piece", axis.extent // length), Axis("inner", length)
        *first, body = (Mapper({axis: length * n + inner.index}).expr(stage.body) for n in range(piece.extent.hi))
        for number, value in reversed(list(enumerate(first))):
            body = build.select(build.less(piece.index, number + 1), value, body)
        axes = tuple(new for old in stage.axes for new in ((piece, inner) if old is axis else (old,)))
        stacked = Form(axes, rewriter.define(Stage(stage.name, axes, body, origins=stage.origins)))
        parts = {piece: axis.index // length, inner: axis.index % length}
        return Form(stage.axes, stacked.at([parts.get(x, x.index) for x in axes]))

    return rewriter.run(rule)


def _joined_axis(stage: Stage) -> tuple[Axis, Index] | None:
    """An axis along which reductions of one extent, and nothing else, follow one another; and that extent."""
    for axis in (axis for axis in stage.axes if axis in tested_axes(stage.body)):
        reads = [read for read in stage.reads if axis in read.vars]
        if not all(isinstance(x.source, Stage) and x.source.reducer and not contraction_of(x.source) for x in reads):
            continue
        places = [
            (index, extent)
            for x in reads
            for index, extent in zip(x.indices, tensor_of(x).shape, strict=True)
            if axis in index.vars
        ]
        for count in range(2, _MOST_PIECES + 1) if places else ():
            length = places[0][1]
            if axis.extent is length * count and set(places) == {
                (axis.index - length * n, length) for n in range(count)
            }:
                return axis, length
    return None
