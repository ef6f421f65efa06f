"""Loads object code into this process."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable

import llvmlite.binding as llvm

from einfuse._base.errors import CompilerError, UnsupportedError
from einfuse._expr import memo
from einfuse._runtime import systems
from einfuse._runtime.elf import Image

# Held by whoever links code that others will share. Were it linked twice, one copy would be unloaded while in use.
linking = threading.RLock()
_system = systems.system_named(systems.HOST)


def _before_fork() -> None:
    """A child has only the thread that forks, so no other may be amid a compile or a call of LLVM."""
    for lock in (memo.lock, linking, llvm.ffi.lib._lock):
        lock.__enter__()


def _after_fork() -> None:
    for lock in (llvm.ffi.lib._lock, linking, memo.lock):
        lock.__exit__(None, None, None)


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def find(symbol: str) -> int:
    try:
        return int(_system.find_for_kernels(symbol))
    except AttributeError:
        raise CompilerError(f"cannot load the compiled code: it calls {symbol}, which the system lacks") from None


class Library:
    """Maps symbols to their addresses. `finder` gives those of the symbols that no object defines.

    The code is unloaded when this is dropped, unless it `is_permanent`.
    """

    def __init__(self, binaries: Iterable[bytes], finder: Callable[[str], int] = find, is_permanent: bool = False):
        image = Image(binaries)
        self._symbols, size = image.symbols, max(len(image), 1)
        try:
            self._base: int = _system.reserve(size)
            if not is_permanent:  # at exit, threads may still be running it
                weakref.finalize(self, _system.unmap, self._base, size).atexit = False
            _system.install(self._base, bytes(image.placed(self._base, finder)).ljust(size))
        except OSError as error:
            raise UnsupportedError(f"this process is not allowed to load machine code: {error.strerror}") from None

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._symbols

    def __getitem__(self, symbol: str) -> int:
        return self._base + self._symbols[symbol]
