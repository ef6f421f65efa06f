"""Gives a reduction the axes of the stage that finishes it, so that the two can share a tile.

s[m] = sum(x[m, k]);  y[a, b] = f(s[a * 4 + b])   ->   s[a, b] = sum(x[a * 4 + b, k]);  y[a, b] = f(s[a, b])
"""

from einfuse._expr.index import ZERO, Axis, Index, product
from einfuse._expr.mapper import Mapper
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._tensor.contraction import block_dots_of
from einfuse._tensor.ir import Program, Stage, Tensor, flatten, indices_of, row_major_strides
from einfuse._tensor.patterns import consumers_of, estimate


def align_reductions(program: Program) -> Program:
    consumers, results = consumers_of(program.tensors), {output.tensor for output in program.outputs}
    factors = {
        stage: found
        for stage in program.tensors
        if isinstance(stage, Stage) and stage.reducer and stage not in results and len(consumers[stage]) == 1
        if not block_dots_of(stage)  # whose weights are laid out for its columns
        if (found := _factors(stage, consumers[stage][0]))
    }
    rewriter = Rewriter(program)

    def rule(old: Stage, stage: Stage) -> Form | None:
        if old not in factors:
            return None
        axes, whole, parts = list[Axis](), dict[Axis, Index](), list[Index]()
        for axis, extents in zip(stage.axes, factors[old], strict=True):
            pieces = [Axis(f"{axis.name}_{place}", extent) for place, extent in enumerate(extents)]
            strides = row_major_strides(extents)
            axes, whole[axis] = axes + pieces, flatten(indices_of(pieces), strides)
            parts += [axis.index // stride % extent for stride, extent in zip(strides, extents, strict=True)]
        finer = Stage(stage.name, axes, Mapper(whole).expr(stage.body), stage.reduce_axes, stage.reducer, stage.origins)
        return Form(stage.axes, Form(finer.axes, rewriter.define(finer)).at(parts))

    return rewriter.run(rule)


def _factors(stage: Stage, reader: Tensor) -> list[list[Index]] | None:
    """For each axis, the extents of the reader's axes that count through it; None unless some axis has several."""
    reads = [read for read in reader.reads if read.source is stage]
    if not isinstance(reader, Stage) or reader.reducer or reader.size is not stage.size or len(reads) != 1:
        return None
    found = []
    for index, extent in zip(reads[0].indices, stage.shape, strict=True):
        digits = [axis for axis in reader.axes if axis in index.vars]
        digits.sort(key=lambda axis: -estimate(index.stride(axis) or ZERO))
        extents = [axis.extent for axis in digits]
        if product(extents) is not extent or flatten(indices_of(digits), row_major_strides(extents)) is not index:
            return None
        found.append(extents)
    return found if any(len(extents) > 1 for extents in found) else None
