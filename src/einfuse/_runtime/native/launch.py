"""Launches a plan: evaluates it if its sizes have changed, gives it memory, and hands it to the pool."""

from typing import cast

from einfuse._base.limits import ALIGNMENT, MOST_CYCLES, MOST_TASKS
from einfuse._expr.index import LARGEST_SIZE
from einfuse._runtime.native.arena import pack, settle
from einfuse._runtime.native.arithmetic import times
from einfuse._runtime.native.language import entry, native
from einfuse._runtime.native.pool import run_job
from einfuse._runtime.native.records import Context, LaunchState, Plan, Result, Status
from einfuse._runtime.native.sharing import divide_tasks
from einfuse._runtime.native.tensors import allocate, clear, dense_data, drop, has_shape, new_owned_block


@native
def launch_plan(context: Context, number: int) -> int:
    plan, launch, job = context.model.plans[number], context.launches[number], context.job
    if (status := size_plan(context, number)) or (status := _provide_arena(context, plan, launch)):
        return status
    for place in range(plan.operand_count):
        tensor = context.registers[plan.operands[place].register]
        has_gaps = tensor.pitch and not plan.operands[place].is_room
        launch.table[place] = dense_data(tensor) if has_gaps else tensor.data
        if has_gaps and not launch.table[place]:
            return Status.NO_MEMORY
    for place in range(plan.result_count):
        if status := _provide_result(context, launch, plan.results[place], launch.result_bytes[place]):
            context.culprit = place
            return status
        launch.table[plan.operand_count + place] = context.registers[plan.results[place].register].data
    job.launch, job.failed_share, job.reading_count = launch, launch.share_count, 0
    if not context.is_on_device:
        job.scratch = launch.arena + launch.arena_bytes
        run_job(context)
    if job.is_stopped:
        return Status.CANCELLED
    if job.failed_share < launch.share_count:
        context.culprit = launch.shares[job.failed_share].call.number
        return Status.BAD_INDEX
    return Status.CANCELLED if cast(int, context.observe) and not context.observe(context) else Status.OK


@entry
def size_plan(context: Context, number: int) -> int:
    """Make the plan's launch suit the context's sizes."""
    plan, launch, context.plan = context.model.plans[number], context.launches[number], number
    for place in range(plan.size_count):
        if launch.values[place] != (size := context.sizes[plan.sizes[place]]):
            launch.values[place], launch.is_ready = size, False
    if launch.is_ready:
        return Status.OK
    if status := plan.evaluate(launch.values):
        return status
    if not (_size_results(plan, launch) and _size_calls(plan, launch) and _size_temporaries(plan, launch)):
        return Status.BAD_SIZES
    divide_tasks(launch, context.threads)
    # The order of the last packing serves for as long as the arena holds it.
    launch.arena_bytes = settle(plan, launch) if launch.is_packed else 0
    if not launch.is_packed or not context.arena or _needed_bytes(launch) > context.arena_bytes:
        launch.arena_bytes = pack(plan, launch)
    if launch.arena_bytes > LARGEST_SIZE:
        return Status.BAD_SIZES
    launch.is_ready, launch.is_packed, launch.arena = True, True, 0
    first = plan.operand_count + plan.result_count + plan.constant_count + plan.temporary_count
    for place in range(plan.size_count):
        launch.table[first + place] = launch.values[place]
    return Status.OK


@native
def _size_results(plan: Plan, launch: LaunchState) -> bool:
    for place in range(plan.result_count):
        result, count, is_empty = plan.results[place], 1, False
        for axis in range(result.rank):
            extent = launch.values[result.extents[axis]]
            count, is_empty = times(count, max(extent, 1)), is_empty or extent <= 0
        if count > LARGEST_SIZE:
            return False
        launch.result_bytes[place] = 0 if is_empty else count * result.element_bytes
    return True


@native
def _size_calls(plan: Plan, launch: LaunchState) -> bool:
    values, scratch, launch.share_count = launch.values, 0, 0
    for place in range(plan.call_count):
        call = plan.calls[place]
        if values[call.tasks] > 0:
            share, scratch = launch.shares[launch.share_count], max(scratch, values[call.scratch_bytes])
            share.call, share.tasks, share.cycles = call, values[call.tasks], max(values[call.cycles], 0)
            launch.share_count += 1
            if share.tasks > MOST_TASKS or share.cycles > MOST_CYCLES or scratch > LARGEST_SIZE:
                return False
    launch.scratch_bytes = (scratch + 3 * ALIGNMENT - 1) & -ALIGNMENT  # two lines keep threads out of each other's way
    return True


@native
def _size_temporaries(plan: Plan, launch: LaunchState) -> bool:
    for place in range(plan.temporary_count):
        if (size := launch.values[plan.temporaries[place].bytes]) > LARGEST_SIZE:
            return False
        launch.lengths[place] = (max(size, 0) + ALIGNMENT - 1) & -ALIGNMENT
    return True


@native
def _needed_bytes(launch: LaunchState) -> int:
    """The temporaries are followed by each thread's scratch."""
    return launch.arena_bytes + launch.threads * launch.scratch_bytes


@native
def _provide_arena(context: Context, plan: Plan, launch: LaunchState) -> int:
    """All plans share one. Growing by a margin keeps a slowly rising size from reallocating at every call."""
    if context.is_on_device:
        return Status.OK
    if (needed := _needed_bytes(launch)) > context.arena_bytes:
        size = max(needed, context.arena_bytes + context.arena_bytes // 2)
        drop(context.arena)
        context.arena = new_owned_block(size)
        context.arena_bytes = size if context.arena else 0
        if not context.arena:
            context.culprit = -needed
            return Status.NO_MEMORY
    if launch.arena != context.arena.data:
        launch.arena, first = context.arena.data, plan.operand_count + plan.result_count + plan.constant_count
        for place in range(plan.temporary_count):
            launch.table[first + place] = launch.arena + launch.offsets[place]
    return Status.OK


@native
def _provide_result(context: Context, launch: LaunchState, result: Result, size: int) -> int:
    tensor = context.registers[result.register]
    tensor.element_bytes, tensor.rank = result.element_bytes, result.rank
    for axis in range(result.rank):
        tensor.shape[axis] = max(launch.values[result.extents[axis]], 0)
    if result.output >= 0 and context.writes_targets:
        target = context.targets[result.output]
        if target.data and (target.rank < 0 or has_shape(target, tensor.rank, tensor.shape)):
            clear(tensor)
            tensor.data = target.data
            return Status.OK
    return allocate(tensor, size)
