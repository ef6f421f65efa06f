"""Narrows a result to its last row, and with it the stages whose other rows nothing else needs."""

from dataclasses import replace

from einfuse._expr.guard import Guard
from einfuse._expr.index import ONE, ZERO, Axis
from einfuse._expr.mapper import Mapper
from einfuse._expr.scalar import Read
from einfuse._ops.builder import replaced
from einfuse._rewrite.affine import is_fixed
from einfuse._tensor.contraction import contraction_of
from einfuse._tensor.control import Rebuilder
from einfuse._tensor.ir import Output, Program, Stage, Tensor, compute
from einfuse._tensor.patterns import consumers_of


def with_last_row(program: Program, place: int, axis: int) -> Program:
    """Output number `place` has only its last element along the axis, which must not be empty."""
    output = program.outputs[place]
    root, length = compute(output.name, output.shape, output.tensor.__getitem__), output.shape[axis]
    outputs = [*program.outputs[:place], Output(output.name, root.shape, root), *program.outputs[place + 1 :]]
    program = replace(program, outputs=tuple(outputs))
    rows, narrowed = _rows(program, root, axis), dict[Tensor, Stage]()

    class Rule(Rebuilder):
        def finished(self, old: Tensor, copy: Tensor) -> Tensor:
            """A view that repeats the last row stands for the stage."""
            if old not in rows:
                return copy
            assert isinstance(copy, Stage)
            at = rows[old]
            axes = [*copy.axes[:at], Axis(copy.axes[at].name, ONE), *copy.axes[at + 1 :]]
            body = Mapper({copy.axes[at]: length - 1}).expr(copy.body)
            last = narrowed[old] = Stage(copy.name, axes, body, copy.reduce_axes, copy.reducer, copy.origins)
            view = compute(copy.name, copy.shape, lambda i: last[replaced(i, at, ZERO)])
            return Stage(copy.name, view.axes, view.body, origins=copy.origins)

    program = Rule({}).program(program)
    outputs = list(program.outputs)
    outputs[place] = Output(output.name, narrowed[root].shape, narrowed[root])
    return replace(program, outputs=tuple(outputs), guards=(*program.guards, Guard(length - 1, "there is no last row")))


def _rows(program: Program, root: Stage, axis: int) -> dict[Tensor, int]:
    """The stages that are read only in step with this axis, each with its own. Attention is left whole."""
    rows: dict[Tensor, int] = {root: axis}
    consumers = consumers_of(program.tensors)
    needed = {x.tensor for x in program.outputs} | {x.tensor for x in program.measures}

    def place_in(reader: Tensor, read: Read) -> int | None:
        if not isinstance(reader, Stage) or reader not in rows:
            return None
        row = reader.axes[rows[reader]].index
        return read.indices.index(row) if row in read.indices else None

    for stage in reversed(program.tensors):
        readers = consumers[stage]
        if not isinstance(stage, Stage) or stage in needed or not all(reader in rows for reader in readers):
            continue
        places = {place_in(reader, read) for reader in readers for read in reader.reads if read.source is stage}
        is_attention = contraction_of(stage) and not any(map(is_fixed, stage.operands))
        if len(places) == 1 and (at := places.pop()) is not None and not is_attention:
            rows |= {stage: at} if stage.shape[at] is root.shape[axis] else {}
    return rows
