"""Schedules a contraction with its epilogue as one launch, blocked for the second-level cache.

    parallel batch, block of rows, panel, tile of rows:      the block stays in cache and the panels stream past it
        tile = sum over k ...;  epilogue(tile)

If even a few rows are too long for the cache, the reduction is cut too, and accumulators are carried in scratch.
"""

from collections.abc import Sequence
from math import prod

from einfuse._backends.cpu.schedule.blocking import Blocking
from einfuse._backends.cpu.schedule.inner import cut_vector, fill_tile, open_tiles
from einfuse._backends.cpu.schedule.panels import pack_panels, prefetch_panels, prefetch_tile
from einfuse._backends.cpu.schedule.single import schedule_at
from einfuse._backends.cpu.schedule.tiles import Tile
from einfuse._backends.script import Loops, Script, depth_of, even_size, extents_of, parts
from einfuse._cost.cycles import SHARE_THAT_STAYS
from einfuse._cost.loops import makespan
from einfuse._schedule.nest import Kind, Site
from einfuse._tensor.contraction import product_of
from einfuse._tensor.patterns import estimate

_PANELS_TO_STREAM_ROWS = 0.25  # what it costs each group to read the rows again
_BLOCKS_A_THREAD = 8  # with so many, blocks alone share the work evenly


def schedule_product(script: Script, names: Sequence[str], attached: Sequence[str]) -> None:
    """`names` have one shape, and some of them are contractions; `attached` are computed for their operands."""
    cores = {name: found for name in names if (found := product_of(script.stage(name)))}
    core = max(cores, key=lambda name: prod(extents_of(script.stage(name))))
    blocking = Blocking(script, script.stage(core), cores[core], sum(depth_of(script.stage(name)) for name in cores))
    packs = {name: pack_panels(script, name, cores[name], blocking.tile, blocking.rows) for name in cores}
    loops = Loops(script, names[-1])
    for axis in cores[core].batch:
        loops.take(axis, Kind.PARALLEL)
    block_site = panel_site = None
    if blocking.steps is not None:
        _carried(loops, names, core, blocking, packs[core])
    else:
        block_site, panel_site = _direct(loops, names, blocking)
        for name in cores:
            if (cores[name].has_weights or panel_site is None) and not blocking.resident:
                prefetch_panels(script, name, packs[name], blocking.tile, *blocking.turn(script.stage(name)))
    computed = [pack for name in cores if not cores[name].has_weights for pack in packs[name]]
    if any(panel_site or x.name in attached for name in computed for x in script.stage(name).operands):
        block_site = None  # what a pack may need must be whole before it
    for name in reversed([*attached, *computed]):
        schedule_at(script, name, panel_site if name in computed else block_site)


def _direct(loops: Loops, names: Sequence[str], blocking: Blocking) -> tuple[Site | None, Site | None]:
    """Returns where the operands of a block and of a panel are best computed; None means in launches of their own."""
    block_site = blocking.open_block(loops)
    plenty = blocking.blocks >= _BLOCKS_A_THREAD * loops.script.threads
    kind = Kind.SERIAL if plenty else Kind.PARALLEL
    cut_vector(loops, blocking.tile, kind)
    panel_site = loops.site
    open_tiles(loops, blocking.tile, kind)
    if (site := loops.site) and blocking.streams_its_result:
        prefetch_tile(loops.script, site, blocking.tile)
    fill_tile(loops, blocking.tile, names[:-1], blocking.stage.rank)
    return block_site if plenty else None, panel_site if blocking.is_one_block and blocking.roles.batch else None


def _carried(loops: Loops, names: Sequence[str], core: str, blocking: Blocking, packs: list[str]) -> None:
    """Each task takes a block of rows and a group of panels through every block of the reduction."""
    script, tile, stage = loops.script, blocking.tile, blocking.stage
    assert blocking.steps is not None
    column, group = stage.rank - 1, _panels_a_group(script, blocking)
    loops.cut(column, group * tile.width, Kind.PARALLEL)
    blocking.open_block(loops)
    site = loops.site
    assert site is not None
    for name in names:
        own = loops if name == names[-1] else Loops(script, name)
        if own is not loops:
            script.place(name, site, stage.rank)
        if name == core:
            for axis in blocking.roles.batch:
                own.take(axis)
            own.cut(stage.rank, blocking.steps)
            cut_vector(own, tile)
            open_tiles(own, tile)
            fill_tile(own, tile)
        else:
            flat = Tile(column, tile.width)
            open_tiles(own, flat)
            cut_vector(own, flat)
            fill_tile(own, flat)
    if packs:
        stage, depth = script.stage(core), depth_of(stage)
        steps = blocking.steps * depth // extents_of(stage)[stage.rank]
        # After a group's last panel comes the next block of steps in its first.
        is_last = (stage.axes[column].index // tile.width % group + 1) // group
        ahead = (is_last * (steps - group * depth) + depth) * tile.width
        prefetch_panels(script, core, packs, tile, *blocking.turn(stage), ahead, steps)


def _panels_a_group(script: Script, blocking: Blocking) -> int:
    """As many as have accumulators that stay in cache, in groups that the threads can share evenly."""
    stage, tile = blocking.stage, blocking.tile
    panels = parts(extents_of(stage)[stage.rank - 1], tile.width)
    accumulators = stage.dtype.bytes * tile.width * tile.rows * estimate(blocking.turn(stage)[1])
    most = max(int(script.target.l2_bytes * SHARE_THAT_STAYS) // accumulators, 1)

    def time(group: int) -> float:
        widths = [min(group, panels - first) + _PANELS_TO_STREAM_ROWS for first in range(0, panels, group)]
        return makespan([rows * width for width in widths for rows in blocking.heights()], script.threads)

    return min({even_size(panels, size) for size in range(1, min(most, panels) + 1)}, key=time)
