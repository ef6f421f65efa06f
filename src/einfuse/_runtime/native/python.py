# mypy: disable-error-code="empty-body"
"""Runs a model on NumPy's arrays. It uses Python's stable ABI and NumPy's, as an extension module would."""

import ctypes
from typing import cast

from einfuse._runtime.native import system
from einfuse._runtime.native.context import clear_registers, close_context, open_context, run, words
from einfuse._runtime.native.language import (
    WORD,
    Int32,
    Record,
    Row,
    Symbol,
    atomic_add,
    entry,
    foreign,
    native,
    on_stack,
    size_of,
)
from einfuse._runtime.native.records import Context, Hook, MemoryBlock, Model, Pool, Status, Tensor
from einfuse._runtime.native.tensors import byte_count, clear, drop, elements, strides_of

UNCONVERTED = -1  # a status: some feeds are not arrays that kernels can read
NUMPY_API = {"PyArray_Type": 2, "PyArray_NewFromDescr": 94, "PyArray_EquivTypes": 182, "PyArray_SetBaseObject": 282}

_ARRAY_TYPE, _NONE, _BLOCK = Symbol("PyArray_Type"), Symbol("_Py_NoneStruct"), b"einfuse block"
HEADER_BYTES = object.__basicsize__  # its last word is the object's type
_READABLE, _WRITEABLE = 0x101, 0x400  # NumPy's flags; the first is C_CONTIGUOUS and ALIGNED
_LOW_HALF = 0xFFFF_FFFF
_THREAD_BITS = ctypes.c_ulong(-1).value
_SMALLEST_SHARED = 32 << 10  # bytes; a smaller result is copied into an array that owns its memory
_NANOSECONDS_TO_LISTEN = 50_000_000  # taking the interpreter's lock may cost a tenth of this


class Array(Record):
    """What follows the header of a NumPy array. `rank` and `flags` are the low halves of their words."""

    data: int
    rank: int
    shape: Row[int]
    strides: Row[int]
    base: int
    dtype: int
    flags: int


class Caller(Record):
    context: Context
    dtypes: Row[int]  # of the feeds, and then of the outputs
    unconverted: Row[int]  # for each feed
    main_thread: Row[int]
    observer: int
    thread_state: int
    listened: int


@foreign
def PyEval_SaveThread() -> int: ...
@foreign
def PyEval_RestoreThread(state: int) -> None: ...
@foreign
def PyThread_get_thread_ident() -> int: ...
@foreign
def PyErr_CheckSignals() -> Int32: ...
@foreign
def PyErr_Occurred() -> int: ...
@foreign
def Py_IncRef(item: int) -> None: ...
@foreign
def Py_DecRef(item: int) -> None: ...
@foreign
def PyLong_FromLongLong(number: int) -> int: ...
@foreign
def PyObject_CallNoArgs(function: int) -> int: ...
@foreign
def PyWeakref_NewRef(item: int, callback: int) -> int: ...
@foreign
def PyWeakref_GetObject(reference: int) -> int: ...
@foreign
def PyList_New(length: int) -> int: ...
@foreign
def PyList_Size(items: int) -> int: ...
@foreign
def PyList_GetItem(items: int, place: int) -> int: ...
@foreign
def PyList_SetItem(items: int, place: int, item: int) -> Int32: ...
@foreign
def PyCapsule_New(pointer: int, name: bytes, destructor: int) -> int: ...
@foreign
def PyCapsule_IsValid(capsule: int, name: bytes) -> Int32: ...
@foreign
def PyCapsule_GetPointer(capsule: int, name: bytes) -> int: ...
@foreign
def PyArray_EquivTypes(a: int, b: int) -> int: ...
@foreign
def PyArray_SetBaseObject(array: int, base: int) -> Int32: ...
@foreign
def PyArray_NewFromDescr(
    kind: Symbol, dtype: int, rank: Int32, shape: Row[int], strides: Row[int], data: int, flags: Int32, parent: int
) -> int: ...


@entry
def open_caller(model: Model, weights: int, pool: Pool, threads: int) -> Caller:
    """Null if there is no memory. Python sets the other fields."""
    if not (context := open_context(model, weights, pool, threads)):
        return cast(Caller, 0)
    caller, unconverted = cast(Caller, words(context, size_of(Caller) // WORD)), words(context, model.feed_count)
    if context.lacks_memory:
        close_context(context)
        return cast(Caller, 0)
    caller.context, caller.unconverted = context, unconverted
    context.host, context.is_interrupted = cast(int, caller), _is_interrupted
    return caller


@entry
def close_caller(caller: Caller) -> None:
    close_context(caller.context)


@entry
def run_arrays(caller: Caller, feeds: int, targets: int) -> int:
    """Returns a list of the outputs, or a status, or null if an exception was raised.

    `targets` is an empty list, or has for each output None or the array to write it to.
    """
    context, status = caller.context, 0
    for place in range(context.model.feed_count):
        outcome = _bind_feed(caller, place, cast(Array, PyList_GetItem(feeds, place) + HEADER_BYTES))
        caller.unconverted[place] = outcome == UNCONVERTED
        status = outcome if outcome and status != UNCONVERTED else status
    context.writes_targets = True
    for place in range(0 if status else PyList_Size(targets)):
        if not _bind_target(caller, place, cast(Array, PyList_GetItem(targets, place) + HEADER_BYTES)):
            status, context.culprit = Status.BAD_ARGUMENT, place
    if status:
        clear_registers(context)
    else:
        context.observe = _observe if caller.observer else cast(Hook, 0)
        caller.listened, caller.thread_state = 0, PyEval_SaveThread()
        status = run(context)
        PyEval_RestoreThread(caller.thread_state)
    results = 0 if PyErr_Occurred() else PyLong_FromLongLong(status) if status else _results(caller)
    for place in range(context.model.output_count):
        clear(context.outputs[place])
        context.targets[place].data = 0
    return results


@native
def _is_array(array: Array) -> bool:
    return cast(Row[int], array)[-1] == cast(int, _ARRAY_TYPE)


@native
def _has_type(array: Array, dtype: int) -> bool:
    return array.dtype == dtype or PyArray_EquivTypes(array.dtype, dtype) & 0xFF != 0


@native
def _describe(tensor: Tensor, array: Array) -> None:
    tensor.data, tensor.rank = array.data, array.rank & _LOW_HALF
    for axis in range(tensor.rank):
        tensor.shape[axis] = array.shape[axis]


@native
def _bind_feed(caller: Caller, place: int, array: Array) -> int:
    feed, tensor = caller.context.model.feeds[place], caller.context.registers[place]
    if not _is_array(array) or not _has_type(array, caller.dtypes[place]):
        return UNCONVERTED
    if array.rank & _LOW_HALF != feed.rank:
        return Status.BAD_INPUT_SHAPE
    _describe(tensor, array)
    tensor.element_bytes = feed.element_bytes
    if feed.is_state and array.base and PyCapsule_IsValid(array.base, _BLOCK) and _adopt(tensor, array):
        return Status.OK
    return Status.OK if array.flags & _READABLE == _READABLE else UNCONVERTED


@native
def _bind_target(caller: Caller, place: int, array: Array) -> bool:
    context, model = caller.context, caller.context.model
    target, needed = context.targets[place], _READABLE | _WRITEABLE
    if cast(int, array) - HEADER_BYTES == cast(int, _NONE):
        return True
    if not _is_array(array) or not _has_type(array, caller.dtypes[model.feed_count + place]):
        return False
    if array.flags & needed != needed or array.rank & _LOW_HALF > model.most_axes:
        return False
    _describe(target, array)
    target.element_bytes = model.outputs[place].element_bytes
    for number in range(model.feed_count):
        feed = context.registers[number]
        end = feed.data + (feed.block.capacity if feed.block else byte_count(feed))
        if target.data < end and feed.data < target.data + byte_count(target):
            context.writes_targets = False
    return True


@native
def _adopt(tensor: Tensor, array: Array) -> bool:
    """Share the block of an earlier result that has room to grow, unless its strides say that it was reshaped."""
    block, strides = cast(MemoryBlock, PyCapsule_GetPointer(array.base, _BLOCK)), on_stack(tensor.rank)
    if not block.pitch or block.axis >= tensor.rank or block.data != array.data:
        return False
    tensor.pitch, tensor.axis = block.pitch, block.axis
    strides_of(tensor, strides)
    for axis in range(tensor.rank):
        if strides[axis] != array.strides[axis] or elements(tensor, 0, block.axis) * block.pitch > block.capacity:
            tensor.pitch = 0
            return False
    atomic_add(block.references, 1)
    tensor.block = block
    return True


@native
def _results(caller: Caller) -> int:
    model = caller.context.model
    results = PyList_New(model.output_count)
    for place in range(model.output_count if results else 0):
        output, target = caller.context.outputs[place], caller.context.targets[place]
        dtype = caller.dtypes[model.feed_count + place]
        if not (array := PyLong_FromLongLong(0) if target.data else _array_of(output, dtype)):
            Py_DecRef(results)
            return 0
        PyList_SetItem(results, place, array)
    return results


@native
def _array_of(tensor: Tensor, dtype: int) -> int:
    size, strides = byte_count(tensor), on_stack(tensor.rank)
    Py_IncRef(dtype)
    if size < _SMALLEST_SHARED and not tensor.pitch:
        if array := PyArray_NewFromDescr(_ARRAY_TYPE, dtype, tensor.rank, tensor.shape, cast(Row[int], 0), 0, 0, 0):
            system.memmove(cast(Array, array + HEADER_BYTES).data, tensor.data, size)
        return array
    strides_of(tensor, strides)
    array = PyArray_NewFromDescr(_ARRAY_TYPE, dtype, tensor.rank, tensor.shape, strides, tensor.data, _WRITEABLE, 0)
    reference = PyWeakref_NewRef(array, 0) if array else 0
    if reference and (owner := PyCapsule_New(cast(int, tensor.block), _BLOCK, cast(int, _let_go))):
        atomic_add(tensor.block.references, 1)
        PyArray_SetBaseObject(array, owner)
        _join(tensor.block, reference)
        return array
    Py_DecRef(reference)
    Py_DecRef(array)
    return 0


@native
def _join(block: MemoryBlock, reference: int) -> None:
    """A write to one of the arrays that grew in a block would change the others, so they are read-only."""
    if block.arrays:
        _let_newest_write(block, False)
        Py_DecRef(block.newest)
    block.arrays, block.newest = block.arrays + 1, reference
    _let_newest_write(block, block.arrays == 1)


@native
def _let_newest_write(block: MemoryBlock, may_write: bool) -> None:
    if (newest := PyWeakref_GetObject(block.newest)) != cast(int, _NONE):
        array = cast(Array, newest + HEADER_BYTES)
        array.flags = array.flags | _WRITEABLE if may_write else array.flags & ~_WRITEABLE


@entry
def _let_go(capsule: int) -> None:
    block = cast(MemoryBlock, PyCapsule_GetPointer(capsule, _BLOCK))
    block.arrays -= 1
    if block.arrays == 1:
        _let_newest_write(block, True)
    elif not block.arrays:
        Py_DecRef(block.newest)
    drop(block)


@native
def _is_interrupted(context: Context) -> bool:
    """Let Python's handlers of signals run, as they do only in the main thread. If one raises, the run ends."""
    caller = cast(Caller, context.host)
    if (PyThread_get_thread_ident() ^ caller.main_thread[0]) & _THREAD_BITS:
        return False
    time = system.now()
    caller.listened = caller.listened if caller.listened else time
    if time - caller.listened < _NANOSECONDS_TO_LISTEN:
        return False
    PyEval_RestoreThread(caller.thread_state)
    has_raised = PyErr_CheckSignals() != 0
    caller.listened, caller.thread_state = time, PyEval_SaveThread()
    return has_raised


@native
def _observe(context: Context) -> bool:
    caller = cast(Caller, context.host)
    PyEval_RestoreThread(caller.thread_state)
    result = PyObject_CallNoArgs(caller.observer)
    Py_DecRef(result)
    caller.thread_state = PyEval_SaveThread()
    return result != 0
