"""Schedules a reduction over blocks of keys, whose terms are stages of their own, as an online softmax's are.

parallel batch, block of rows:
    for each block of keys:   pack the keys and the values, which then stay in the second-level cache
        for a few rows:       scores, their softmax, the product with the values; add that to what is carried
    finish the rows
"""

from einfuse._backends.cpu.schedule.inner import cut_vector, open_tiles
from einfuse._backends.cpu.schedule.rows import clusters_of, schedule_cluster
from einfuse._backends.cpu.schedule.single import schedule_at
from einfuse._backends.cpu.schedule.tiles import Tile, tensorized_tile
from einfuse._backends.script import Loops, Script, extents_of, following, reused_row
from einfuse._cost.cycles import CACHE_SHARE
from einfuse._expr.index import Index, ceil_div, maximum, product, round_up
from einfuse._schedule.nest import Kind
from einfuse._tensor.contraction import product_of
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import estimate

_ROWS_A_STEP = 12  # a multiple of the usual micro-kernels' rows, whose scores stay in the first-level cache
_MOST_ROWS = 384  # they repay packing many times over, and more would skip fewer masked keys
_TASKS_A_THREAD = 4  # a causal mask makes them uneven


def schedule_attention(script: Script, carried: Stage) -> None:
    kernel, shared = script.kernel, script.kernel.shared
    leader, inner = kernel.aligned[-1], [x for x in clusters_of(script) if x[-1] not in kernel.aligned]
    row = reused_row(script.nest, carried.name, shared)
    loops, step = Loops(script, leader), _rows_a_step(script)
    for axis in sorted(range(shared), key=lambda axis: axis == row):
        loops.cut(axis, _block_of_rows(script, carried, row, step) if axis == row else 1, Kind.PARALLEL)
    task = loops.site
    assert task is not None
    own = loops
    if leader != carried.name:
        schedule_cluster(script, [leader], loops, extents_of(script.stage(leader))[: carried.rank])
        script.place(carried.name, task, shared)
        own = Loops(script, carried.name)
    for axis in range(shared):
        if axis != row:
            own.take(axis)
    own.take(carried.rank)
    keys = own.site
    own.cut(row, step)
    site, tile = own.site, Tile(carried.rank - 1, script.target.lanes)
    assert site is not None
    open_tiles(own, tile)
    cut_vector(own, tile)
    own.take(carried.rank - 1, Kind.VECTOR)
    own.finish()

    outer = {axis: following(script.nest, carried.name, axis) for axis in (*range(shared), carried.rank)}
    for names in reversed(inner):
        script.place(names[-1], site, 0)
        stage = script.stage(names[-1])
        lengths = {places.get(stage.name): step if axis == row else 1 for axis, places in outer.items()}
        extents = [min(lengths.get(axis, n), n) for axis, n in enumerate(extents_of(stage)[: stage.rank])]
        for pack in schedule_cluster(script, names, Loops(script, stage.name), extents):
            is_local = any(operand.name in script.nest.by_name for operand in script.stage(pack).operands)
            schedule_at(script, pack, site if is_local else keys)


def _rows_a_step(script: Script) -> int:
    products = [(stage, roles) for stage in script.kernel.stages if (roles := product_of(stage))]
    tiles = [tensorized_tile(script, stage, roles, extents_of(stage)) for stage, roles in products]
    return max((found[0].rows for found in tiles if found), default=_ROWS_A_STEP)


def _block_of_rows(script: Script, carried: Stage, row: int, step: int) -> Index:
    """Equal blocks, whose sums stay in cache beside the panels, and enough of them for every thread."""
    room = int(script.target.l2_bytes * CACHE_SHARE) // 3 // (max(estimate(carried.shape[-1]), 1) * carried.dtype.bytes)
    rows, most = carried.shape[row], max(min(room, _MOST_ROWS), step)
    others = maximum(product(n for axis, n in enumerate(carried.shape[:-1]) if axis != row), 1)
    blocks = maximum(
        ceil_div(rows, most), ceil_div(_TASKS_A_THREAD * script.threads, others) if script.threads > 1 else 1
    )
    return maximum(round_up(ceil_div(rows, maximum(blocks, 1)), step), step)
