"""Schedules a contraction with its epilogue as one launch, blocked for the second-level cache.

    parallel batch, block of rows, panel, tile of rows:      the block stays in cache and the panels stream past it
        tile = sum over k ...;  epilogue(tile)

If even a few rows are too long for the cache, the reduction is cut too, and totals are carried in scratch.
"""

from collections.abc import Sequence
from math import prod

from einfuse._autoschedule.contraction import Contraction
from einfuse._autoschedule.inner import cut_vector, fill_tile, open_tiles
from einfuse._autoschedule.panels import pack_panels, prefetch_panels, turn_of
from einfuse._autoschedule.script import Loops, Script, even_size, extents_of, parts
from einfuse._autoschedule.single import schedule_inside, schedule_root
from einfuse._autoschedule.tiles import Tile, contraction_tile
from einfuse._expr.index import Index, IndexLike, as_index, ceil_div, maximum
from einfuse._schedule.nest import Kind, Site
from einfuse._tensor.ir import Stage, tensor_of
from einfuse._tensor.patterns import estimate


def schedule_product(script: Script, names: Sequence[str], attached: Sequence[str]) -> None:
    """`names` have one shape, and some of them are contractions; `attached` are computed for their operands."""
    cores = {name: found for name in names if (found := Contraction.of(script.stage(name)))}
    core = max(cores, key=lambda name: prod(extents_of(script.stage(name))))
    blocking = _Blocking(script, script.stage(core), cores[core], sum(_depth(script.stage(name)) for name in cores))
    packs = {name: pack_panels(script, name, cores[name], blocking.tile, blocking.rows) for name in cores}
    loops = Loops(script, names[-1])
    for axis in cores[core].batch:
        loops.take(axis, Kind.PARALLEL)
    computed = [pack for name in cores if not cores[name].constant for pack in packs[name]]
    if len(cores) == 1 and blocking.cuts_depth:
        _carried(loops, names, core, blocking, packs[core])
        sites: tuple[Site | None, Site | None] = None, None
    else:
        sites = _direct(loops, names, blocking, {name: packs[name] for name in cores if cores[name].constant})
    block_site, panel_site = sites
    for name in reversed([*attached, *computed]):
        site = panel_site if name in computed else block_site if not computed else None
        if site is None:
            schedule_root(script, [name])
        else:
            script.place(name, site, 0)
            stage = script.stage(name)
            schedule_inside(script, [name], extents_of(stage)[: stage.rank])


def _depth(stage: Stage) -> int:
    return prod(extents_of(stage)[stage.rank :])


class _Blocking:
    """Rows are cut into blocks of `size` along the axis `axis`; the row axes outside it take a loop each."""

    def __init__(self, script: Script, stage: Stage, contraction: Contraction, depth: int) -> None:
        self.script, self.stage, self.contraction = script, stage, contraction
        self.extents = extents = extents_of(stage)
        target, item = script.target, stage.dtype.bytes
        self.tile = tile = contraction_tile(script, stage, contraction, extents)
        self.rows = prod(extents[axis] for axis in contraction.rows)
        dynamic = any(stage.shape[axis].value is None for axis in contraction.rows)
        columns, batch = extents[stage.rank - 1], prod(extents[axis] for axis in contraction.batch)
        row_bytes = item * depth // _overlap(stage, contraction)
        panel_bytes, weight_bytes = (
            item * depth * tile.width,
            item * depth * columns * (batch if contraction.constant else 1),
        )
        self.resident = weight_bytes <= target.l2_bytes // 4 and (dynamic or self.rows > columns)
        room = target.l2_bytes * 3 // 4 - 2 * panel_bytes
        most = max(target.l1_bytes // 2 // row_bytes, 1) if self.resident else max(room, 0) // row_bytes
        self.cuts_depth = not self.resident and most < min(self.rows, 96) and self.rows > tile.rows and depth > 256
        if self.cuts_depth:
            self.depth = even_size(
                extents[stage.rank],
                max(target.l2_bytes // 8 // (panel_bytes // extents[stage.rank]), 1),
                8 if extents[stage.rank] > 64 else 1,
            )
            most = target.l2_bytes // 4 * extents[stage.rank] // (row_bytes * self.depth)
        most = max(most, tile.rows)
        self.blocks = parts(self.rows, most)
        if self.blocks > 1 or (self.rows > 2 * columns and batch < script.threads):
            self.blocks = (
                parts(self.blocks, script.threads) * script.threads
                if self.rows >= 4 * script.threads * tile.rows
                else self.blocks
            )
        self._choose_axis(most if dynamic else parts(self.rows, self.blocks), exact=not dynamic)

    def _choose_axis(self, rows: int, exact: bool) -> None:
        self.axis: int | None = None
        self.size: IndexLike = 1
        self.count = 1  # the estimate of `size`
        for axis in reversed(self.contraction.rows):
            self.axis, extent, unit = axis, self.stage.shape[axis], self.tile.rows if axis == self.tile.row else 1
            if extent.value is None:
                most = max(rows // unit, 1)
                tiles = ceil_div(extent, unit)
                self.size, self.count = (
                    maximum(ceil_div(tiles, maximum(ceil_div(tiles, most), 1)), 1) * unit,
                    most * unit,
                )
                return
            wanted = parts(rows, unit) * unit if exact else rows
            self.size = self.count = even_size(max(extent.value, 1), wanted, unit)
            if rows < 2 * extent.value:
                return
            rows //= max(extent.value, 1)

    def open_block(self, loops: Loops) -> Site | None:
        for axis in self.contraction.rows:
            if axis == self.axis:
                loops.cut(axis, self.size, Kind.PARALLEL)
                break
            loops.take(axis, Kind.PARALLEL)
        return loops.site

    def turn(self, stage: Stage) -> tuple[Index, int]:
        """The number of a tile within its block, and how many there are."""
        cut = -1 if self.axis is None else self.axis
        sizes = [1 if axis < cut else self.size if axis == cut else extent for axis, extent in enumerate(stage.shape)]
        return turn_of(stage, self.contraction, self.tile, sizes)


def _overlap(stage: Stage, contraction: Contraction) -> int:
    """How many rows share each element of the streamed operand, as they do in a window."""
    read, extents = stage.reads[contraction.streams[0]], extents_of(stage)
    touched = prod(extent for axis, extent in zip(stage.all_axes, extents, strict=True) if axis in read.vars)
    return max(round(touched / max(estimate(tensor_of(read).size), 1)), 1)


def _direct(
    loops: Loops, names: Sequence[str], blocking: _Blocking, weights: dict[str, list[str]]
) -> tuple[Site | None, Site | None]:
    """Returns where the operands of a block and of a panel are best computed; None means in launches of their own."""
    script, tile = loops.script, blocking.tile
    block_site = blocking.open_block(loops)
    plenty = blocking.blocks >= 8 * script.threads
    kind = Kind.SERIAL if plenty else Kind.PARALLEL
    cut_vector(loops, tile, kind)
    panel_site = loops.site
    open_tiles(loops, tile, kind)
    fill_tile(loops, tile, names[:-1], blocking.stage.rank)
    for name, packs in weights.items() if not blocking.resident else ():
        prefetch_panels(script, name, packs, tile, *blocking.turn(script.stage(name)))
    return block_site if plenty else None, panel_site if blocking.blocks == 1 and blocking.contraction.batch else None


def _carried(loops: Loops, names: Sequence[str], core: str, blocking: _Blocking, packs: list[str]) -> None:
    script, tile, stage = loops.script, blocking.tile, blocking.stage
    column, outermost = stage.rank - 1, stage.rank
    blocking.open_block(loops)
    panels = parts(blocking.extents[column], tile.width)
    most = max(script.target.l2_bytes // 4 // (stage.dtype.bytes * tile.width * blocking.turn(stage)[1] * tile.rows), 1)
    groups = parts(panels, most)
    while groups * blocking.blocks % script.threads and groups < panels:
        groups += 1
    group = parts(panels, groups)
    loops.cut(column, group * tile.width, Kind.PARALLEL)
    site = loops.site
    assert site is not None
    for name in names:
        own = loops if name == names[-1] else Loops(script, name)
        if own is not loops:
            script.place(name, site, stage.rank)
        if name == core:
            for axis in blocking.contraction.batch:
                own.take(axis)
            own.cut(outermost, blocking.depth)
            cut_vector(own, tile)
            open_tiles(own, tile)
            fill_tile(own, tile)
        else:
            flat = Tile(column, script.target.lanes)
            open_tiles(own, flat)
            cut_vector(own, flat)
            fill_tile(own, flat)
    if blocking.contraction.constant:
        stage = script.stage(core)
        steps = blocking.depth * _depth(stage) // blocking.extents[outermost]
        # After a group's last panel comes the next block of steps in its first.
        is_last = (stage.axes[column].index // tile.width % group + 1) // group
        ahead = (is_last * (steps - group * _depth(stage)) + _depth(stage)) * tile.width
        prefetch_panels(script, core, packs, tile, *blocking.turn(stage), as_index(ahead), steps)
