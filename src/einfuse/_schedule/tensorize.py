"""What `tensorize` means on a CPU: the last three loops of a sum of dot products are one tile for a matrix unit.

tensorize k in as many words as an instruction takes:  unroll i in rows:  vectorize j in columns:
    total[i, j] += dot(a[i, k], b[k, j])
"""

from dataclasses import replace

from einfuse._base.errors import ScheduleError
from einfuse._expr.build import unmarked
from einfuse._expr.index import ONE, Axis
from einfuse._expr.scalar import When, postorder
from einfuse._schedule.edits import with_loops
from einfuse._schedule.nest import Block, Kind, Nest, Site
from einfuse._target.cpu import Target
from einfuse._target.units import Accumulators, Unit
from einfuse._tensor.contraction import dots_of
from einfuse._tensor.ir import Stage

TILES_A_SIDE = 2  # four tile registers hold accumulators, and two each operand


def unit_for(target: Target, stage: Stage, row: Axis, column: Axis) -> Unit | None:
    """The target's unit of several rows that can compute the stage's tiles along these axes."""
    dots = dots_of(stage)
    if not dots or any(column in dot.args[0].vars or row in dot.args[1].vars for dot in dots):
        return None
    if any(type(node) is When or any(x.lookups for x in node.indices) for node in postorder([unmarked(stage.body)])):
        return None
    return next((unit for unit in target.units if unit.rows > 1 and {dot.name for dot in dots} == {unit.dot}), None)


def on_its_unit(nest: Nest, block: Block, target: Target) -> Block:
    """A realized block that is tensorized, with its unit; or a `ScheduleError` with the reason why it has none."""

    def refuse(reason: str) -> ScheduleError:
        return ScheduleError(f"{block.name} cannot be tensorized: {reason}")

    if len(block.loops) < 3 or block.loops[-3].name != block.tensorized:
        raise refuse("its loop must hold just one over rows and one over columns")
    (depth, row, column), axes = block.loops[-3:], block.stage.all_axes
    if (row.kind, column.kind) != (Kind.UNROLL, Kind.VECTOR) or any(map(block.reduces, (row, column))):
        raise refuse("its rows must be unrolled and its columns vectorized")
    if (unit := unit_for(target, block.stage, axes[row.axis], axes[column.axis])) is None:
        raise refuse(f"{target.tune} has no matrix unit for its operands, with these rows and columns")
    if any(loop.step is not ONE or nest.attached(Site(block.name, loop.name)) for loop in (depth, row)):
        raise refuse("its loops must take single steps, and hold no other stage")
    if depth.trips.hi > unit.words:
        raise refuse(f"its loop must run at most {unit.words} times for {unit}")
    if unit.accumulators is Accumulators.TILES and max(row.trips.hi, column.trips.hi) > TILES_A_SIDE * unit.rows:
        raise refuse(f"it may have at most {TILES_A_SIDE * unit.rows} rows and columns for {unit}")
    kind = Kind.SERIAL if unit.accumulators is Accumulators.TILES else Kind.UNROLL
    return replace(with_loops(block, depth.name, replace(depth, kind=kind)), unit=unit)
