"""The C interface of an export; `model.h` describes it. Each entry takes the name of the export in place of `model`."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from einfuse._base.limits import MOST_THREADS
from einfuse._runtime.native import system
from einfuse._runtime.native.context import clear_registers, close_context, open_context, run, words
from einfuse._runtime.native.language import (
    WORD,
    Int32,
    Record,
    Row,
    Symbol,
    atomic_swap,
    entry,
    native,
    on_stack,
    size_of,
)
from einfuse._runtime.native.pool import close_pool, grow_pool, open_pool
from einfuse._runtime.native.records import Context, MemoryBlock, Model, Pool, Status
from einfuse._runtime.native.tensors import drop, has_shape, new_owned_block, share, strides_of

EXPORT = Symbol("export")
SAVED_REGISTERS, ARM_FEATURES, TILE_PERMISSION = -1, -2, -3  # as the leaves of a `Requirement`


class Requirement(Record):
    """Bits that must be set in `register`, counted from eax, of `cpuid`'s answer."""

    leaf: int
    subleaf: int
    register: int
    mask: int


class Copy(Record):
    source: int
    target: int
    length: int


class Variant(Record):
    """The code for one kind of processor. If it `is_packed_here`, the rest is as in the host IR's `Unpacking`."""

    model: Model
    requirement_count: int
    requirements: Row[Requirement]
    is_packed_here: bool
    weight_bytes: int
    copy_count: int
    copies: Row[Copy]
    unpacker: Model
    unpacker_weights: int
    sources: Row[int]
    targets: Row[int]


class Port(Record):
    """Its extents start at `first` among those that `Export.shapes` writes."""

    first: int
    rank: int
    is_foreseen: bool


class Export(Record):
    """`shapes(sizes, extents)` checks the sizes, and writes the extents of the inputs and then the outputs."""

    variant_count: int
    variants: Row[Variant]  # the best first
    threads: int
    weight_bytes: int
    checksum: int
    shapes: Callable[[Row[int], Row[int]], int]
    extent_count: int
    ports: Row[Port]
    most_axes: int
    message_count: int
    messages: Row[int]


class Session(Record):
    lock: int
    pool: Pool
    weights: MemoryBlock
    context: Context
    cancel: Row[int]


@entry
def model_open(path: int, threads: Int32, result: Row[int]) -> Int32:
    export, result[0] = cast(Export, EXPORT), 0
    if not 0 <= threads <= MOST_THREADS:
        return Status.BAD_ARGUMENT
    chosen = 0
    while chosen < export.variant_count and not _is_supported(export.variants[chosen]):
        chosen += 1
    if chosen == export.variant_count:
        return Status.BAD_PROCESSOR
    if not (session := cast(Session, system.calloc(1, size_of(Session) + WORD * system.LOCK_WORDS))):
        return Status.NO_MEMORY
    if status := _fill(session, export.variants[chosen], path, threads if threads else export.threads):
        model_close(session)
        return status
    result[0] = cast(int, session)
    return Status.OK


@native
def _is_supported(variant: Variant) -> bool:
    answers = on_stack(2)
    for place in range(variant.requirement_count):
        wanted = variant.requirements[place]
        if wanted.leaf >= 0:
            system.ask_processor(wanted.leaf, wanted.subleaf, answers)
            bits = answers[wanted.register >> 1] >> 32 * (wanted.register & 1)
        elif wanted.leaf == TILE_PERMISSION:
            bits = system.may_use_tiles()
        else:
            bits = system.saved_registers() if wanted.leaf == SAVED_REGISTERS else system.arm_features()
        if bits & wanted.mask != wanted.mask:
            return False
    return True


@native
def _fill(session: Session, variant: Variant, path: int, threads: int) -> int:
    """Closing the session frees whatever it got."""
    export, session.lock = cast(Export, EXPORT), cast(int, session) + size_of(Session)
    system.prepare_lock(session.lock)
    session.pool, session.weights = open_pool(), new_owned_block(export.weight_bytes)
    if not session.pool or not session.weights:
        return Status.NO_MEMORY
    if status := _read_weights(path, session.weights.data):
        return status
    if variant.is_packed_here:
        stored, session.weights = session.weights, new_owned_block(variant.weight_bytes)
        status = _unpack(session, variant, stored.data, threads) if session.weights else Status.NO_MEMORY
        drop(stored)
        if status:
            return status
    session.context = open_context(variant.model, session.weights.data, session.pool, threads)
    if not (context := session.context):
        return Status.NO_MEMORY
    context.draws, session.cancel = words(context, variant.model.register_count), context.job.cancel
    context.entropy, context.writes_targets = system.entropy(), True
    grow_pool(session.pool, threads)
    return Status.NO_MEMORY if context.lacks_memory else Status.OK


@native
def _unpack(session: Session, variant: Variant, stored: int, threads: int) -> int:
    own, model = session.weights.data, variant.unpacker
    for place in range(variant.copy_count):
        piece = variant.copies[place]
        system.memmove(own + piece.target, stored + piece.source, piece.length)
    if not model:
        return Status.OK
    if not (context := open_context(model, stored + variant.unpacker_weights, session.pool, threads)):
        return Status.NO_MEMORY
    for place in range(model.feed_count):
        tensor, feed = context.registers[place], model.feeds[place]
        tensor.data, tensor.element_bytes, tensor.rank = stored + variant.sources[place], feed.element_bytes, feed.rank
        for axis in range(feed.rank):
            tensor.shape[axis] = feed.extents[axis]
    for place in range(model.output_count):
        context.targets[place].data, context.targets[place].rank = own + variant.targets[place], -1
    context.writes_targets = True
    status = run(context)
    close_context(context)
    return status


@native
def _read_weights(path: int, weights: int) -> int:
    export = cast(Export, EXPORT)
    if not (file := system.open_for_reading(path)):
        return Status.NO_WEIGHTS
    length = system.fread(weights, 1, export.weight_bytes + 1, file)  # one too many finds a file that is too long
    system.fclose(file)
    is_whole = length == export.weight_bytes and _checksum(cast(Row[int], weights), length // WORD) == export.checksum
    return Status.OK if is_whole else Status.BAD_WEIGHTS


@native
def _checksum(weights: Row[int], count: int) -> int:
    """Each word is folded and given an odd weight, so a change to any one of them changes the sum."""
    total = 0
    for place in range(count):
        total += (weights[place] ^ weights[place] >> 32) * (2 * place + 1)
    return total


@entry
def model_close(session: Session) -> None:
    if session:
        if session.pool:
            close_pool(session.pool)
        if session.context:
            close_context(session.context)
        drop(session.weights)
        system.free(cast(int, session))


@native
def _shape(sizes: Row[int], number: int, shape: Row[int]) -> int:
    export = cast(Export, EXPORT)
    extents, port = on_stack(export.extent_count), export.ports[number]
    if status := export.shapes(sizes, extents):
        return status
    for axis in range(port.rank):
        shape[axis] = extents[port.first + axis]
    return Status.OK


@entry
def model_input_shape(sizes: Row[int], number: Int32, shape: Row[int]) -> Int32:
    model = cast(Export, EXPORT).variants[0].model
    return _shape(sizes, number, shape) if 0 <= number < model.feed_count else Status.BAD_ARGUMENT


@entry
def model_output_shape(sizes: Row[int], number: Int32, shape: Row[int]) -> Int32:
    model = cast(Export, EXPORT).variants[0].model
    return _shape(sizes, model.feed_count + number, shape) if 0 <= number < model.output_count else Status.BAD_ARGUMENT


@entry
def model_run(session: Session, sizes: Row[int], inputs: Row[int], outputs: Row[int]) -> Int32:
    system.acquire(session.lock)
    atomic_swap(session.cancel[0], False)
    if status := _bind(session.context, sizes, inputs, outputs):
        clear_registers(session.context)
    else:
        status = run(session.context)
    system.release(session.lock)
    return status


@native
def _bind(context: Context, sizes: Row[int], inputs: Row[int], outputs: Row[int]) -> int:
    """An input that is a result of the last run is shared, so that it outlives that and may grow in place."""
    export, model = cast(Export, EXPORT), context.model
    extents = on_stack(export.extent_count)
    if status := export.shapes(sizes, extents):
        return status
    for place in range(model.feed_count):
        tensor, port = context.registers[place], export.ports[place]
        tensor.data, tensor.element_bytes = inputs[place] if inputs else 0, model.feeds[place].element_bytes
        tensor.rank = port.rank
        for axis in range(port.rank):
            tensor.shape[axis] = extents[port.first + axis]
        for number in range(model.output_count):
            if (earlier := context.outputs[number]).block and earlier.data == tensor.data:
                if not has_shape(earlier, tensor.rank, tensor.shape):
                    return Status.BAD_INPUT_SHAPE
                share(tensor, earlier)
    for place in range(model.output_count):
        target = context.targets[place]
        target.data, target.rank = outputs[place] if outputs else 0, -1
        if target.data and not export.ports[model.feed_count + place].is_foreseen:
            return Status.BAD_OUTPUT_SHAPE
    return Status.OK


@entry
def model_result(session: Session, number: Int32, result: Row[int]) -> Int32:
    """`result` has the data, the rank, and then room for a shape and for strides."""
    context, axes = session.context, cast(Export, EXPORT).most_axes + 1
    if not 0 <= number < context.model.output_count or not context.outputs[number].data:
        return Status.BAD_ARGUMENT
    output = context.outputs[number]
    result[0], result[1] = output.data, output.rank
    for axis in range(output.rank):
        result[2 + axis] = output.shape[axis]
    strides_of(output, cast(Row[int], cast(int, result) + WORD * (2 + axes)))
    return Status.OK


@entry
def model_cancel(session: Session) -> None:
    atomic_swap(session.cancel[0], True)


@entry
def model_seed(session: Session, seed: int) -> None:
    system.acquire(session.lock)
    session.context.entropy = seed
    system.release(session.lock)


@entry
def model_message(status: Int32) -> int:
    export = cast(Export, EXPORT)
    return export.messages[status if 0 <= status < export.message_count else Status.BAD_SIZES - 1]


ENTRIES: tuple[Callable[..., object], ...] = (
    model_open,
    model_close,
    model_input_shape,
    model_output_shape,
    model_run,
    model_result,
)
ENTRIES += (model_cancel, model_seed, model_message)
