# mypy: disable-error-code="empty-body"
"""macOS. Written from Apple's documentation; it has not run on a Mac."""

import ctypes
import functools

from einfuse._runtime.native.language import Int32, Row, foreign, native, on_stack
from einfuse._runtime.systems.posix import *  # noqa: F403
from einfuse._runtime.systems.posix import fopen, libc, make_executable
from einfuse._target.systems.macos import ARM_NAMES

_CLOCK_UPTIME_RAW = 8
_I8MM, _BF16 = ARM_NAMES["i8mm"], ARM_NAMES["bf16"]
_ALWAYS = 1 << 1 | 1 << 20  # NEON and the dot product
_I8MM_BIT, _BF16_BIT = 32 + 13, 32 + 14


def install(address: int, code: bytes) -> None:
    """No page is ever both writable and executable, so it needs no MAP_JIT."""
    ctypes.memmove(address, code, len(code))
    make_executable(address, len(code))
    libc().sys_icache_invalidate(ctypes.c_void_p(address), ctypes.c_size_t(len(code)))


@functools.cache
def find(symbol: str) -> int:
    return ctypes.cast(libc()[symbol], ctypes.c_void_p).value or 0


find_for_kernels = find


@foreign
def clock_gettime_nsec_np(clock: Int32) -> int: ...
@foreign
def sysctlbyname(name: bytes, value: Row[int], size: Row[int], new: int, new_size: int) -> Int32: ...


@native
def now() -> int:
    return clock_gettime_nsec_np(_CLOCK_UPTIME_RAW)


@native
def open_for_reading(path: int) -> int:
    return fopen(path, b"rb")


@native
def prefer_huge_pages(start: int, length: int) -> None:
    """It has none."""


@native
def may_use_tiles() -> int:
    return 0


@native
def _has(name: bytes) -> int:
    value, size = on_stack(1), on_stack(1)
    value[0], size[0] = 0, 8
    return not sysctlbyname(name, value, size, 0, 0) and value[0] != 0


@native
def arm_features() -> int:
    return _ALWAYS | _has(_I8MM) << _I8MM_BIT | _has(_BF16) << _BF16_BIT
