"""Schedules products whose terms are blocks of integer dot products. Their weights are in panels of one vector.

A tile unpacks each word of its panels once for all its rows, whose dot products run side by side. With a row or
two, as for each new token, it takes several panels side by side instead, which memory then serves as several streams.
"""

import itertools
from math import prod

from einfuse._backends.cpu.schedule.inner import cut_vector, fill_tile, open_tiles
from einfuse._backends.cpu.schedule.single import schedule_at
from einfuse._backends.cpu.schedule.tiles import Tile
from einfuse._backends.interface import Variant, at_least
from einfuse._backends.script import Loops, Script, address_of, depth_of, parts
from einfuse._base.limits import ALIGNMENT
from einfuse._expr.index import ONE, ZERO, as_index, ceil_div, maximum, product
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Prefetch, Step
from einfuse._target.cpu import Target
from einfuse._tensor.contraction import Roles, block_dots_of, product_of
from einfuse._tensor.ir import flatten, indices_of, row_major_strides
from einfuse._tensor.kernel import Kernel

_FEWEST_ROWS_FOR_A_TILE = 3
_ROWS_A_TILE, _REGISTERS_A_VECTOR = 5, 16  # each result takes two registers: its sum, and its block's integer total
_STREAMS, _BLOCKS_AHEAD = 4, 6


def block_dot_variants(kernel: Kernel, target: Target, threads: int) -> list[Variant] | None:
    """None unless the kernel is such products, with stages of their shape."""
    aligned = [stage for stage in kernel.stages if stage.name in kernel.aligned]
    cores = {stage.name: product_of(stage) for stage in aligned if stage.reducer is not None}
    found = {name: roles for name, roles in cores.items() if roles and roles.has_weights}
    if not found or len(found) < len(cores) or any(stage.rank != kernel.shared for stage in aligned):
        return None
    if not all(block_dots_of(stage) for stage in aligned if stage.reducer is not None):
        return None
    many = at_least(
        product(aligned[0].shape[axis] for axis in next(iter(found.values())).rows), _FEWEST_ROWS_FOR_A_TILE
    )
    choices = [(chosen, is_many) for chosen, is_many in ((many, True), (ONE - many, False)) if chosen is not ZERO]
    return [Variant(_steps(Script(kernel, target, threads), found, is_many), chosen) for chosen, is_many in choices]


def _steps(script: Script, cores: dict[str, Roles], has_many_rows: bool) -> tuple[Step, ...]:
    names, (name, roles), target = script.kernel.aligned, next(iter(cores.items())), script.target
    loops, stage = Loops(script, names[-1]), script.stage(name)
    panels = parts(stage.shape[roles.column].hi, target.lanes)
    for axis in (*roles.batch, *roles.rows[:-1]) if has_many_rows else roles.batch:
        loops.take(axis, Kind.PARALLEL)
    if has_many_rows:
        row, vectors = roles.rows[-1], min(target.registers // _REGISTERS_A_VECTOR, panels)
        tile = Tile(
            roles.column, target.lanes * vectors, row, min(_ROWS_A_TILE - (target.registers < 32), stage.shape[row].hi)
        )
        # A block of rows stays in cache while the panels stream past it.
        row_bytes = depth_of(stage) * sum(read.dtype.bytes for read in roles.streams)
        tiles, most = ceil_div(stage.shape[row], tile.rows), max(target.l2_bytes // 2 // (row_bytes * tile.rows), 1)
        loops.cut(row, maximum(ceil_div(tiles, maximum(ceil_div(tiles, most), 1)), 1) * tile.rows, Kind.PARALLEL)
    else:
        tile = Tile(roles.column, target.lanes * max(min(_STREAMS, panels // script.threads), 1))
    cut_vector(loops, tile, Kind.PARALLEL)
    open_tiles(loops, tile)
    fill_tile(loops, tile, names[:-1], stage.rank)
    for name in () if has_many_rows else cores:
        _prefetch(script, name, cores[name], tile)
    for attached in reversed([x.name for x in script.kernel.stages if x.name not in names]):
        schedule_at(script, attached, None)
    return tuple(script.steps)


def _prefetch(script: Script, name: str, roles: Roles, tile: Tile) -> None:
    """Each stream runs some blocks ahead, and from the end of its panel on into the same one of the next tile."""
    block, lanes = script.nest[name], script.target.lanes
    stage, steps, streams = block.stage, depth_of(block.stage), tile.width // lanes
    loop = [x for x in block.loops if block.reduces(x) and x.kind is Kind.SERIAL][-1]
    column, position = stage.axes[roles.column], indices_of(stage.reduce_axes)
    step = flatten(position, row_major_strides([axis.extent for axis in stage.reduce_axes]))
    inner = [axis for axis in stage.reduce_axes if stage.all_axes.index(axis) > loop.axis]
    unrolled = prod(axis.extent.hi for axis in inner) * loop.step.hi
    ahead = min(_BLOCKS_AHEAD, steps)
    for source in dict.fromkeys(read.source for read in roles.panels):
        address = min((address_of(x) for x in roles.panels if x.source is source), key=lambda x: x.offset)
        panel = (address.substitute({column: as_index(lanes)}) - address.substitute({column: ZERO})).hi
        start = (
            address - column.index % lanes + panel * ahead // steps + (step + ahead) // steps * (streams - 1) * panel
        )
        offsets = range(0, max(panel * unrolled // steps, 1), ALIGNMENT // source.dtype.bytes)
        for stream, offset in itertools.product(range(streams), offsets):
            script.add(Prefetch(name, loop.name, source.name, start + panel * stream + offset))
