"""Moves work out of the bodies of reductions that would repeat it, and gives each window its own padded operand.

y[h] = sum(x[h + k - 1].when(inside, 0) * w[k])   ->   p[j] = x[j - 1].when(inside, 0);  y[h] = sum(p[h + k] * w[k])
"""

from collections.abc import Callable

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import ONE, ZERO, Axis, Index, Var, product
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Expr, Op, Read, postorder, reads_in
from einfuse._rewrite.affine import affine_of
from einfuse._rewrite.compressed import is_compressed, is_widened_cache
from einfuse._rewrite.rewriter import Form, Rewriter, as_written
from einfuse._tensor.contraction import columns_of, contraction_of, unwidened
from einfuse._tensor.ir import Program, Reducer, Stage, Tensor
from einfuse._tensor.patterns import axes_in, consumers_of, has_conditions, instructions, points

_CHEAP = 10  # instructions, of which the tests of a padding take most


def separate_operands(program: Program, stays_narrow: Callable[[DType], bool]) -> Program:
    """An operand that only widens a type which `stays_narrow` is stored so, and widened in the reduction."""
    rewriter = Rewriter(program)

    def separated(operand: Expr, stage: Stage) -> Expr:
        narrow = unwidened(operand)
        stored = narrow if stays_narrow(narrow.dtype) else operand
        if not (stored.args and stored.sources) or stored.vars.isdisjoint(stage.reduce_axes):
            return operand
        value, position = over_windows(stored, stage)
        if len(position) == len(stage.all_axes) or (len(position) >= len(axes_in(stored)) and not columns_of(stage)):
            return operand
        if product(axis.extent for axis in position) is points(stage) and not has_conditions(stored):  # nothing repeats
            return operand
        read = rewriter.define(Stage(stage.name + "_operand", tuple(position), value, origins=stage.origins))
        return build.cast(Form(tuple(position), read).at(list(position.values())), operand.dtype)

    def stays(factor: Expr, stage: Stage) -> bool:
        return (
            is_compressed(factor, stage)
            or is_widened_cache(factor)
            or (stays_narrow(DType.INT8) and _is_centered(factor))
        )

    def rule(_: Stage, given: Stage) -> Form | None:
        if given.reducer in (None, Reducer.SCALED_SUM) or any(axis.extent.lo == 0 for axis in given.reduce_axes):
            return None
        stage = _with_rising_taps(given)
        term = build.unmarked(stage.body)
        is_product = isinstance(term, Op) and term.name == "mul"
        operands = [x for x in term.args if x.args and not stays(x, stage)] if is_product else [term]
        moved = {x: new for x in operands if (new := separated(x, stage)) is not x}
        body = Mapper({}, known=moved).expr(stage.body) if moved else stage.body
        return None if body is given.body else rewriter.keep(stage.with_body(body))

    return rewriter.run(rule)


def _with_rising_taps(stage: Stage) -> Stage:
    """`x[h - k] * w[k]` -> `x[h + k - 2] * w[2 - k]`: a window is taken in the order of memory."""
    windows = found.windows if (found := contraction_of(stage)) else ()
    strides = ((tap, x.read.indices[x.place].stride(tap)) for x in windows for tap in x.taps)
    flipped = {tap: tap.extent - 1 - tap.index for tap, stride in strides if stride and stride.hi < 0}
    return stage.with_body(Mapper(flipped).expr(stage.body)) if flipped else stage


def _is_centered(factor: Expr) -> bool:
    """Whether it is a stored byte less its zero."""
    found = affine_of(factor)
    return found is not None and found.scale is None and isinstance(found.value, Read)


def over_windows(operand: Expr, stage: Stage) -> tuple[Expr, dict[Axis, Index]]:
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
                private[read] = Read(Stage(source.name, source.axes, source.body, origins=source.origins), read.indices)
        if private:
            stage = stage.with_body(Mapper({}, known=private).expr(stage.body))
        readers = consumers[old]
        is_cheap = old.reducer is None and has_conditions(old.body) and instructions(old.body) <= _CHEAP
        if is_cheap and len(readers) > 1 and old not in results and all(_slides_over(x, old) for x in readers):
            copied.add(stage)
        return as_written(stage)

    return rewriter.run(rule)


def _slides_over(reader: Tensor, operand: Stage) -> bool:
    found = contraction_of(reader)
    return bool(found and not found.columns and all(found.slides(x) for x in reader.reads if x.source is operand))
