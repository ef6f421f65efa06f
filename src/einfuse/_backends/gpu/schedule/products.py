"""Schedules a contraction inside the stage that finishes it.

    blocks, virtual threads, threads:
        for each step of `depth` terms:  fetch both operands' tiles into shared memory;  accumulators += products
        finish the accumulators

Rows that are neighbouring axes become one, and so do the terms, which makes a convolution an implicit product.
"""

from math import prod

from einfuse._backends.gpu.schedule.draft import GpuDraft, power_of_two
from einfuse._backends.gpu.schedule.fetch import fetch
from einfuse._backends.gpu.schedule.tiles import BlockTile, cycles, tiles_for
from einfuse._backends.script import depth_of, extents_of
from einfuse._base.errors import ScheduleError
from einfuse._schedule.gpu.tensor_cores import DEPTH, QUAD, half_factors
from einfuse._schedule.nest import Kind, Site
from einfuse._schedule.steps import CacheWrite, ComputeAt, DoubleBuffer, Pack, Tensorize
from einfuse._target.gpu import WARP
from einfuse._tensor.contraction import is_constant, product_of, reduced_reads
from einfuse._tensor.ir import Stage

_FEWEST_ROWS = 4
_FEWEST_COLUMNS = 4
_TILES_SEARCHED = 48
_BYTES_OF_PADDING = 16  # keeps rows aligned, and on other banks


def row_axes(stage: Stage) -> list[int]:
    """The last run of neighbouring rows, if the stage is a contraction with enough reuse for shared memory."""
    if (roles := product_of(stage)) is None or not roles.rows:
        return []
    last, extents = roles.rows[-1], extents_of(stage)
    run = [axis for axis in roles.rows if set(range(axis, last)) <= set(roles.rows)]
    is_large = prod(extents[axis] for axis in run) >= _FEWEST_ROWS and extents[stage.rank - 1] >= _FEWEST_COLUMNS
    return run if is_large else []


def with_host(draft: GpuDraft, core: str, host: str | None) -> tuple[str, str]:
    """A contraction that nothing finishes is finished by a copy."""
    if host is None:
        draft.add(CacheWrite(core, f"{core}_sum"))
    return (f"{core}_sum", core) if host is None else (core, host)


def schedule_product(draft: GpuDraft, core: str, host: str | None) -> bool:
    stage, gpu = draft.stage(core), draft.gpu
    rows, extents = row_axes(stage), extents_of(stage)
    tiles = tiles_for(gpu, stage.dtype.bytes, bool(gpu.units and half_factors(stage)))
    if not rows or not tiles:
        return False
    height, width = prod(extents[axis] for axis in rows), extents[stage.rank - 1]
    batch = prod(extents[: stage.rank]) // height // width
    tiles.sort(key=lambda tile: cycles(tile, gpu, batch, height, width, depth_of(stage)))
    tile = draft.choose(core, "tile", tiles[:_TILES_SEARCHED], tiles[0])
    core, host = with_host(draft, core, host)
    outer = tile_product(draft, core, host, rows, tile, is_alone=True)
    draft.mark(host, {draft.fused(host, outer): Kind.BLOCK_X})
    return True


def tile_product(draft: GpuDraft, core: str, host: str, rows: list[int], tile: BlockTile, is_alone: bool) -> list[str]:
    """Returns the host's loops over tiles; the last two are those of rows and of columns.

    If it `is_alone` in its launch, it has virtual threads and may have double buffers.
    """
    outer, site = (_spread_over_warps if tile.on_tensor_cores else _spread_over_threads)(
        draft, host, rows, tile, is_alone
    )
    stage = draft.stage(core)
    depths = [depth for depth in (4, 8, 16, 32, 64) if depth % DEPTH == 0 or not tile.on_tensor_cores]
    depth = draft.choose(core, "depth", depths, power_of_two(depth_of(stage), depths[0], tile.depth))
    terms = draft.loop_names(core, range(stage.rank, len(stage.all_axes)))
    row_loops, column_loops = draft.loop_names(core, rows), draft.loop_names(core, [stage.rank - 1])
    steps, *inner = draft.cut(core, terms, *((depth // DEPTH, DEPTH) if tile.on_tensor_cores else (depth,)))
    inner += [draft.cut(core, loops, run)[1] for loops, run in zip((row_loops, column_loops), tile.runs, strict=True)]
    draft.order(core, steps, *inner)
    draft.mark(core, dict.fromkeys(inner, Kind.UNROLL))
    if tile.on_tensor_cores:
        draft.add(Tensorize(core, inner[1]))
    draft.add(ComputeAt(core, site.stage, site.loop))
    doubles = is_alone and draft.choose(core, "double buffer", (True, False), depth_of(stage) > depth)
    _fetch_operands(draft, core, Site(core, steps), rows[0], tile, depth, doubles)
    return outer


def _spread_over_threads(
    draft: GpuDraft, host: str, rows: list[int], tile: BlockTile, is_alone: bool
) -> tuple[list[str], Site]:
    columns = draft.loop_names(host, [draft.stage(host).rank - 1])
    row = draft.cut(host, draft.loop_names(host, rows), tile.rows // tile.runs[0], tile.threads[0], tile.runs[0])
    column = draft.cut(host, columns, tile.columns // tile.runs[1], tile.threads[1], tile.runs[1])
    others = draft.order(host, *(loop for pair in zip(row, column, strict=True) for loop in pair))
    draft.mark(host, dict.fromkeys((row[1], column[1]) if is_alone else (), Kind.VIRTUAL_THREAD))
    draft.mark(host, {row[2]: Kind.THREAD_Y, column[2]: Kind.THREAD_X, row[3]: Kind.UNROLL, column[3]: Kind.VECTOR})
    return [*others, row[0], column[0]], Site(host, column[2])


def _spread_over_warps(draft: GpuDraft, host: str, rows: list[int], tile: BlockTile, _: bool) -> tuple[list[str], Site]:
    """As tensor cores hold accumulators: a row for each quad of threads, and two columns for each of its members."""
    columns = draft.loop_names(host, [draft.stage(host).rank - 1])
    row = draft.cut(host, draft.loop_names(host, rows), tile.threads[0], tile.rows, WARP // QUAD)
    *column, pair = draft.cut(host, columns, tile.threads[1], tile.columns // 2, QUAD, 2)
    others = draft.order(host, *(loop for both in zip(row, column, strict=True) for loop in both), pair)
    warps, lanes = (draft.fused(host, [row[level], column[level]]) for level in (1, 3))
    draft.mark(host, dict.fromkeys((row[2], column[2]), Kind.VIRTUAL_THREAD))
    draft.mark(host, {warps: Kind.THREAD_Y, lanes: Kind.THREAD_X, pair: Kind.VECTOR})
    return [*others, row[0], column[0]], Site(host, lanes)


def _fetch_operands(
    draft: GpuDraft, core: str, site: Site, row: int, tile: BlockTile, depth: int, doubles: bool
) -> None:
    """Tensor cores take pairs of terms, and threads take runs of rows and of columns; those are innermost in a tile."""
    copies: list[str] = []
    while reads := [read for read in reduced_reads(draft.stage(core)) if read.source.name not in copies]:
        stage, read, name = draft.stage(core), reads[-1], f"{core}_tile{len(copies)}"
        lengths = {stage.rank: depth, row: tile.height, stage.rank - 1: tile.width}
        inner = [axis for axis in lengths if stage.all_axes[axis] in read.vars][:: -1 if tile.on_tensor_cores else 1]
        order = (*(x for x, axis in enumerate(stage.axes) if x not in lengths and axis in read.vars), *inner)
        if len(inner) > 2:
            raise ScheduleError(f"{read} is neither a row nor a column")
        if is_constant(read) and all(stage.all_axes[axis].extent.value for axis in order):
            draft.add(Pack(core, stage.reads.index(read), f"{name}_packed", order))
            stage = draft.stage(core)
            read = next(read for read in stage.reads if read.source.name == f"{name}_packed")
        draft.add(Pack(core, stage.reads.index(read), name, order))
        fetch(draft, name, site, [lengths[axis] for axis in inner], tile.block, _BYTES_OF_PADDING // read.dtype.bytes)
        copies.append(name)
    for name in copies if doubles else ():
        draft.add(DoubleBuffer(name))
