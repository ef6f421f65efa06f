"""Schedules stages that share their outer axes and hold no contraction.

Each row of the shared axes gets some `lanes` of threads, which share its reductions and its other axes. Whichever of
the two runs along memory is threadIdx.x. An element-wise stage is the case of rows of one element.
"""

from collections.abc import Sequence

from einfuse._backends.gpu.schedule.draft import GpuDraft, power_of_two, vector_width
from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, Index, product
from einfuse._schedule.nest import Kind, Site
from einfuse._target.gpu import WARP
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import estimate, points

BLOCK = 256
_THREADS_TO_FILL_A_PROCESSOR = 1024
_TERMS_A_THREAD = 8
_UNROLLED_STEPS = 64
_MOST_VECTORS_READ = 48  # more would not fit in registers
_LANE_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def row_length(stage: Stage, shared: int) -> Index:
    return product(axis.extent for axis in stage.all_axes[shared:])


def runs_along_rows(draft: GpuDraft, stage: Stage, shared: int) -> bool:
    """Whether neighbours in memory lie within one row, and not in neighbouring ones."""
    steps = [draft.step_along(stage.body, axis) for axis in stage.all_axes]
    return not shared or (1 in steps[shared:] and steps[shared - 1] != 1)


def schedule_rows(draft: GpuDraft, names: Sequence[str], shared: int) -> None:
    """The last stage leads. Of the others, only results may have more axes than the shared ones."""
    leader, stages = names[-1], [draft.stage(name) for name in names]
    if any(stage.rank > shared and (stage.reducer or draft.nest[stage.name].store is None) for stage in stages[:-1]):
        raise ScheduleError("a row would not fit in registers")
    if (stages[-1].rank > shared and stages[-1].reducer) or (not shared and len(names) > 1):
        raise ScheduleError("there is no loop over rows")
    heaviest = max(stages, key=lambda stage: estimate(points(stage)))
    rows, length = product(heaviest.shape[:shared]), row_length(heaviest, shared)
    along = runs_along_rows(draft, heaviest, shared)
    sizes = [size for size in (64, 128, 256, 512) if size <= draft.gpu.most_threads] or [draft.gpu.most_threads]
    block = draft.choose(leader, "threads", sizes, min(BLOCK, sizes[-1]))
    lanes = 1
    if length is not ONE:
        options = [count for count in _LANE_COUNTS if count <= block]
        lanes = draft.choose(leader, "lanes", options, min(_lanes(draft, rows, length, along), block))
    row_kind, lane_kind = (Kind.THREAD_Y, Kind.THREAD_X) if along and lanes > 1 else (Kind.THREAD_X, Kind.THREAD_Y)
    widest = max(stage.dtype.bytes for stage in stages)
    is_flat = all(len(stage.all_axes) == shared for stage in stages)
    has_room = sum(len(stage.reads) for stage in stages) <= _MOST_VECTORS_READ
    width = vector_width(rows, widest) if is_flat and has_room and estimate(rows) >= 4 * block else 1
    width = draft.choose(leader, "vector", sorted({1, width}), width)
    site = None
    for name in reversed(names):
        _share_row(draft, name, shared, lanes, lane_kind, along)
        if not shared:
            continue
        loops = draft.loop_names(name, range(shared))
        if site is None:
            height = power_of_two(estimate(rows, 1 << 10) / width, 1, block // lanes)
            blocks, threads, inner = draft.cut(name, loops, height, width)
            draft.mark(name, {blocks: Kind.BLOCK_X, threads: row_kind})
            site = Site(name, threads)
        else:
            _, inner = draft.cut(name, loops, width)
        draft.mark(name, {inner: Kind.VECTOR} if width > 1 else {})
    for name in names[:-1]:
        assert site is not None
        draft.place(name, site, 1)
    draft.unroll(leader, draft.choose(leader, "unroll", (0, 16, 64, 256), _UNROLLED_STEPS))


def _lanes(draft: GpuDraft, rows: Index, length: Index, along: bool) -> int:
    wanted = draft.gpu.processors * _THREADS_TO_FILL_A_PROCESSOR / max(estimate(rows), 1)
    if length.value is None:
        return WARP if along else power_of_two(wanted, 1, BLOCK // WARP)
    most = power_of_two(length.value / _TERMS_A_THREAD, 1, BLOCK)
    return max(min(most, WARP), power_of_two(wanted, 1, most)) if along else power_of_two(wanted, 1, min(most, 16))


def _share_row(draft: GpuDraft, name: str, shared: int, lanes: int, kind: Kind, along: bool) -> None:
    stage = draft.stage(name)
    loops, length = draft.loop_names(name, range(shared, len(stage.all_axes))), row_length(stage, shared)
    width = vector_width(length, stage.dtype.bytes) if along and estimate(length) >= 4 * lanes else 1
    if loops and lanes * width > 1:
        _, threads, inner = draft.cut(name, loops, lanes, width)
        draft.mark(name, {threads: kind, inner: Kind.VECTOR})


def schedule_scatter(draft: GpuDraft, name: str) -> None:
    """Points that may store to one element stay in one thread, in their order."""
    block = draft.nest[name]
    assert block.store is not None
    axes = block.stage.all_axes
    if free := draft.order(name, *draft.loop_names(name, [axes.index(axis) for axis in block.store.serial])):
        blocks, threads = draft.cut(name, free, min(BLOCK, draft.gpu.most_threads))
        draft.mark(name, {blocks: Kind.BLOCK_X, threads: Kind.THREAD_X})
