"""Picks the kind of schedule for a kernel: one launch if its stages share rows and fit a block, else several."""

import functools
from collections.abc import Callable, Collection, Sequence

from einfuse._backends.gpu.schedule.chains import Cluster, schedule_chain
from einfuse._backends.gpu.schedule.draft import Choices, GpuDraft
from einfuse._backends.gpu.schedule.fetch import schedule_transpose
from einfuse._backends.gpu.schedule.products import row_axes, schedule_product
from einfuse._backends.gpu.schedule.rows import runs_along_rows, schedule_rows, schedule_scatter
from einfuse._backends.interface import Variant, at_least
from einfuse._base.errors import ScheduleError
from einfuse._expr.index import ONE, ZERO, Index, maximum, product
from einfuse._schedule.steps import Inline, Rfactor, runnable
from einfuse._target.gpu import WARP, Gpu
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel
from einfuse._tensor.patterns import carried_stage, estimate, instructions, points

_CHEAP = 12  # instructions that cost less than a trip through memory
_MOST_REPEATED = 128  # instructions for each element, counting every time that it is read
_MOST_INLINED = 400
_REUSE_IN_A_TILE = 64
_RUN_ALONG_ROWS, _RUN_ACROSS_ROWS = 4096, 128  # terms for one block, or one thread, in the first of two phases


def gpu_schedules(kernel: Kernel, gpu: Gpu) -> list[Variant]:
    """Where sizes are symbolic, a second variant serves reductions with few results and many terms."""
    long = needs_two_phases(kernel, gpu)
    variants = [(False, 1 - long), (True, long)]
    return [Variant(tuple(sketch(kernel, gpu, {}, split).steps), when) for split, when in variants if when is not ZERO]


def needs_two_phases(kernel: Kernel, gpu: Gpu) -> Index:
    if kernel.shared and carried_stage(kernel.stages):
        return ZERO
    draft = GpuDraft(kernel, gpu, {})
    draft.inlined = _inlined(draft, ())
    return functools.reduce(maximum, (_is_long(draft, stage) for stage in kernel.stages), ZERO)


def sketch(kernel: Kernel, gpu: Gpu, choices: Choices, in_two_phases: bool) -> GpuDraft:
    """The first rule that is legal on the device."""
    apart = functools.partial(_apart, in_two_phases=in_two_phases)
    rules: list[Callable[[GpuDraft], None]] = [apart, functools.partial(apart, is_plain=True)]
    if len(kernel.aligned) > 1 and not in_two_phases:
        rules.insert(0, _together)
    asked: dict[tuple[str, str], Sequence[object]] = {}
    while True:
        draft = GpuDraft(kernel, gpu, choices)
        draft.asked = asked
        try:
            rules.pop(0)(draft)
            for name in reversed(draft.inlined):
                draft.add(Inline(name))
            runnable(draft.nest, gpu)
        except ScheduleError:
            if not rules:
                raise
        else:
            return draft


def _together(draft: GpuDraft) -> None:
    kernel, shared = draft.kernel, draft.kernel.shared
    if not shared or not draft.choose(kernel.aligned[-1], "one launch", (True, False), True):
        raise ScheduleError("there is no loop to share")
    if carried_stage(kernel.stages):
        return schedule_chain(draft, _clusters(draft, list(draft.nest.by_name)), shared)
    products = [name for name in kernel.aligned if row_axes(draft.stage(name))]
    if products and all(draft.stage(name).rank == shared for name in kernel.aligned):
        raise ScheduleError("a product and its epilogue are one launch anyway")
    kept = {name for name in kernel.aligned if draft.stage(name).rank == shared}
    kept |= {host for core, host in _clusters(draft, products) if host}
    draft.inlined = _inlined(draft, kept, forced=set(kernel.aligned) - kept)
    names = [name for name in kernel.aligned if name not in draft.inlined]
    for cluster in _clusters(draft, [x.name for x in kernel.stages if x.name not in (*names, *draft.inlined)]):
        _alone(draft, cluster, is_plain=False)
    if products:
        return schedule_chain(draft, _clusters(draft, names), shared)
    return schedule_rows(draft, names, shared)


def _apart(draft: GpuDraft, in_two_phases: bool, is_plain: bool = False) -> None:
    names = [stage.name for stage in draft.kernel.stages]
    draft.inlined = _inlined(draft, {host for _, host in _clusters(draft, names) if host})
    for core, host in _clusters(draft, [name for name in names if name not in draft.inlined]):
        stage = draft.stage(core)
        if in_two_phases and _is_long(draft, stage) is not ZERO:
            axis = max(
                range(stage.rank, len(stage.all_axes)), key=lambda x: estimate(stage.all_axes[x].extent, 1 << 12)
            )
            others = product(k.extent for k in stage.reduce_axes if k is not stage.all_axes[axis])
            draft.add(Rfactor(core, axis, max(_run(draft, stage) // max(estimate(others), 1), 1), f"{core}_part"))
            _alone(draft, (f"{core}_part", None), is_plain=True)
        _alone(draft, (core, host), is_plain)


def _alone(draft: GpuDraft, cluster: Cluster, is_plain: bool) -> None:
    core, host = cluster
    stage, store = draft.stage(core), draft.nest[core].store
    if store is not None and (store.serial or store.address.lookups or store.param in stage.body.sources):
        return schedule_scatter(draft, core)
    tiled = (
        (lambda: schedule_product(draft, core, host)) if stage.reducer else (lambda: schedule_transpose(draft, core))
    )
    if is_plain or not draft.attempt(tiled):
        schedule_rows(draft, [core, host] if host else [core], stage.rank)
    return None


def _clusters(draft: GpuDraft, names: Sequence[str]) -> list[Cluster]:
    """Each stage; a reduction together with the stage that alone reads it, element for element, if that is free."""
    hosts: dict[str, str] = {}
    for host in draft.nest.by_name:
        if host not in draft.inlined and (cores := [x.name for x in draft.nest.finished_by(host) if x.name in names]):
            hosts[min(cores, key=names.index)] = host
    clusters = [(name, hosts.get(name)) for name in names if name not in hosts.values()]
    return sorted(clusters, key=lambda cluster: list(draft.nest.by_name).index(cluster[1] or cluster[0]))


def _inlined(draft: GpuDraft, kept: Collection[str], forced: Collection[str] = ()) -> list[str]:
    """The element-wise stages that are cheaper to compute at each read than to store, or `forced` and not huge."""
    costs: dict[str, int] = {}
    for block in draft.nest.blocks:
        stage, readers = block.stage, [reader.stage for reader in draft.nest.readers(block.name)]
        if stage.reducer or block.store is not None or stage.name in kept:
            continue
        cost = instructions(stage.body) + sum(1 + costs.get(read.source.name, 0) for read in stage.reads)
        counts = [sum(read.source.name == stage.name for read in reader.reads) for reader in readers]
        reads = sum(
            count * estimate(points(reader)) // (_REUSE_IN_A_TILE if row_axes(reader) else 1)
            for reader, count in zip(readers, counts, strict=True)
        )
        pays = stage.name in forced or cost <= _CHEAP or cost * reads <= _MOST_REPEATED * estimate(stage.size)
        if pays and cost * (sum(counts) - 1) <= _MOST_INLINED:
            costs[stage.name] = cost
    return list(costs)


def _run(draft: GpuDraft, stage: Stage) -> int:
    return _RUN_ALONG_ROWS if runs_along_rows(draft, stage, stage.rank) else _RUN_ACROSS_ROWS


def _is_long(draft: GpuDraft, stage: Stage) -> Index:
    """1 where a reduction's results are too few to occupy the device, and its terms enough to divide; else 0."""
    if stage.reducer is None or row_axes(stage):
        return ZERO
    run, terms = _run(draft, stage), product(axis.extent for axis in stage.reduce_axes)
    enough = draft.gpu.processors * (1 if run == _RUN_ALONG_ROWS else WARP // 2)
    return at_least(terms, 8 * run) * (ONE - at_least(stage.size, enough))
