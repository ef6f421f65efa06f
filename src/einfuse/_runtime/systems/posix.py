# mypy: disable-error-code="empty-body"
"""What Linux and macOS share."""

import ctypes
import functools
import mmap
import os

from einfuse._runtime.native.language import Int32, Row, foreign, native, on_stack

_FAILED = -1


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    library.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return library


def checked(result: int) -> int:
    if result == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def reserve(size: int) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return checked(libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0))


def make_executable(address: int, size: int) -> None:
    checked(libc().mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC))


def unmap(address: int, size: int) -> None:
    libc().munmap(address, size)


@foreign
def sched_yield() -> Int32: ...
@foreign
def pthread_create(handle: Row[int], attributes: int, function: int, argument: int) -> Int32: ...
@foreign
def pthread_join(handle: int, result: int) -> Int32: ...
@foreign
def pthread_mutex_init(mutex: int, attributes: int) -> Int32: ...
@foreign
def pthread_mutex_lock(mutex: int) -> Int32: ...
@foreign
def pthread_mutex_unlock(mutex: int) -> Int32: ...
@foreign
def pthread_cond_init(condition: int, attributes: int) -> Int32: ...
@foreign
def pthread_cond_wait(condition: int, mutex: int) -> Int32: ...
@foreign
def pthread_cond_broadcast(condition: int) -> Int32: ...
@foreign
def getentropy(buffer: Row[int], size: int) -> Int32: ...
@foreign
def fopen(path: int, mode: bytes) -> int: ...


@native
def yield_core() -> None:
    sched_yield()


@native
def start_thread(function: int, argument: int) -> int:
    handle = on_stack(1)
    return 0 if pthread_create(handle, 0, function, argument) else handle[0]


@native
def join_thread(handle: int) -> None:
    pthread_join(handle, 0)


@native
def prepare_lock(lock: int) -> None:
    pthread_mutex_init(lock, 0)


@native
def acquire(lock: int) -> None:
    pthread_mutex_lock(lock)


@native
def release(lock: int) -> None:
    pthread_mutex_unlock(lock)


@native
def prepare_condition(condition: int) -> None:
    pthread_cond_init(condition, 0)


@native
def sleep_on(condition: int, lock: int) -> None:
    pthread_cond_wait(condition, lock)


@native
def wake_all(condition: int) -> None:
    pthread_cond_broadcast(condition)


@native
def entropy() -> int:
    bits = on_stack(1)
    getentropy(bits, 8)
    return bits[0]
