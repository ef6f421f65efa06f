"""Moves work out of the bodies of reductions that would repeat it, and gives each window its own padded operand.

y[h] = sum(x[h + k - 1].when(inside, 0) * w[k])   ->   p[j] = x[j - 1].when(inside, 0);  y[h] = sum(p[h + k] * w[k])
"""

from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read, postorder, reads_in
from einfuse._rewrite.compressed import is_compressed
from einfuse._rewrite.rewriter import Form, Rewriter
from einfuse._tensor.contraction import columns_of, contraction_of
from einfuse._tensor.ir import Program, Stage, Tensor
from einfuse._tensor.patterns import axes_in, consumers_of, has_conditions, instructions

_CHEAP = 6


def separate_operands(program: Program, keep_halves: bool = False) -> Program:
    """With `keep_halves`, an operand that only widens them is stored narrow, and widened in the reduction."""
    rewriter = Rewriter(program)

    def rule(_: Stage, stage: Stage) -> Form:
        if stage.reducer is None or any(axis.extent.lo == 0 for axis in stage.reduce_axes):
            return rewriter.keep(stage)
        is_product = isinstance(stage.body, Op) and stage.body.name == "mul"
        operands = []
        for operand in stage.body.args if is_product else [stage.body]:
            if is_product and operand.args and is_compressed(operand, stage):
                operands.append(operand)
                continue
            widens = (
                keep_halves and isinstance(operand, Op) and operand.name == "cast" and operand.args[0].dtype.is_half
            )
            dtype, operand = operand.dtype, operand.args[0] if widens else operand
            value, position = _over_windows(operand, stage)
            repeated = len(position) < len(stage.all_axes) and (
                len(position) < len(axes_in(operand)) or columns_of(stage)
            )
            if operand.args and operand.sources and repeated and not operand.vars.isdisjoint(stage.reduce_axes):
                axes = tuple(position)
                read = rewriter.define(Stage(stage.name + "_operand", axes, value, origins=stage.origins))
                operand = Form(axes, read).at(list(position.values()))
            operands.append(build.cast(operand, dtype))
        return rewriter.keep(stage.with_body(build.apply("mul", *operands) if is_product else operands[0]))

    return rewriter.run(rule)


def _over_windows(operand: Expr, stage: Stage) -> tuple[Expr, dict[Axis, Index]]:
    """The operand over the fewest axes, each window's pair of axes becoming one; and those axes' values."""
    position: dict[Axis, Index] = {}
    plain = all(
        isinstance(atom, Var) for node in postorder([operand]) for index in node.indices for atom in index.atoms()
    )
    for index in [index for read in reads_in(operand) for index in read.indices]:
        involved = [axis for axis in stage.all_axes if axis in index.vars and axis in operand.vars]
        strides = [index.stride(axis) for axis in involved]
        if plain and len(involved) > 1 and ONE in strides and all(s is not None and s.lo > 0 for s in strides):
            window = sum((axis.index * s for axis, s in zip(involved, strides, strict=True) if s is not None), ZERO)
            joint = Axis(f"w{len(position)}", window.substitute({axis: axis.extent - 1 for axis in involved}) + 1)
            unit = involved[strides.index(ONE)]
            # Substituting through unbounded stand-ins keeps the simplifier from using the old ranges.
            free = {axis: Axis(f"free_{axis.name}", ONE * (1 << 40)).index for axis in involved if axis is not unit}
            values = {**free, unit: joint.index - (window - unit.index).substitute(free)}
            merged = Mapper(values).expr(operand)
            if joint.extent.lo > 0 and not any(stand_in.vars & merged.vars for stand_in in free.values()):
                operand, position[joint] = merged, window
                continue
        position |= {axis: axis.index for axis in involved}
    position |= {axis: axis.index for axis in stage.all_axes if axis in operand.vars}
    return operand, {axis: index for axis, index in position.items() if axis in operand.vars}


def privatize_windows(program: Program) -> Program:
    """A cheap padded stage with several readers is copied for each, so that each can compute it tile by tile."""
    rewriter, consumers = Rewriter(program), consumers_of(program.tensors)
    results = {output.tensor for output in program.outputs}
    copied: set[Stage] = set()

    def rule(old: Stage, stage: Stage) -> Form:
        private: dict[Expr, Expr] = {}
        for read in stage.reads:
            if isinstance(source := read.source, Stage) and source in copied:
                private[read] = Form(source.axes, rewriter.define(source, share=False)).at(read.indices)
        form = rewriter.keep(stage.with_body(Mapper({}, known=private).expr(stage.body)))
        cheap = old.reducer is None and has_conditions(old.body) and instructions(old.body) <= _CHEAP + 4
        if cheap and len(consumers[old]) > 1 and old not in results and isinstance(form.value, Read):
            readers = consumers[old]
            if isinstance(kept := form.value.source, Stage) and all(_slides_over(reader, old) for reader in readers):
                copied.add(kept)
        return form

    return rewriter.run(rule)


def _slides_over(reader: Tensor, operand: Stage) -> bool:
    found = contraction_of(reader)
    return bool(found and not found.columns and all(found.slides(x) for x in reader.reads if x.source is operand))
