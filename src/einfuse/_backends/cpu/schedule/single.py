"""Schedules stages that hold no contraction's cache blocking: alone at the root, or inside another's loop."""

from collections.abc import Sequence
from math import prod

from einfuse._backends.cpu.schedule.inner import cut_vector, fill_tile, open_tiles
from einfuse._backends.cpu.schedule.tiles import Tile, tile_for
from einfuse._backends.script import Loops, Script, address_of, even_size, extents_of, parts, stride_of
from einfuse._cost.cycles import STREAMS
from einfuse._cost.micro_kernel import LONGEST_PLAIN_PRODUCT
from einfuse._expr.index import ONE, ZERO, ceil_div, maximum, minimum
from einfuse._schedule.nest import Kind, Site
from einfuse._target.cpu import PAGE
from einfuse._tensor.contraction import reduced_reads
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import estimate, has_conditions, instructions

_ELEMENTS_A_TASK = 4096  # of a long row; their time hides that of taking a task
_ELEMENTS_A_SHORT_TASK = 1024  # of a stage of one axis, which has no other way to occupy the threads
_ELEMENTS_A_TRANSPOSED_TASK = 256  # of each of its tile's rows
_WIDEST_TILE = 64  # pieces are multiples of it, so only the last has a tail
_STRIP_BYTES = 8192  # of accumulators carried in the first-level cache
_ROWS_A_PASS, _ELEMENTS_A_PASS = 8, 2048  # that repay loading and storing those, in long rows and in short ones
_FEWEST_PASSES = _FEWEST_TILES = 4  # below which a strip is no better than a column of tiles


def schedule_inside(script: Script, names: Sequence[str], extents: Sequence[int]) -> None:
    """For stages of one shape, the last of which is already placed where its region has these extents."""
    loops, tile = Loops(script, names[-1]), tile_for(script, names, extents)
    open_tiles(loops, tile)
    cut_vector(loops, tile)
    fill_tile(loops, tile, names[:-1])


def schedule_at(script: Script, name: str, site: Site | None) -> None:
    """For one stage, computed at `site` or else in a launch of its own."""
    if site is None:
        schedule_root(script, [name])
    else:
        script.place(name, site, 0)
        schedule_inside(script, [name], extents_of(script.stage(name))[: script.stage(name).rank])


def schedule_root(script: Script, names: Sequence[str]) -> Site | None:
    """For stages of one shape that make one launch. Returns the innermost parallel loop."""
    *mates, name = names
    stage, store = script.stage(name), script.nest[name].store
    extents = extents_of(stage)[: stage.rank]
    loops, tile = Loops(script, name), tile_for(script, names, extents)
    if store is not None and store.serial:
        for axis in sorted(range(stage.rank), key=lambda axis: stage.axes[axis] in store.serial):
            if axis != tile.vector:
                loops.take(axis, Kind.SERIAL if stage.axes[axis] in store.serial else Kind.PARALLEL)
        tile = Tile(tile.vector, tile.width)
    reductions = [other for other in names if script.stage(other).reducer is not None]
    along_outputs = tile.vector is not None and tile.vector < stage.rank
    if len(reductions) == 1 and not along_outputs:
        tile = _with_several_streams(script, script.stage(reductions[0]), tile)
    if along_outputs and not reductions and not (store and store.serial):
        assert tile.vector is not None
        _cut_long_rows(loops, tile.vector, tile.row is not None)
    open_tiles(loops, tile, Kind.PARALLEL)
    if along_outputs and reductions and _walks_far_apart(script, reductions[0], tile, extents):
        return _strips(loops, tile, names, extents)
    if reductions:
        cut_vector(loops, tile, Kind.PARALLEL)
    outer = loops.site
    if mates and (outer is None or any(has_conditions(script.stage(other).body) for other in names)):
        # Conditions are settled by cutting loops, which cannot be done to a loop that hosts other stages.
        for mate in mates if outer is not None else ():
            assert outer is not None
            script.place(mate, outer, stage.rank)
        for mate in mates:
            schedule_inside(script, [mate], extents)
        mates = []
    cut_vector(loops, tile)
    fill_tile(loops, tile, mates, stage.rank)
    return outer


def _with_several_streams(script: Script, stage: Stage, tile: Tile) -> Tile:
    """Long rows are reduced a few at a time, since one stream cannot keep the memory busy."""
    streams = sum(all(axis in read.vars for axis in stage.all_axes if axis.extent is not ONE) for read in stage.reads)
    long_rows = stage.rank > 0 and extents_of(stage)[-1] * stage.dtype.bytes >= PAGE
    if not long_rows or not streams or has_conditions(stage.body) or instructions(stage.body) > LONGEST_PLAIN_PRODUCT:
        return tile
    row = max(range(stage.rank), key=lambda axis: (extents_of(stage)[axis] > 1, axis))
    rows = min(STREAMS // streams, estimate(stage.size) // (2 * script.threads), extents_of(stage)[row])
    return Tile(tile.vector, 2 * script.lanes(stage), row, rows) if rows > 1 else tile


def _cut_long_rows(loops: Loops, axis: int, transposes: bool) -> None:
    """Into equal pieces, outside the other loops: what depends on the piece alone is then worked out once."""
    stage = loops.script.stage(loops.stage)
    extent, most = stage.shape[axis], _ELEMENTS_A_TRANSPOSED_TASK if transposes else _ELEMENTS_A_TASK
    if stage.rank == 1:
        loops.cut(axis, _ELEMENTS_A_SHORT_TASK, Kind.PARALLEL)
    elif extent.hi > most:
        pieces = maximum(ceil_div(extent, most), 1)
        loops.cut(axis, maximum(ceil_div(extent, pieces * _WIDEST_TILE), 1) * _WIDEST_TILE, Kind.PARALLEL)


def _walks_far_apart(script: Script, name: str, tile: Tile, extents: Sequence[int]) -> bool:
    """Whether a tile's terms lie in so many distant rows that the hardware prefetcher would lose them."""
    stage = script.stage(name)
    assert tile.vector is not None
    if tile.row is not None or extents_of(stage)[-1] < _FEWEST_PASSES * _ROWS_A_PASS:
        return False
    long_rows = extents[tile.vector] >= _FEWEST_TILES * tile.width or stage.shape[tile.vector].value is None
    return long_rows and any(stride_of(address_of(read), stage.reduce_axes[-1]) > 1 for read in reduced_reads(stage))


def _strips(loops: Loops, tile: Tile, names: Sequence[str], extents: Sequence[int]) -> Site | None:
    """Each task takes a wide strip of columns down all the rows, a few rows to a pass, with its sums in cache."""
    script, stage = loops.script, loops.script.stage(names[-1])
    assert tile.vector is not None
    width, columns = 2 * script.target.lanes, stage.shape[tile.vector]
    others = parts(script.threads, prod(extents) // extents[tile.vector])
    most = _STRIP_BYTES // stage.dtype.bytes
    if columns.value is not None:
        loops.cut(tile.vector, even_size(columns.value, min(most, parts(columns.value, others)), width), Kind.PARALLEL)
    else:
        loops.cut(
            tile.vector, minimum(maximum(ceil_div(columns, others * width), 1), most // width) * width, Kind.PARALLEL
        )
    site, narrow = loops.site, Tile(tile.vector, width)
    assert site is not None
    for name in names:
        own = loops if name == names[-1] else Loops(script, name)
        if own is not loops:
            script.place(name, site, stage.rank)
            open_tiles(own, narrow)
        reduce_axes = range(stage.rank, len(script.stage(name).all_axes))
        for axis in reduce_axes[:-1]:
            own.take(axis)
        if reduce_axes:
            own.cut(
                reduce_axes[-1],
                maximum((ZERO + _ELEMENTS_A_PASS // _ROWS_A_PASS) // maximum(columns, 1), 1) * _ROWS_A_PASS,
            )
        cut_vector(own, narrow)
        fill_tile(own, narrow)
    return site
