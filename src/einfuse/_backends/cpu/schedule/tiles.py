"""The innermost tile of a stage: which axis is a vector, and which are unrolled around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from einfuse._backends.script import (
    Script,
    address_of,
    depth_of,
    even_size,
    extents_of,
    parts,
    stride_of,
)
from einfuse._cost.loops import INSTRUCTIONS_ACROSS_LANES, LONGEST_SHUFFLED_STRIDE, access_instructions
from einfuse._cost.micro_kernel import MOST_ROWS, best_micro_kernel, temporary_registers
from einfuse._cost.units import unit_cycles
from einfuse._expr.index import Index
from einfuse._schedule.tensorize import TILES_A_SIDE, unit_for
from einfuse._target.units import Accumulators, Unit, vector_unit
from einfuse._tensor.contraction import Roles, dots_of, is_constant, product_of
from einfuse._tensor.ir import Stage, flatten, indices_of, row_major_strides
from einfuse._tensor.patterns import instructions, is_long_chain, switch_axes, tested_axes

_LONGEST_UNROLLED_WINDOW = 8  # taps, whose weights stay in registers
_MOST_ROWS_WITH_POINTERS = 8  # rows a run-time stride apart each take an address register
_CACHE_WAY, _MOST_ROWS_IN_A_SET = 4096, 6  # rows so many bytes apart share one set of the first-level cache
_SIDE_IN_ROW_PAIRS = 8  # its 16 accumulators leave room for the operands and their shuffles
CHAINS = 4  # vectors whose long chains of instructions run side by side
_LIGHT_TERM, _LIGHT_BODY = 8, 16  # instructions, below which latency or the loop itself sets the pace
_SHARE_FOR_A_WINDOW, _MOST_WINDOW_ROWS = 5 / 8, 16  # of the registers, for accumulators; with more, LLVM spills


@dataclass(frozen=True)
class Tile:
    """`rows` along the axis `row`, by `width` along the axis `vector`; either axis may be absent.

    The axes in `switches` are unrolled whole, which settles the body's conditions on them. A `unit` is one of
    several rows, onto which the tile is tensorized.
    """

    vector: int | None = None
    width: int = 1
    row: int | None = None
    rows: int = 1
    switches: tuple[int, ...] = ()
    unit: Unit | None = None


def tile_for(script: Script, names: Sequence[str], extents: Sequence[int]) -> Tile:
    """One tile for stages of one shape, decided by the first reduction among them. `extents` are of its output axes."""
    stages = [script.stage(name) for name in names]
    reductions = [stage for stage in stages if stage.reducer is not None]
    for stage in reductions:
        if roles := product_of(stage):
            return contraction_tile(script, stage, roles, extents)
    if reductions:
        return _reduction_tile(
            script, reductions[0], [*extents[: reductions[0].rank], *extents_of(reductions[0])[reductions[0].rank :]]
        )
    return _elementwise_tile(script, stages, extents)


def contraction_tile(script: Script, stage: Stage, roles: Roles, extents: Sequence[int]) -> Tile:
    row = roles.rows[-1] if roles.rows else None
    strides = [address_of(read).stride(stage.axes[row]) for read in roles.streams if row is not None]
    most_rows = MOST_ROWS
    if any(stride is None or stride.value is None for stride in strides) or stage.size.value is None:
        most_rows = _MOST_ROWS_WITH_POINTERS
    elif any(stride and stride.value and not stride.value * stage.dtype.bytes % _CACHE_WAY for stride in strides):
        most_rows = _MOST_ROWS_IN_A_SET
    rows = 1 if row is None else extents[row]
    columns = extents[stage.rank - 1]
    in_blocks = columns < extents_of(stage)[stage.rank - 1]
    if found := tensorized_tile(script, stage, roles, extents):
        return found[0]
    best = best_micro_kernel(
        script.target,
        script.lanes(stage),
        rows,
        columns,
        depth_of(stage),
        most_rows,
        in_blocks,
        temporaries=temporary_registers(stage),
    )
    return Tile(stage.rank - 1, min(best.width, 1 << (stage.shape[-1].hi - 1).bit_length()), row, best.rows)


def tensorized_tile(script: Script, stage: Stage, roles: Roles, extents: Sequence[int]) -> tuple[Tile, float] | None:
    """The tile for a unit of several rows, and the cycles over these extents' rows and columns, if that is faster."""
    target, (row, column) = script.target, (roles.rows[-1] if roles.rows else roles.column, roles.column)
    if row == column or (unit := unit_for(target, stage, stage.axes[row], stage.axes[column])) is None:
        return None
    steps = {stride_of(address_of(read), stage.reduce_axes[-1]) * read.dtype.bytes for read in roles.streams}
    words, depth = extents_of(stage)[-1], depth_of(stage) * len(dots_of(stage))
    own, plain = (
        unit_cycles(target, x, extents[row], extents[column], words, depth // words)
        for x in (unit, vector_unit(target.units, unit.dot))
    )
    if steps != {4} or own >= plain:
        return None
    side = TILES_A_SIDE * unit.rows if unit.accumulators is Accumulators.TILES else _SIDE_IN_ROW_PAIRS
    in_blocks = extents[column] < extents_of(stage)[column]
    is_narrow = extents[column] <= side // 2 or (in_blocks and extents[column] % side)
    return Tile(column, side // 2 if is_narrow else side, row, min(side, extents[row]), unit=unit), own


def _addresses(script: Script, stage: Stage) -> tuple[list[Index], Index]:
    """Those of the reads that cannot be rearranged for free, and that of the store."""
    store = script.nest[stage.name].store
    written = store.address if store else flatten(indices_of(stage.axes), row_major_strides(stage.shape))
    return [address_of(read) for read in stage.reads if not is_constant(read)], written


def _reduction_tile(script: Script, stage: Stage, extents: Sequence[int]) -> Tile:
    lanes, (reads, written) = script.lanes(stage), _addresses(script, stage)
    depth, work = prod(extents[stage.rank :]), 1 + instructions(stage.body)

    def cost(axis: int) -> float:
        """For each point of the stage."""
        var, vectors = stage.all_axes[axis], parts(extents[axis], lanes) / extents[axis]
        each = vectors * (work + sum(access_instructions(stride_of(address, var), lanes) for address in reads))
        if axis >= stage.rank:  # then no two lanes or rows share the load of a weight
            each += vectors * sum(is_constant(read) and var in read.vars for read in stage.reads)
        finish = (
            INSTRUCTIONS_ACROSS_LANES
            if axis >= stage.rank
            else vectors * access_instructions(stride_of(written, var), lanes)
        )
        return each + finish / depth

    vector = min(reversed(range(len(extents))), key=cost)
    vectors, is_light, target = parts(extents[vector], lanes), work < _LIGHT_TERM, script.target
    if vector >= stage.rank:
        return Tile(vector, lanes * min(vectors, CHAINS if is_light or is_long_chain(stage.body) else 2))
    if any(stride_of(address, stage.axes[vector]) > 2 for address in reads):
        return Tile(vector, lanes)  # gathers hide any latency, and make long code
    others = [axis for axis in range(stage.rank) if axis != vector and extents[axis] > 1]
    if others and is_window(stage):
        # Neighbouring outputs share loads; a row of weights stays in registers, and the inputs pass through two more.
        room = min(target.registers - extents[-1] - 2, int(target.registers * _SHARE_FOR_A_WINDOW), _MOST_WINDOW_ROWS)
        return Tile(vector, lanes, others[-1], even_size(extents[others[-1]], max(room, CHAINS)))
    accumulators = min(target.fma_rate * target.fma_latency, target.registers // 2)  # to keep every pipeline busy
    width = min(vectors, accumulators if is_light else 2)
    if others and is_light and 2 * width < accumulators:
        return Tile(vector, lanes * width, others[-1], even_size(extents[others[-1]], accumulators // 2 // width * 2))
    return Tile(vector, lanes * width)


def is_window(stage: Stage) -> bool:
    """Whether the innermost reduction axis is short enough to unroll whole."""
    extent = stage.reduce_axes[-1].extent.value
    return extent is not None and 0 < extent <= _LONGEST_UNROLLED_WINDOW


def _elementwise_tile(script: Script, stages: Sequence[Stage], extents: Sequence[int]) -> Tile:
    lead = stages[-1]
    store = script.nest[lead.name].store
    accesses = [_addresses(script, stage) for stage in stages]
    choosing = [axis for axis in switch_axes(lead) if len(stages) == 1 and stride_of(accesses[-1][1], axis) != 1]
    switches = tuple(map(lead.axes.index, choosing[-2:]))
    free = [
        axis for axis in range(lead.rank) if axis not in switches and not (store and lead.axes[axis] in store.serial)
    ]
    if not free:
        return Tile(switches=switches)
    lanes, work = script.target.lanes, sum(instructions(stage.body) for stage in stages)
    reads = [address for addresses, _ in accesses for address in addresses]
    contiguous = [axis for axis in free if stride_of(accesses[-1][1], lead.axes[axis]) == 1 and extents[axis] > 1]
    vector = contiguous[-1] if contiguous else free[-1]
    if not contiguous and work < _LIGHT_BODY:
        return Tile(switches=switches)
    crossing = [address for address in reads if stride_of(address, lead.axes[vector]) > LONGEST_SHUFFLED_STRIDE]
    for row in reversed(free):
        if extents[row] > 1 and any(stride_of(address, lead.axes[row]) == 1 for address in crossing):
            return Tile(vector, lanes, row, min(lanes, extents[row]), switches)
    vectors = 1
    if not switches and not any(stage.axes[vector] in tested_axes(stage.body) for stage in stages):
        vectors = CHAINS if any(is_long_chain(stage.body) for stage in stages) else 2 if work < _LIGHT_BODY else 1
    return Tile(vector, lanes * vectors, switches=switches)
