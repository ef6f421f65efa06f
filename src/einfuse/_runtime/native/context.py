"""A context's life, and a whole run in it: from feeds in the first registers to its `outputs`."""

from typing import cast

from einfuse._expr.index import LARGEST_SIZE
from einfuse._runtime.native import system
from einfuse._runtime.native.language import WORD, Row, atomic_add, native, size_of
from einfuse._runtime.native.pool import COUNTER_WORDS, is_due, is_stopped, listen
from einfuse._runtime.native.records import Context, Job, LaunchState, Model, Plan, Pool, Share, Status, Tensor
from einfuse._runtime.native.tensors import MOST_RECENT, clear, copy, copy_out, drop, forget, has_shape, share

NO_CULPRIT = 2**62
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


@native
def open_context(model: Model, weights: int, pool: Pool, threads: int) -> Context:
    """Null if there is no memory. The caller sets `draws`."""
    if not (context := cast(Context, system.calloc(1, size_of(Context)))):
        return context
    context.model, context.pool, context.threads = model, pool, threads
    context.sizes = words(context, model.size_count)
    context.registers = _tensors(context, model.register_count)
    context.outputs, context.targets = _tensors(context, model.output_count), _tensors(context, model.output_count)
    context.launches = cast(Row[LaunchState], words(context, model.plan_count * size_of(LaunchState) // WORD))
    # Every thread reads the job, so nothing that is often written may share its cache lines.
    job = words(context, size_of(Job) // WORD + COUNTER_WORDS * (threads + 4))
    for number in range(0 if context.lacks_memory else model.plan_count):
        _open_launch(context, model.plans[number], context.launches[number], weights)
    if context.lacks_memory:
        _free_context(context)
        return cast(Context, 0)
    context.job = cast(Job, cast(int, job) + WORD * COUNTER_WORDS)
    context.job.counters = cast(Row[int], cast(int, context.job) + size_of(Job) + WORD * COUNTER_WORDS)
    context.job.cancel = job  # a word that stays 0
    return context


@native
def words(context: Context, count: int) -> Row[int]:
    """Zeros, which are freed with the context; or null, and then it `lacks_memory`."""
    if not (row := cast(Row[int], system.calloc(count + 1, WORD))):
        context.lacks_memory = True
        return row
    row[0], context.allocations = context.allocations, cast(int, row)
    return cast(Row[int], cast(int, row) + WORD)


@native
def _tensors(context: Context, count: int) -> Row[Tensor]:
    tensors = cast(Row[Tensor], words(context, count * size_of(Tensor) // WORD))
    each = context.model.most_axes + MOST_RECENT
    rows = cast(int, words(context, count * each))
    for place in range(0 if context.lacks_memory else count):
        tensors[place].recent = cast(Row[int], rows + WORD * place * each)
        tensors[place].shape = cast(Row[int], rows + WORD * (place * each + MOST_RECENT))
    return tensors


@native
def _open_launch(context: Context, plan: Plan, launch: LaunchState, weights: int) -> None:
    first = plan.operand_count + plan.result_count
    launch.table = words(context, first + plan.constant_count + plan.temporary_count + plan.size_count)
    launch.values, launch.result_bytes = words(context, plan.value_count), words(context, plan.result_count)
    launch.lengths, launch.offsets = words(context, plan.temporary_count), words(context, plan.temporary_count)
    launch.order, launch.tops = words(context, plan.temporary_count), words(context, plan.phase_count)
    launch.shares = cast(Row[Share], words(context, plan.call_count * size_of(Share) // WORD))
    if not context.lacks_memory:
        system.memmove(cast(int, launch.values), cast(int, plan.values), WORD * plan.value_count)
        for place in range(plan.constant_count):
            launch.table[first + place] = weights + plan.constants[place]


@native
def close_context(context: Context) -> None:
    for place in range(context.model.register_count):
        clear(context.registers[place])
        forget(context.registers[place])
    for place in range(context.model.output_count):
        clear(context.outputs[place])
        forget(context.outputs[place])
    drop(context.arena)
    _free_context(context)


@native
def _free_context(context: Context) -> None:
    while row := context.allocations:
        context.allocations = cast(Row[int], row)[0]
        system.free(row)
    system.free(cast(int, context))


@native
def run(context: Context) -> int:
    """Afterwards no register holds anything, and the caller must clear the outputs."""
    context.job.is_stopped, context.plan, context.culprit = False, -1, NO_CULPRIT
    status = _bind_sizes(context)
    if not status:
        status = context.model.main(context)
    if not status:
        status = _deliver(context)
    clear_registers(context)
    return status


@native
def clear_registers(context: Context) -> None:
    for place in range(context.model.register_count):
        clear(context.registers[place])


@native
def _bind_sizes(context: Context) -> int:
    model, sizes = context.model, context.sizes
    for place in range(model.size_count):
        sizes[place] = -1
    for place in range(model.feed_count):
        feed, shape = model.feeds[place], context.registers[place].shape
        for axis in range(feed.rank):
            wanted = feed.extents[axis]
            if wanted < 0 and sizes[~wanted] < 0:
                sizes[~wanted] = shape[axis]
            if shape[axis] != (sizes[~wanted] if wanted < 0 else wanted):
                return Status.BAD_INPUT_SHAPE
            if shape[axis] > LARGEST_SIZE:
                return Status.BAD_SIZES
    return Status.OK


@native
def _deliver(context: Context) -> int:
    """No output shares memory with a feed or with another, unless it is a state."""
    model, context.plan = context.model, -1
    for place in range(model.output_count):
        output, source = context.outputs[place], context.registers[model.outputs[place].register]
        block, target = source.block, context.targets[place]
        if target.data and target.rank >= 0 and not has_shape(target, source.rank, source.shape):
            context.culprit = place
            return Status.BAD_OUTPUT_SHAPE
        if source.pitch:
            is_own = model.outputs[place].is_state and not target.data
        elif block:
            is_own, block.is_delivered = not block.is_delivered, True
        else:
            is_own = source.data != 0 and source.data == target.data
        if is_own:
            share(output, source)
        elif status := copy(output, source):
            return status
    for place in range(model.output_count):
        output, target = context.outputs[place], context.targets[place]
        if target.data and target.data != output.data:
            copy_out(target.data, output)
    return Status.OK


@native
def begin_trip(context: Context) -> int:
    """Even a loop that launches nothing can be cancelled."""
    if is_due(context, 0):
        listen(context)
    return Status.CANCELLED if is_stopped(context.job) else Status.OK


@native
def seeded_key(context: Context, register: int, seed: int) -> int:
    """The next output of the generator SplitMix64."""
    return _mixed(seed + (atomic_add(context.draws[register], 1) + 1) * _GOLDEN_GAMMA)


@native
def fresh_key(context: Context) -> int:
    context.entropy += _GOLDEN_GAMMA
    return _mixed(context.entropy)


@native
def _mixed(bits: int) -> int:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
