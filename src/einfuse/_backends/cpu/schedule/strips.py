"""Schedules stages that reduce an outer axis of memory and use the result at once, as a softmax over channels does.

Each task takes a strip: all of the reduced axes, and as much of the axis inside them as stays in cache.
"""

import itertools
from dataclasses import dataclass

from einfuse._backends.cpu.schedule.rows import schedule_blocks
from einfuse._backends.interface import at_least
from einfuse._backends.script import Script, address_of, extents_of, stride_of
from einfuse._base.limits import ALIGNMENT
from einfuse._cost.cycles import CACHE_SHARE
from einfuse._expr.index import ONE, ZERO, Index, ceil_div, maximum, minimum, product, round_up
from einfuse._schedule.nest import Kind
from einfuse._schedule.steps import Prefetch
from einfuse._target.cpu import PAGE, Target
from einfuse._tensor.contraction import product_of
from einfuse._tensor.kernel import Kernel, Param
from einfuse._tensor.patterns import estimate, in_step, is_read_in_place, points

_SHORTEST_RUN = 2 * ALIGNMENT  # bytes; lines are fetched in pairs
_SHORTEST_FAR_RUN = PAGE // 8  # where each row is in a page of its own, which costs a miss of the TLB
_TRACKED_PAGES, _ROWS_AHEAD = 32, 4  # that the hardware prefetcher follows; and that cover the latency of memory
_COPIES = 2  # of a strip that are in cache: an operand, and what is made from it
_TASKS_A_THREAD = 4
_FEWEST_POINTS = 1 << 10  # attached stages with fewer are just recomputed


@dataclass(frozen=True)
class Strips:
    """All the stages follow the shared axes `common`. Strips are cut along the last, in multiples of `unit`."""

    common: dict[int, dict[str, int]]  # for each, its place in each stage
    unit: int
    width: Index
    fits: Index  # 1 at the sizes where a strip fits the cache, and there are enough for the threads

    @staticmethod
    def of(kernel: Kernel, target: Target, threads: int) -> "Strips | None":
        attached = [stage for stage in kernel.stages if stage.name not in kernel.aligned]
        if all(points(stage).hi < _FEWEST_POINTS for stage in attached) or any(map(product_of, kernel.stages)):
            return None
        found = {
            x: in_step(kernel.stages, dict.fromkeys(kernel.aligned, x), lambda t: t.name) for x in range(kernel.shared)
        }
        common = {axis: places for axis, places in found.items() if len(places) == len(kernel.stages)}
        if not common or not all(
            is_read_in_place(x) for y in kernel.stages for x in y.reads if not isinstance(x.source, Param)
        ):
            return None
        *outer, last = common
        shape = next(stage.shape for stage in kernel.stages if stage.name == kernel.aligned[-1])
        largest = max(kernel.stages, key=lambda stage: estimate(points(stage)))
        own, element = [common[axis][largest.name] for axis in common], largest.dtype.bytes
        length = product(axis.extent for place, axis in enumerate(largest.all_axes) if place not in own)
        steps = [stride_of(address_of(x), largest.axes[own[-1]]) for x in largest.reads if isinstance(x.source, Param)]
        step = element * min(filter(None, steps), default=1)
        is_far = estimate(shape[last]) * step >= PAGE and estimate(length) > _TRACKED_PAGES
        unit, room = (
            -(-(_SHORTEST_FAR_RUN if is_far else _SHORTEST_RUN) // step),
            int(target.l2_bytes * CACHE_SHARE) // _COPIES // element,
        )
        others, tasks = product(shape[axis] for axis in outer), _TASKS_A_THREAD * threads if threads > 1 else 1
        most = minimum((ZERO + room) // maximum(length, 1), max(PAGE // step, 1))
        count = maximum(ceil_div(shape[last], maximum(most // unit, 1) * unit), ceil_div(tasks, maximum(others, 1)))
        width = maximum(round_up(ceil_div(shape[last], maximum(count, 1)), unit), unit)
        is_short = ONE - at_least(length * minimum(shape[last], unit), room)
        is_small = ONE - at_least(length * shape[last] * others, room // 2)
        return Strips(
            common, unit, width, maximum(is_short * at_least(others * ceil_div(shape[last], unit), threads), is_small)
        )

    def schedule(self, script: Script) -> None:
        *outer, last = self.common
        extents = {stage.name: extents_of(stage)[: stage.rank] for stage in script.kernel.stages}
        for axis, places in self.common.items():
            for name, place in places.items():
                extents[name][place] = min(extents[name][place], estimate(self.width, 1 << 10) if axis == last else 1)
        schedule_blocks(script, script.kernel.shared, dict.fromkeys(outer, 1) | {last: self.width}, extents)
        for stage in script.kernel.stages:
            _prefetch_rows(script, stage.name, [places[stage.name] for places in self.common.values()])


def _prefetch_rows(script: Script, name: str, common: list[int]) -> None:
    """A strip's rows lie in different pages, and are too many for the hardware prefetcher to follow."""
    block = script.nest[name]
    stage, serial = block.stage, [loop for loop in block.loops if loop.kind is Kind.SERIAL]
    rows = [loop for loop in serial if loop.axis not in common]
    if not rows or block.loops[-1].kind is not Kind.VECTOR or block.loops[-1].axis != common[-1]:
        return
    row, width = stage.all_axes[rows[-1].axis], block.loops[-1].trips.hi
    accesses = [
        (read.source.name, read.indices[0], read.dtype) for read in stage.reads if isinstance(read.source, Param)
    ]
    for tensor, address, dtype in accesses + ([(name, block.store.address, stage.dtype)] if block.store else []):
        stride, is_run = address.stride(row), address.stride(stage.axes[common[-1]]) is ONE
        if (
            stride
            and is_run
            and not address.lookups
            and (stride * dtype.bytes).hi >= PAGE
            and row.extent.hi > _TRACKED_PAGES
        ):
            for step, offset in itertools.product(range(rows[-1].step.hi), range(0, width, ALIGNMENT // dtype.bytes)):
                script.add(Prefetch(name, serial[-1].name, tensor, address + stride * (_ROWS_AHEAD + step) + offset))
