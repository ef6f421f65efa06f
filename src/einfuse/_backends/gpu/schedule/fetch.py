"""Copies tiles into shared memory with all the threads of a block, and transposes through it."""

from collections.abc import Sequence
from math import prod

from einfuse._backends.gpu.schedule.draft import GpuDraft, Threads, vector_width
from einfuse._backends.gpu.schedule.rows import BLOCK
from einfuse._expr.index import ZERO
from einfuse._schedule.nest import Kind, Site
from einfuse._schedule.steps import ComputeAt, Pack, StorageAlign
from einfuse._target.gpu import WARP
from einfuse._tensor.patterns import estimate

_SHORTEST_TRANSPOSED = 16
_UNROLLED_STEPS = 128


def fetch(draft: GpuDraft, name: str, site: Site, tile: Sequence[int], threads: Threads, padding: int) -> None:
    """`tile` has the lengths of the copy's last axes. Threads run along the one that is contiguous in memory."""
    stage = draft.stage(name)
    axes = list(range(stage.rank - len(tile), stage.rank))
    along = next((axis for axis in reversed(axes) if draft.step_along(stage.body, stage.axes[axis]) == 1), None)
    draft.add(ComputeAt(name, site.stage, site.loop))
    if padding and len(tile) > 1:
        draft.add(StorageAlign(name, stage.rank - 2, 2 * padding, padding))
    width = 1
    if along is not None:
        most = min(prod(tile) // prod(threads), vector_width(ZERO + tile[along - axes[0]], stage.dtype.bytes, 8))
        width = vector_width(stage.shape[along], stage.dtype.bytes, most) if padding != 1 else 1
        axes.sort(key=lambda axis: axis == along)
    loops = draft.loop_names(name, axes)
    draft.order(name, *loops)
    _, y, x, inner = draft.cut(name, loops, *threads, width)
    draft.mark(name, {y: Kind.THREAD_Y, x: Kind.THREAD_X, inner: Kind.VECTOR})
    draft.unroll(name, _UNROLLED_STEPS)


def schedule_transpose(draft: GpuDraft, name: str) -> bool:
    """An element-wise stage that reads across memory takes square tiles, so both its reads and writes are runs."""
    stage = draft.stage(name)
    if stage.rank < 2 or draft.gpu.most_threads < BLOCK or estimate(stage.shape[-1]) < _SHORTEST_TRANSPOSED:
        return False
    crossing = [
        (place, read)
        for read in stage.reads
        if (draft.step_along(read, stage.axes[-1]) or 0) >= _SHORTEST_TRANSPOSED
        for place, axis in enumerate(stage.axes)
        if draft.step_along(read, axis) == 1 and estimate(axis.extent) >= _SHORTEST_TRANSPOSED
    ]
    if not crossing or not draft.choose(name, "transpose", (True, False), True):
        return False
    (along, read), last, copy, threads = crossing[0], stage.rank - 1, f"{name}_tile", (BLOCK // WARP, WARP)
    others = [place for place, axis in enumerate(stage.axes[:last]) if place != along and axis in read.vars]
    draft.add(Pack(name, stage.reads.index(read), copy, (*others, last, along)))
    rows, turns, y = draft.cut(name, draft.loop_names(name, [along]), WARP // threads[0], threads[0])
    columns, x = draft.cut(name, draft.loop_names(name, [last]), WARP)
    draft.order(name, rows, columns, turns, y, x)
    blocks = draft.fused(name, [loop.name for loop in draft.nest[name].visible[:-3]])
    draft.mark(name, {blocks: Kind.BLOCK_X, turns: Kind.UNROLL, y: Kind.THREAD_Y, x: Kind.THREAD_X})
    fetch(draft, copy, Site(name, blocks), (WARP, WARP), threads, padding=1)
    return True
