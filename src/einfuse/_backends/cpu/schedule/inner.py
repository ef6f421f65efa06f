"""Writes the loops of stages that share one innermost tile: a leader, and the mates that are computed inside it."""

from collections.abc import Sequence
from math import prod

from einfuse._backends.cpu.schedule.tiles import CHAINS, Tile, is_window
from einfuse._backends.script import IRREGULAR, Loops, Script, address_of, extents_of, stride_of
from einfuse._cost.micro_kernel import LONGEST_PLAIN_PRODUCT
from einfuse._expr.index import Axis
from einfuse._expr.scalar import Read
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Pack, Tensorize
from einfuse._schedule.tensorize import unit_for
from einfuse._target.units import Unit
from einfuse._tensor.contraction import block_dots_of, is_constant, product_of
from einfuse._tensor.ir import Stage, tensor_of
from einfuse._tensor.patterns import axes_in, estimate, has_conditions, instructions, is_long_chain

_LONGEST_UNROLLED_EPILOGUE = 160  # instructions; a longer one loops over the tile's rows
_PRODUCTS_AN_ITERATION = 64  # they hide the loop's own instructions, and fit the cache of decoded ones
_MOST_PRODUCTS_SHARING_LOADS = 8  # of a step, beside which there are registers for those of the next
_MOST_STEPS, _ITERATIONS_TO_HIDE_A_TAIL = 4, 16
_FIELDS_IN_A_BYTE = (2, 4)  # unrolling these makes their shifts constants


def open_tiles(loops: Loops, tile: Tile, kind: Kind = Kind.SERIAL) -> None:
    """The loops over whole tiles, for the output axes that still need them."""
    stage = loops.script.stage(loops.stage)
    for axis in range(stage.rank):
        if axis == tile.row:
            loops.cut(axis, tile.rows, kind)
        elif axis != tile.vector and axis not in tile.switches:
            loops.take(axis, kind)


def fill_tile(loops: Loops, tile: Tile, mates: Sequence[str] = (), shared: int = 0) -> None:
    """Attach the mates in the last loop made, and make everyone's loops inside one tile."""
    site = loops.site
    for name in mates:
        assert site is not None
        loops.script.place(name, site, shared)
        own = Loops(loops.script, name)
        open_tiles(own, tile)
        cut_vector(own, tile)
        fill_tile(own, tile)
    stage = loops.script.stage(loops.stage)
    if stage.reducer is None:
        _elementwise(loops, stage, tile, after_mates=bool(mates))
    else:
        _reduction(loops, stage, tile)
    loops.finish()
    _pack_strided_constants(loops.script, loops.stage, tile)


def cut_vector(loops: Loops, tile: Tile, kind: Kind = Kind.SERIAL) -> None:
    if tile.vector is not None and tile.vector < loops.script.stage(loops.stage).rank:
        loops.cut(tile.vector, tile.width, kind)


def _elementwise(loops: Loops, stage: Stage, tile: Tile, after_mates: bool) -> None:
    vectorized = tile.vector is not None and tile.vector < stage.rank
    length = (2 + instructions(stage.body)) * tile.rows * tile.width // loops.script.target.lanes
    for axis in tile.switches:
        loops.take(axis, Kind.UNROLL)
    if tile.row is not None:
        transposes = tile.vector is not None and any(
            stride_of(address_of(read), stage.axes[tile.row]) == 1 for read in stage.reads if tile.vector < stage.rank
        )
        unrolls = length <= _LONGEST_UNROLLED_EPILOGUE or (transposes and not after_mates)
        side_by_side = CHAINS * loops.script.target.lanes // tile.width
        if not unrolls and 1 < side_by_side < tile.rows and is_long_chain(stage.body):
            loops.cut(tile.row, side_by_side)
            unrolls = True
        loops.take(tile.row, Kind.UNROLL if unrolls else Kind.SERIAL)
    if vectorized:
        assert tile.vector is not None
        loops.take(tile.vector, Kind.VECTOR)


def _reduction(loops: Loops, stage: Stage, tile: Tile) -> None:
    across = tile.vector is not None and tile.vector >= stage.rank
    *outer, last = sorted(range(stage.rank, len(stage.all_axes)), key=lambda axis: axis == tile.vector)
    products = tile.rows * max(tile.width // loops.script.lanes(stage), 1)
    taps = outer[-1:] if not across and _unrolls_two_taps(loops.script, stage, tile, products) else []
    for axis in outer[: len(outer) - len(taps)]:
        loops.take(axis)
    if across:
        loops.cut(last, tile.width)
    elif (
        tile.unit
        and tile.row is not None
        and unit_for(loops.script.target, stage, stage.axes[tile.row], stage.axes[-1])
    ):
        tensorize(loops, last, tile.unit)
    elif is_window(stage) and not product_of(stage) and not loops.script.nest[stage.name].hints:
        if tile.row is not None:
            loops.take(tile.row, Kind.UNROLL)
        for axis in (*taps, last):
            loops.take(axis, Kind.UNROLL)
    else:
        loops.cut(last, unrolled_steps(stage, tile, products))
        for axis in (*taps, last):
            loops.take(axis, Kind.UNROLL)
    if tile.row is not None:
        loops.take(tile.row, Kind.UNROLL)
    if tile.vector is not None:
        loops.take(tile.vector, Kind.VECTOR)


def tensorize(loops: Loops, axis: int, unit: Unit) -> None:
    """The last loops of a reduction axis: over the unit's instructions, and over the words of one."""
    loops.cut(axis, unit.words)
    loops.take(axis)
    assert loops.site is not None
    loops.script.add(Tensorize(loops.stage, loops.site.loop))


def _unrolls_two_taps(script: Script, stage: Stage, tile: Tile, products: int) -> bool:
    """The axis around an unrolled window is unrolled too if the rows then share loads, or if its loop is tiny."""
    if tile.unit or tile.row is None or len(stage.reduce_axes) < 2 or not is_window(stage):
        return False
    (outer, inner), row = stage.reduce_axes[-2:], stage.axes[tile.row]
    taps = outer.extent.hi * inner.extent.hi
    if product_of(stage):
        return taps * products <= _PRODUCTS_AN_ITERATION and unrolled_steps(stage, tile, products) == inner.extent.hi
    addresses = map(address_of, stage.reads)
    shares = any(0 < stride_of(address, outer) == stride_of(address, row) < IRREGULAR for address in addresses)
    return shares and taps + tile.rows + 2 <= script.target.registers and not script.nest[stage.name].hints


def unrolled_steps(stage: Stage, tile: Tile, products: int) -> int:
    """How many steps of the innermost reduction axis one iteration takes, to make the loop's own cost small."""
    depth = stage.reduce_axes[-1].extent.value
    if instructions(stage.body) > LONGEST_PLAIN_PRODUCT:
        return depth if depth in _FIELDS_IN_A_BYTE else 1
    # The steps of a window share loads, and keeping those in registers would spill the accumulators.
    shares = tile.row is not None and any(_overlaps(stage, read, tile.row, tile.rows) for read in stage.reads)
    if depth is not None and is_window(stage):
        return depth if depth * products <= _PRODUCTS_AN_ITERATION * (1 if shares else 3) // 2 else 1
    if shares and products > _MOST_PRODUCTS_SHARING_LOADS:
        return 1
    steps = _MOST_STEPS if _MOST_STEPS * products <= _PRODUCTS_AN_ITERATION else 2
    return steps if depth is None or depth % steps == 0 or depth > _ITERATIONS_TO_HIDE_A_TAIL * steps else 1


def _overlaps(stage: Stage, read: Read, row: int, rows: int) -> bool:
    """Whether one row of a tile reads, a few steps later, what another does."""
    by_row, by_step = (stride_of(address_of(read), axis) for axis in (stage.axes[row], stage.reduce_axes[-1]))
    return 0 < by_row < min(extents_of(stage)[-1], _MOST_STEPS) * by_step and by_step <= rows * by_row


def _pack_strided_constants(script: Script, name: str, tile: Tile) -> None:
    """Rearranging a constant costs nothing at run time, so it is made contiguous along the vector."""
    stage = script.stage(name)
    if tile.vector is None or tile.vector >= len(stage.all_axes) or has_conditions(stage.body):
        return
    if block_dots_of(stage):
        return  # its weights are in panels already
    vector = stage.all_axes[tile.vector]
    for number, read in enumerate(stage.reads):
        axes: list[Axis] = [axis for axis in stage.all_axes if axis in read.vars and axis is not vector]
        if is_constant(read) and stride_of(address_of(read), vector) > 1 and axes_in(read) == read.vars:
            static = all(axis.extent.value is not None for axis in (*axes, vector))
            order = tuple(map(stage.all_axes.index, [*axes, vector]))
            if static and prod(extents_of(stage)[axis] for axis in order) <= 2 * estimate(tensor_of(read).size):
                script.add(Pack(name, number, f"{name}_{number}", order))
