"""Tensors in registers, and the blocks of memory that they share with each other and with the caller's arrays."""

from typing import cast

from einfuse._base.limits import ALIGNMENT, HUGE_PAGE, SPARE_BYTES
from einfuse._expr.index import LARGEST_SIZE
from einfuse._runtime.native import system
from einfuse._runtime.native.arithmetic import times
from einfuse._runtime.native.language import WORD, Row, atomic_add, atomic_load, compare_and_swap, native, size_of
from einfuse._runtime.native.records import Context, MemoryBlock, Status, Tensor

MOST_RECENT = 3
_SLACK = 256  # bytes that a block may waste beyond half of itself
_LEAST_CAPACITY = 64  # of an axis that grows
_MOST_BYTES = 8 * LARGEST_SIZE


@native
def new_block(capacity: int, smallest_huge: int) -> MemoryBlock:
    """Null if there is no memory."""
    is_huge = capacity >= smallest_huge
    alignment = HUGE_PAGE if is_huge else ALIGNMENT
    length = (capacity + alignment - 1) & -alignment
    total = size_of(MemoryBlock) + alignment + length
    block = cast(MemoryBlock, system.malloc(total) if capacity <= _MOST_BYTES else 0)
    if block:
        block.references, block.capacity, block.arrays = 1, capacity, 0
        block.data = (cast(int, block) + size_of(MemoryBlock) + alignment - 1) & -alignment
        if is_huge:
            system.prefer_huge_pages(block.data, length)
    return block


@native
def new_owned_block(size: int) -> MemoryBlock:
    """For an arena or weights, which kernels may read past the end of."""
    return new_block(size + SPARE_BYTES, HUGE_PAGE // 4)


@native
def drop(block: MemoryBlock) -> None:
    if block and atomic_add(block.references, -1) == 1:
        system.free(cast(int, block))


@native
def clear(tensor: Tensor) -> None:
    """Its shape stays, for an error to tell."""
    drop(tensor.block)
    drop(tensor.dense)
    tensor.block, tensor.dense, tensor.data, tensor.pitch = cast(MemoryBlock, 0), cast(MemoryBlock, 0), 0, 0


@native
def forget(tensor: Tensor) -> None:
    for place in range(MOST_RECENT):
        drop(cast(MemoryBlock, tensor.recent[place]))
        tensor.recent[place] = 0


@native
def _obtain(tensor: Tensor, size: int) -> MemoryBlock:
    """Fresh pages cost more than a kernel, so a recent block serves again if nobody holds it."""
    recent = tensor.recent
    for place in range(MOST_RECENT):
        block = cast(MemoryBlock, recent[place])
        if block and size <= block.capacity <= 2 * size + _SLACK and atomic_load(block.references) == 1:
            break
        block = cast(MemoryBlock, 0)
    if not block:
        latest = cast(MemoryBlock, recent[0])
        is_growing = latest and latest.capacity < size < 2 * latest.capacity
        if not (block := new_block(size + size // 4 if is_growing else size, 2 * HUGE_PAGE)):
            return block
        drop(cast(MemoryBlock, recent[MOST_RECENT - 1]))
        system.memmove(cast(int, recent) + WORD, cast(int, recent), WORD * (MOST_RECENT - 1))
        recent[0] = cast(int, block)
    block.references, block.pitch, block.is_delivered = 2, 0, False
    return block


@native
def _hold(tensor: Tensor, block: MemoryBlock) -> None:
    clear(tensor)
    tensor.block, tensor.data, tensor.pitch = block, block.data, block.pitch


@native
def allocate(tensor: Tensor, size: int) -> int:
    clear(tensor)
    if not (block := _obtain(tensor, size)):
        return Status.NO_MEMORY
    _hold(tensor, block)
    return Status.OK


@native
def elements(tensor: Tensor, first: int, end: int) -> int:
    """The product of some extents."""
    count = 1
    for axis in range(first, end):
        count *= tensor.shape[axis]
    return count


@native
def byte_count(tensor: Tensor) -> int:
    return tensor.element_bytes * elements(tensor, 0, tensor.rank)


@native
def _take_shape(tensor: Tensor, source: Tensor) -> None:
    tensor.element_bytes, tensor.rank, tensor.axis = source.element_bytes, source.rank, source.axis
    for axis in range(source.rank):
        tensor.shape[axis] = source.shape[axis]


@native
def has_shape(tensor: Tensor, rank: int, shape: Row[int]) -> bool:
    axis = 0
    while axis < min(rank, tensor.rank) and tensor.shape[axis] == shape[axis]:
        axis += 1
    return axis == rank == tensor.rank


@native
def share(tensor: Tensor, source: Tensor) -> None:
    """They are different registers."""
    if source.block:
        atomic_add(source.block.references, 1)
    clear(tensor)
    tensor.block, tensor.data, tensor.pitch = source.block, source.data, source.pitch
    _take_shape(tensor, source)


@native
def strides_of(tensor: Tensor, strides: Row[int]) -> None:
    """In bytes."""
    axis, stride = tensor.rank, tensor.element_bytes
    while axis:
        stride = tensor.pitch if tensor.pitch and axis == tensor.axis else stride
        axis -= 1
        strides[axis], stride = stride, stride * tensor.shape[axis]


@native
def copy_out(target: int, source: Tensor) -> None:
    """To dense memory."""
    rows = elements(source, 0, source.axis) if source.pitch else 1
    length = byte_count(source) // max(rows, 1)
    for row in range(rows if length else 0):
        system.memmove(target + row * length, source.data + row * source.pitch, length)


@native
def copy(tensor: Tensor, source: Tensor) -> int:
    """Give a tensor, which may be the source, dense memory of its own."""
    if not (block := _obtain(tensor, byte_count(source))):
        return Status.NO_MEMORY
    copy_out(block.data, source)
    _take_shape(tensor, source)
    _hold(tensor, block)
    return Status.OK


@native
def dense_data(tensor: Tensor) -> int:
    """Where the elements of a tensor with room to grow lie without gaps. Null if there is no memory."""
    if elements(tensor, 0, tensor.axis) <= 1:
        return tensor.data
    if not tensor.dense:
        tensor.dense = _obtain(tensor, byte_count(tensor))
        if not tensor.dense:
            return 0
        copy_out(tensor.dense.data, tensor)
    return tensor.dense.data


@native
def set_scalar(tensor: Tensor, value: int) -> int:
    tensor.element_bytes, tensor.rank = WORD, 0
    if status := allocate(tensor, WORD):
        return status
    cast(Row[int], tensor.data)[0] = value
    return Status.OK


@native
def drop_axes(tensor: Tensor, rank: int) -> int:
    """Keep the last `rank`. The others have one element."""
    if tensor.pitch and (status := copy(tensor, tensor)):
        return status
    for axis in range(rank):
        tensor.shape[axis] = tensor.shape[tensor.rank - rank + axis]
    tensor.rank, tensor.axis = rank, 0
    return Status.OK


@native
def make_room(room: Tensor, source: Tensor, axis: int, kept: int, length: int) -> int:
    """Make `room` a tensor of `length` along the axis, of which the first `kept` are the source's.

    It is the source's own memory if that has the space, and nobody has appended to it before. So what was once
    written is never overwritten, and earlier tensors stay valid.
    """
    if length > LARGEST_SIZE:
        return Status.BAD_SIZES
    step, rows = source.element_bytes * elements(source, axis + 1, source.rank), elements(source, 0, axis)
    used, needed = source.shape[axis] * step, times(max(length, 0), step)
    kept = min(max(min(kept, source.shape[axis]), 0) * step, needed)
    is_askew = source.pitch and (source.axis != axis or source.pitch % max(step, 1))
    if is_askew and (status := copy(source, source)):
        return status
    fits = kept == used < needed <= source.pitch
    if kept == used == needed or (fits and compare_and_swap(source.block.filled, used, needed) == used):
        share(room, source)
    else:
        pitch = times(max(2 * length, _LEAST_CAPACITY), step)
        if 0 < source.pitch < needed:
            forget(room)  # what has been outgrown will not serve again
        if not (block := _obtain(room, min(times(rows, pitch), _MOST_BYTES + 1))):
            return Status.NO_MEMORY
        for row in range(rows if kept else 0):
            system.memmove(block.data + row * pitch, source.data + row * max(source.pitch, used), kept)
        block.axis, block.pitch, block.filled = axis, pitch, needed
        _take_shape(room, source)
        _hold(room, block)
    room.axis, room.shape[axis] = axis, max(length, 0)
    return Status.OK


@native
def capacity_of(room: Tensor) -> int:
    step = room.element_bytes * elements(room, room.axis + 1, room.rank)
    return room.pitch // step if room.pitch and step else room.shape[room.axis]


@native
def start_stack(stack: Tensor, element_bytes: int, rank: int) -> int:
    """An empty one, whose other extents the caller fills in."""
    stack.element_bytes, stack.rank, stack.shape[0] = element_bytes, rank, 0
    return allocate(stack, 0)


@native
def push(context: Context, number: int, source: int, expected: int) -> int:
    """Append the register `source` to the stack in register `number`, which will get at least `expected` slices."""
    stack, piece = context.registers[number], context.registers[source]
    count, size = stack.shape[0], byte_count(piece)
    if not count:
        system.memmove(cast(int, stack.shape) + WORD, cast(int, piece.shape), WORD * piece.rank)
    elif not has_shape(piece, stack.rank - 1, cast(Row[int], cast(int, stack.shape) + WORD)):
        context.plan, context.culprit = number, source
        return Status.RAGGED_SLICES
    if stack.block.capacity < (count + 1) * size:
        if not (block := _obtain(stack, min(times(max(2 * count, expected), size), _MOST_BYTES + 1))):
            return Status.NO_MEMORY
        system.memmove(block.data, stack.data, count * size)
        _hold(stack, block)
    copy_out(stack.data + count * size, piece)
    stack.shape[0] = count + 1
    return Status.OK
