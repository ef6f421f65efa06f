"""Schedules contractions that feed each other by rows, as attention's do, in one launch.

A block takes some rows. Every stage but the last keeps them in shared memory, so scores never reach main memory. Long
rows come in blocks of keys, and what is carried from one to the next stays in registers.
"""

from collections.abc import Mapping, Sequence

from einfuse._backends.gpu.schedule.draft import GpuDraft
from einfuse._backends.gpu.schedule.products import row_axes, tile_product, with_host
from einfuse._backends.gpu.schedule.tiles import BlockTile
from einfuse._backends.script import following, reused_row
from einfuse._base.errors import ScheduleError
from einfuse._schedule.nest import Kind, Site
from einfuse._schedule.steps import ComputeAt, StorageAlign
from einfuse._tensor.contraction import product_of
from einfuse._tensor.patterns import carried_stage, estimate

Cluster = tuple[str, str | None]  # a stage, and the one that finishes it if it is a reduction
_THREADS = (16, 16)
_SHARE_FOR_ROWS = 0.5  # of the shared memory; the rest is for tiles of the operands


def schedule_chain(draft: GpuDraft, clusters: Sequence[Cluster], shared: int) -> None:
    stages, leader = [draft.stage(name) for name, _ in clusters], clusters[-1][1] or clusters[-1][0]
    carried = carried_stage(stages)
    has_weights = any((found := product_of(stage)) and found.has_weights for stage in stages)
    if (has_weights and not carried) or any(draft.nest[y or x].store for x, y in clusters[:-1]):
        raise ScheduleError("these stages are faster apart")
    row = following(draft.nest, leader, reused_row(draft.nest, leader, shared))
    if any(stage.name not in row for stage in stages):
        raise ScheduleError("these stages share no rows")
    products = [stage.name for stage in stages if row[stage.name] in row_axes(stage)]
    row_bytes = sum(
        min(estimate(x.shape[-1]), x.shape[-1].hi) * x.dtype.bytes
        for x in stages[:-1]
        if x.rank > shared + bool(carried) or x is carried
    )
    has_room = 2 * _THREADS[0] * row_bytes <= _SHARE_FOR_ROWS * draft.gpu.shared_bytes
    rows = draft.choose(clusters[-1][0], "rows a thread", (1, 2, 4), 1 + has_room)
    hosts, outer, keys = list[str](), list[str](), None
    for core, host in clusters:
        if core in products:
            axis, (core, host) = row[core], with_host(draft, core, host)
            tile = BlockTile(_THREADS, rows, 4 if estimate(draft.stage(host).shape[-1]) > 2 * _THREADS[1] else 2)
            if draft.nest[host].store is None:
                draft.add(StorageAlign(host, axis, 8, 4))
            hosts.append(host)
            outer = tile_product(draft, core, host, [axis], tile, is_alone=False)[:-1]
        elif carried and core == carried.name:
            keys = _carry(draft, core, row[core], shared, rows)
            for name in hosts:
                draft.add(ComputeAt(name, keys.stage, keys.loop))
            hosts = [core]
        else:
            for name in filter(None, (core, host)):
                outer = _share_among_threads(draft, name, row, shared + bool(carried and not keys), rows)
                hosts.append(name)
    blocks = draft.fused(hosts[-1], outer)
    draft.mark(hosts[-1], {blocks: Kind.BLOCK_X})
    for name in hosts[:-1]:
        draft.add(ComputeAt(name, hosts[-1], blocks))


def _share_among_threads(draft: GpuDraft, name: str, row: Mapping[str, int], outer: int, rows: int) -> list[str]:
    """Rows go along y, and the axes after the `outer` ones along x. Returns the loops over blocks of rows."""
    stage = draft.stage(name)
    if stage.reducer and stage.rank > outer:
        raise ScheduleError(f"{name} reduces more than once in a row")
    inner = draft.loop_names(name, range(outer, len(stage.all_axes)))
    inner = draft.cut(name, inner, _THREADS[1]) if inner else []
    _, turns, threads = draft.cut(name, draft.loop_names(name, [row[name]]), rows, _THREADS[0])
    others = draft.order(name, turns, threads, *inner)
    draft.mark(name, {threads: Kind.THREAD_Y} | dict.fromkeys(inner[1:], Kind.THREAD_X))
    return others


def _carry(draft: GpuDraft, name: str, row: int, shared: int, rows: int) -> Site:
    """Returns the loop over blocks of keys, inside which each thread updates its own share of the rows and columns."""
    (keys,) = draft.loop_names(name, [shared + 1])
    _, turns, y = draft.cut(name, draft.loop_names(name, [row]), rows, _THREADS[0])
    columns, x = draft.cut(name, draft.loop_names(name, [shared]), _THREADS[1])
    draft.order(name, keys, turns, y, columns, x)
    draft.mark(name, {turns: Kind.UNROLL, y: Kind.THREAD_Y, columns: Kind.UNROLL, x: Kind.THREAD_X})
    return Site(name, keys)
