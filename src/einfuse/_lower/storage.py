"""Where each stage's elements live: in memory, or in a padded scratch tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from einfuse._base.limits import ALIGNMENT, SPARE_BYTES
from einfuse._expr.index import ONE, ZERO, Axis, Index, round_up
from einfuse._expr.memo import remembered
from einfuse._expr.scalar import Read
from einfuse._loops.ir import Buffer, Lane, Space
from einfuse._schedule.nest import Block, Kind
from einfuse._schedule.regions import Spans
from einfuse._tensor.ir import Stage, indices_of
from einfuse._tensor.kernel import Param, handle

_LARGEST_ON_STACK = 2048
_CONFLICTING_STRIDE = 1024  # rows this many bytes apart share too few sets of the first-level cache


@dataclass(frozen=True)
class Storage:
    """The element at `axes` is `buffer[formula]`. Rows are padded to a multiple of `row_unit` elements.

    If it `holds_accumulators`, an element is a whole vector of `lane`, and is never masked. If it `holds_tiles`,
    its rows and columns are padded so that a matrix unit may store whole ones.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]
    formula: Index
    row_unit: int = 1
    holds_accumulators: bool = False
    lane: Lane | None = None
    holds_tiles: bool = False

    def address(self, indices: Sequence[Index]) -> Index:
        return _address(self.formula, self.axes, tuple(indices))


Storages = Mapping[str, Storage]


@remembered
def _address(formula: Index, axes: tuple[Axis, ...], indices: tuple[Index, ...]) -> Index:
    pairs = zip(axes, indices, strict=True)
    return formula.substitute({axis: index for axis, index in pairs if index is not axis.index})


@remembered
def element_of(stage: Stage) -> Read:
    """Where the stage's own result goes."""
    return Read(handle(stage), indices_of(stage.axes))


def memory_buffer(param: Param) -> Buffer:
    return Buffer(param.name, param.dtype, param.size, Space.MEMORY, SPARE_BYTES * param.owned)


def flat(buffer: Buffer) -> Storage:
    axis = Axis("element", buffer.size)
    return Storage(buffer, (axis,), axis.index)


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def row_unit(block: Block, spans: Spans, lanes: int) -> int:
    """The padding of rows with which the block's last vector may be stored whole; 1 if none would do."""
    if not block.loops or block.loops[-1].kind is not Kind.VECTOR or block.loops[-1].axis != block.stage.rank - 1:
        return 1
    if any(alignment.axis == block.stage.rank - 1 for alignment in block.alignments):
        return 1
    last = block.loops[-1]
    count = min(last.trips.hi, spans[last.axis].capacity.hi)
    unit = power_of_two_above(count) if count < lanes else -(-count // lanes) * lanes
    single = spans[last.axis].capacity.hi <= last.trips.hi
    steps = [loop.step for loop in block.loops[:-1] if loop.axis == last.axis]
    return unit if single or all(step % unit is ZERO for step in steps) else 1


def scratch_tile(block: Block, spans: Spans, lanes: int, top: Index) -> tuple[Storage, Index]:
    """Storage for the block's region, and the new top of the thread's scratch area."""
    stage, unit = block.stage, row_unit(block, spans, lanes)
    extents = [span.capacity for span in spans[: stage.rank]]
    if side := _side_of_tiles(block):
        for loop in block.loops[-2:]:
            extents[loop.axis] = round_up(extents[loop.axis], side)
    if extents:
        extents[-1] = round_up(extents[-1], unit)
        conflicts = (extents[-1] * stage.dtype.bytes % _CONFLICTING_STRIDE) is ZERO
        if conflicts and any(extent is not ONE for extent in extents[:-1]):
            extents[-1] += ALIGNMENT // stage.dtype.bytes
    # The placeholders are unbounded, because a guarded read may fall outside the stage.
    axes = tuple(Axis(f"at{place}", ONE * (1 << 62)) for place in range(stage.rank))
    strides, size = block.strides(extents)
    formula = sum(
        ((x.index - span.start) * stride for x, span, stride in zip(axes, spans, strides, strict=False)), ZERO
    )
    if size.value is not None and size.value * stage.dtype.bytes <= _LARGEST_ON_STACK:
        buffer = Buffer(stage.name, stage.dtype, size, Space.STACK, SPARE_BYTES)
    else:
        buffer = Buffer(stage.name, stage.dtype, size, Space.SCRATCH, SPARE_BYTES, top)
        top += round_up(size * stage.dtype.bytes, ALIGNMENT)
    return Storage(buffer, axes, formula, unit, holds_tiles=bool(side)), top


def _side_of_tiles(block: Block) -> int:
    """That of its matrix unit's, if what they spill past the end of the block's region can only land in padding."""
    if block.unit is None or not block.uses_tiles or block.alignments or block.loops[-1].axis != block.stage.rank - 1:
        return 0
    axes, side = [loop.axis for loop in block.loops[-2:]], block.unit.rows
    return side * all(loop.step % side is ZERO for loop in block.loops[:-2] if loop.axis in axes)
