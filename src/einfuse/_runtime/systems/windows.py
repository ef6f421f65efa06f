# mypy: disable-error-code="empty-body"
"""Windows on x86-64. Kernels and drivers keep System V's convention here too, so what they call is adapted."""

import ctypes
import functools
import struct
from typing import Any, cast

from einfuse._runtime.native.language import Int32, Row, foreign, native, on_stack
from einfuse._runtime.native.system import free, malloc
from einfuse._target.systems.windows import kernel32

_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
_INFINITE, _UTF_8 = -1, 65001
_READ_MODE = "rbN\0".encode("utf-16-le")  # N: no child inherits it
# For a function of up to four arguments that are all integers or all floats, as those of libm and memcpy are:
# mov r9, rcx; mov r8, rdx; mov rdx, rsi; mov rcx, rdi; sub rsp, 40; mov rax, FUNCTION; call rax; add rsp, 40; ret
_ADAPTER = (
    struct.Struct("<18sQ7s"),
    bytes.fromhex("4989c9 4989d0 4889f2 4889f9 4883ec28 48b8"),
    bytes.fromhex("ffd0 4883c428 c3"),
)


def _call(name: str, *words: Any) -> int:
    function = kernel32()[name]
    function.restype = ctypes.c_void_p if name == "VirtualAlloc" else ctypes.c_int32
    if not (result := function(*map(ctypes.c_void_p, words))):
        raise vars(ctypes)["WinError"](vars(ctypes)["get_last_error"]())
    return int(result)


def reserve(size: int) -> int:
    return _call("VirtualAlloc", 0, size, _COMMIT_AND_RESERVE, _READ_WRITE)


def install(address: int, code: bytes) -> None:
    before = ctypes.c_uint32()
    ctypes.memmove(address, code, len(code))
    _call("VirtualProtect", address, len(code), _EXECUTE_READ, ctypes.addressof(before))
    _call("FlushInstructionCache", -1, address, len(code))


def unmap(address: int, size: int) -> None:
    _call("VirtualFree", address, 0, _RELEASE)


@functools.cache
def find(symbol: str) -> int:
    library = kernel32() if symbol[0].isupper() else ctypes.CDLL("ucrtbase")
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


@functools.cache
def find_for_kernels(symbol: str) -> int:
    layout, before, after = _ADAPTER
    install(address := reserve(layout.size), layout.pack(before, find(symbol), after))
    return address


@foreign
def QueryPerformanceCounter(ticks: Row[int]) -> Int32: ...
@foreign
def QueryPerformanceFrequency(ticks: Row[int]) -> Int32: ...
@foreign
def SwitchToThread() -> Int32: ...
@foreign
def CreateThread(security: int, stack: int, function: int, argument: int, flags: Int32, number: int) -> int: ...
@foreign
def WaitForSingleObject(handle: int, milliseconds: Int32) -> Int32: ...
@foreign
def CloseHandle(handle: int) -> Int32: ...
@foreign
def InitializeSRWLock(lock: int) -> None: ...
@foreign
def AcquireSRWLockExclusive(lock: int) -> None: ...
@foreign
def ReleaseSRWLockExclusive(lock: int) -> None: ...
@foreign
def InitializeConditionVariable(condition: int) -> None: ...
@foreign
def SleepConditionVariableSRW(condition: int, lock: int, milliseconds: Int32, flags: Int32) -> Int32: ...
@foreign
def WakeAllConditionVariable(condition: int) -> None: ...
@foreign
def MultiByteToWideChar(page: Int32, flags: Int32, text: int, length: Int32, wide: int, room: Int32) -> Int32: ...
@foreign
def _wfopen(path: int, mode: bytes) -> int: ...
@foreign
def rand_s(bits: int) -> Int32: ...


@native
def now() -> int:
    ticks, rate = on_stack(1), on_stack(1)
    QueryPerformanceCounter(ticks)
    QueryPerformanceFrequency(rate)
    return ticks[0] // rate[0] * 1_000_000_000 + ticks[0] % rate[0] * 1_000_000_000 // rate[0]


@native
def yield_core() -> None:
    SwitchToThread()


@native
def start_thread(function: int, argument: int) -> int:
    return CreateThread(0, 0, function, argument, 0, 0)


@native
def join_thread(handle: int) -> None:
    WaitForSingleObject(handle, _INFINITE)
    CloseHandle(handle)


@native
def prepare_lock(lock: int) -> None:
    InitializeSRWLock(lock)


@native
def acquire(lock: int) -> None:
    AcquireSRWLockExclusive(lock)


@native
def release(lock: int) -> None:
    ReleaseSRWLockExclusive(lock)


@native
def prepare_condition(condition: int) -> None:
    InitializeConditionVariable(condition)


@native
def sleep_on(condition: int, lock: int) -> None:
    SleepConditionVariableSRW(condition, lock, _INFINITE, 0)


@native
def wake_all(condition: int) -> None:
    WakeAllConditionVariable(condition)


@native
def prefer_huge_pages(start: int, length: int) -> None:
    """Large pages need a privilege that few accounts have."""


@native
def entropy() -> int:
    bits = on_stack(1)
    rand_s(cast(int, bits))
    rand_s(cast(int, bits) + 4)
    return bits[0]


@native
def open_for_reading(path: int) -> int:
    length = MultiByteToWideChar(_UTF_8, 0, path, -1, 0, 0)
    if not length or not (wide := malloc(2 * length)):
        return 0
    MultiByteToWideChar(_UTF_8, 0, path, -1, wide, length)
    file = _wfopen(wide, _READ_MODE)
    free(wide)
    return file


@native
def may_use_tiles() -> int:
    """It needs no asking."""
    return 1
