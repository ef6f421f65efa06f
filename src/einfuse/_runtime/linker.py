"""Loads object code into this process."""

import ctypes
import errno
import mmap
import os
import platform
import threading
import weakref
from collections.abc import Iterable

import llvmlite.binding as llvm

from einfuse._base.errors import CompilerError, UnsupportedError
from einfuse._expr import memo
from einfuse._runtime.elf import Image

# Held by whoever links code that others will share. Were it linked twice, one copy would be unloaded while in use.
linking = threading.RLock()

_MAP_FIXED, _MFD_CLOEXEC, _FAILED = 0x10, 1, -1
_libc, _libm = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("libm.so.6")
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def _before_fork() -> None:
    """A child has only the thread that forks, so no other may be amid a compile or a call of LLVM."""
    for lock in (memo.lock, linking, llvm.ffi.lib._lock):
        lock.__enter__()


def _after_fork() -> None:
    for lock in (llvm.ffi.lib._lock, linking, memo.lock):
        lock.__exit__(None, None, None)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class Library:
    """Maps symbols to their addresses. The code is unloaded when this is dropped."""

    def __init__(self, binaries: Iterable[bytes]) -> None:
        image = Image(binaries)
        self._symbols, size = image.symbols, max(len(image), 1)
        try:
            writable, private = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            self._base = _checked(_libc.mmap(None, size, writable, private, -1, 0))
            weakref.finalize(self, _libc.munmap, self._base, size).atexit = False  # threads may still be running it
            _install(self._base, bytes(image.placed(self._base, _find)).ljust(size))
        except OSError as error:
            raise UnsupportedError(f"this process is not allowed to load machine code: {error.strerror}") from None

    def __getitem__(self, symbol: str) -> int:
        return self._base + self._symbols[symbol]


def _checked(result: int) -> int:
    if result == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _install(base: int, code: bytes) -> None:
    """Where memory that was written may never be executed (PR_SET_MDWE), a file in memory is mapped in its place."""
    executable = mmap.PROT_READ | mmap.PROT_EXEC
    ctypes.memmove(base, code, len(code))
    if platform.machine() == "aarch64":
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](ctypes.c_void_p(base), ctypes.c_void_p(base + len(code)))
    try:
        _checked(_libc.mprotect(base, len(code), executable))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM):
            raise
        with open(_checked(_libc.memfd_create(b"einfuse", _MFD_CLOEXEC)), "wb") as file:
            file.write(code)
            file.flush()
            _checked(_libc.mmap(base, len(code), executable, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0))


def _find(symbol: str) -> int:
    try:
        return ctypes.cast(_libm[symbol], ctypes.c_void_p).value or 0  # libm also finds what is in libc
    except AttributeError:
        raise CompilerError(f"cannot load the compiled code: it calls {symbol}, which the system lacks") from None
