"""Packs a contraction's panels, and prefetches the next one while this one is used."""

import itertools
from collections.abc import Sequence

from einfuse._backends.cpu.schedule.tiles import Tile
from einfuse._backends.script import Script, address_of, stride_of
from einfuse._base.limits import ALIGNMENT
from einfuse._cost.cycles import STREAMS
from einfuse._expr.index import ONE, ZERO, Index, IndexLike, as_index, ceil_div, maximum, minimum, product
from einfuse._expr.scalar import Read
from einfuse._schedule.nest import Kind, Site
from einfuse._schedule.steps import Pack, Prefetch
from einfuse._tensor.contraction import Roles, dots_of
from einfuse._tensor.ir import Stage, flatten, indices_of, row_major_strides
from einfuse._tensor.kernel import Param
from einfuse._tensor.patterns import has_conditions

_ROWS_TO_REPAY_A_COPY = 48  # of a panel that could be read where it lies
_BYTES_AHEAD = 32 << 10  # further ahead gains nothing


def is_worth_packing(stage: Stage, read: Read, roles: Roles, rows: int) -> bool:
    """Constants are always packed; other panels if they are strided or used by many rows."""
    contiguous = stride_of(address_of(read), stage.axes[stage.rank - 1]) == 1
    return roles.has_weights or not contiguous or rows >= _ROWS_TO_REPAY_A_COPY


def pack_panels(script: Script, name: str, roles: Roles, tile: Tile, rows: int) -> list[str]:
    """Returns the new stages."""
    stage, packs = script.stage(name), []
    width = tile.width // (STREAMS if not roles.rows and not tile.width % (STREAMS * script.lanes(stage)) else 1)
    for read in roles.panels if not has_conditions(stage.body) else ():
        number = script.stage(name).reads.index(read)
        if is_worth_packing(stage, read, roles, rows):
            outer = [axis for axis in roles.batch if stage.axes[axis] in read.vars]
            inner = [axis for axis in range(stage.rank, len(stage.all_axes)) if stage.all_axes[axis] in read.vars]
            packs.append(f"{name}_{number}")
            widens = read.dtype.is_half and not roles.has_weights and not dots_of(stage)  # once, for all the rows
            script.add(Pack(name, number, packs[-1], (*outer, *inner, stage.rank - 1), width, len(outer), widens))
    return packs


def turn_of(stage: Stage, roles: Roles, tile: Tile, sizes: Sequence[IndexLike]) -> tuple[Index, Index]:
    """The number of a register tile among those of a block of these sizes, and how many there are."""
    turn, turns = ZERO, ONE
    for axis in roles.rows:
        size, unit = as_index(sizes[axis]), tile.rows if axis == tile.row else 1
        count = ceil_div(size, unit)
        turn, turns = turn * count + stage.axes[axis].index % size // unit, turns * count
    return turn, maximum(turns, 1)


def prefetch_panels(
    script: Script,
    name: str,
    packs: Sequence[str],
    tile: Tile,
    turn: Index,
    turns: Index,
    ahead: Index | None = None,
    depth: int | None = None,
) -> None:
    """Weights arrive cold. Each of the `turns` tiles that use a panel fetches its share of the one that comes next.

    `turn` numbers those tiles. `ahead` is the distance to the next panel and `depth` the steps taken along each, where
    the reduction is cut into blocks.
    """
    block = script.nest[name]
    stage = block.stage
    loops = [x for x in block.loops if block.reduces(x) and x.kind is Kind.SERIAL and x.name != block.tensorized]
    for read, loop in itertools.product(stage.reads, loops[-1:] if tile.row is not None else ()):
        if read.source.name in packs and all(axis in read.vars for axis in stage.reduce_axes):
            extents = [axis.extent for axis in stage.reduce_axes]
            step, steps = flatten(indices_of(stage.reduce_axes), row_major_strides(extents)), product(extents)
            start = address_of(read) - stage.axes[-1].index % tile.width - step * tile.width
            # A lone tile would fetch a whole panel ahead, which a long one would push out of the cache again.
            near = minimum(steps * tile.width, _BYTES_AHEAD // stage.dtype.bytes)
            start += (steps * tile.width - near) * minimum(turns - 1, 1) + near if ahead is None else ahead
            if depth is not None:
                start, step, steps = start + step // depth * depth * tile.width, step % depth, steps * 0 + depth
            share, line = ceil_div(tile.width, turns), ALIGNMENT // stage.dtype.bytes
            if share.value is None:
                # Two lines an iteration, which is the whole share unless there turns out to be just one turn.
                share = minimum(share, max(2 * line // loop.step.hi, 1) if tile.unit is None else tile.width // 4)
            address = start + turn * (steps * tile.width // turns) + step * share
            for offset in range(0, share.hi * loop.step.hi, line):
                script.add(Prefetch(name, loop.name, read.source.name, address + offset))


def prefetch_tile(script: Script, site: Site, tile: Tile) -> None:
    """Before a tile's products, start fetching the lines that its last stage will read and write."""
    block = script.nest[site.stage]
    stage = block.stage
    if tile.row is None or tile.vector is None or block.store is None:
        return
    row, column = stage.axes[tile.row], stage.axes[tile.vector]
    accesses = [(read.source.name, read.indices[0]) for read in stage.reads if isinstance(read.source, Param)]
    for tensor, address in [(stage.name, block.store.address), *accesses]:
        regular = not address.lookups and address.vars.isdisjoint(stage.reduce_axes)
        if regular and address.stride(column) is ONE and (stride := address.stride(row)) and stride is not ZERO:
            for place, offset in itertools.product(
                range(tile.rows), range(0, tile.width, ALIGNMENT // stage.dtype.bytes)
            ):
                script.add(Prefetch(stage.name, site.loop, tensor, address + stride * place + offset))
