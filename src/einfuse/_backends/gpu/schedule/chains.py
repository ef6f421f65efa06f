"""Schedules contractions that feed each other by rows, as attention's do, in one launch.

A block takes some rows. Every stage but the last keeps them in shared memory, so scores never reach main memory.
"""

from collections.abc import Sequence

from einfuse._backends.gpu.schedule.draft import GpuDraft
from einfuse._backends.gpu.schedule.products import row_axes, tile_product, with_host
from einfuse._backends.gpu.schedule.tiles import Tile
from einfuse._base.errors import ScheduleError
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import ComputeAt, StorageAlign
from einfuse._tensor.contraction import product_of
from einfuse._tensor.patterns import estimate

Cluster = tuple[str, str | None]  # a stage, and the one that finishes it if it is a reduction
_THREADS = (16, 16)
_SHARE_FOR_ROWS = 0.7  # of the shared memory; the rest is for tiles of the operands


def schedule_chain(draft: GpuDraft, clusters: Sequence[Cluster], shared: int) -> None:
    products = [name for name, _ in clusters if shared - 1 in row_axes(draft.stage(name))]
    has_weights = any((found := product_of(draft.stage(name))) and found.has_weights for name, _ in clusters)
    if clusters[-1][0] not in products or has_weights or any(draft.nest[y or x].store for x, y in clusters[:-1]):
        raise ScheduleError("these stages are faster apart")
    held = [draft.stage(name) for name, _ in clusters[:-1]]
    row_bytes = sum(estimate(stage.shape[-1]) * stage.dtype.bytes for stage in held if stage.rank > shared)
    has_room = 2 * _THREADS[0] * row_bytes <= _SHARE_FOR_ROWS * draft.gpu.shared_bytes
    rows = draft.choose(clusters[-1][0], "rows a thread", (1, 2, 4), 1 + has_room)
    hosts: list[str] = []
    for core, host in clusters:
        if core in products:
            core, host = with_host(draft, core, host)
            tile = Tile(_THREADS, rows, 4 if estimate(draft.stage(host).shape[-1]) > 2 * _THREADS[1] else 2)
            if draft.nest[host].store is None:
                draft.add(StorageAlign(host, shared - 1, 8, 4))
            hosts.append(host)
            outer = tile_product(draft, core, host, [shared - 1], tile, is_alone=False)
        else:
            hosts += _share_among_threads(draft, core, host, shared)
    blocks = draft.fused(hosts[-1], outer[:-1])
    draft.mark(hosts[-1], {blocks: Kind.BLOCK_X})
    for name in hosts[:-1]:
        draft.add(ComputeAt(name, hosts[-1], blocks))


def _share_among_threads(draft: GpuDraft, core: str, host: str | None, shared: int) -> list[str]:
    for name in filter(None, (core, host)):
        stage = draft.stage(name)
        if stage.reducer and stage.rank > shared:
            raise ScheduleError(f"{name} reduces more than once in a row")
        if inner := draft.loop_names(name, range(shared, len(stage.all_axes))):
            draft.mark(name, {draft.cut(name, inner, _THREADS[1])[1]: Kind.THREAD_X})
        draft.mark(name, {draft.cut(name, draft.loop_names(name, [shared - 1]), _THREADS[0])[1]: Kind.THREAD_Y})
    return list(filter(None, (core, host)))
