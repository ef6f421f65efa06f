# mypy: disable-error-code="empty-body"
"""Linux."""

import ctypes
import errno
import functools
import mmap
import platform

from einfuse._runtime.native.language import Int32, Row, foreign, native, on_stack
from einfuse._runtime.systems.posix import *  # noqa: F403
from einfuse._runtime.systems.posix import checked, fopen, libc, make_executable
from einfuse._target.cpu import TILE_REQUEST

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_CLOCK_MONOTONIC, _MADV_HUGEPAGE, _AT_HWCAP, _AT_HWCAP2 = 1, 14, 16, 26
_ARCH_PRCTL, _REQUEST, _TILE_DATA = TILE_REQUEST


def install(address: int, code: bytes) -> None:
    """Where memory that was written may never be executed (PR_SET_MDWE), a file in memory is mapped in its place."""
    ctypes.memmove(address, code, len(code))
    if platform.machine() == "aarch64":
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](ctypes.c_void_p(address), ctypes.c_void_p(address + len(code)))
    try:
        make_executable(address, len(code))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM):
            raise
        with open(checked(libc().memfd_create(b"einfuse", _MFD_CLOEXEC)), "wb") as file:
            file.write(code)
            file.flush()
            protection, flags = mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE | _MAP_FIXED
            checked(libc().mmap(address, len(code), protection, flags, file.fileno(), 0))


@functools.cache
def find(symbol: str) -> int:
    """The process's own comes first, so that a preloaded allocator is used."""
    library = libc() if hasattr(libc(), symbol) else ctypes.CDLL("libm.so.6")
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


find_for_kernels = find


@foreign
def clock_gettime(clock: Int32, time: Row[int]) -> Int32: ...
@foreign
def madvise(start: int, length: int, advice: Int32) -> Int32: ...
@foreign
def getauxval(kind: int) -> int: ...
@foreign
def syscall(number: int, first: int, second: int) -> int: ...


@native
def now() -> int:
    time = on_stack(2)
    clock_gettime(_CLOCK_MONOTONIC, time)
    return time[0] * 1_000_000_000 + time[1]


@native
def open_for_reading(path: int) -> int:
    return fopen(path, b"rbe")


@native
def prefer_huge_pages(start: int, length: int) -> None:
    madvise(start, length, _MADV_HUGEPAGE)


@native
def arm_features() -> int:
    return getauxval(_AT_HWCAP) & 0xFFFFFFFF | getauxval(_AT_HWCAP2) << 32


@native
def may_use_tiles() -> int:
    return 0 if syscall(_ARCH_PRCTL, _REQUEST, _TILE_DATA) else 1
