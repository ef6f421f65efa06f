"""Loads object code into this process."""

import os
import threading
import weakref
from collections.abc import Iterable

import llvmlite.binding as llvm

from einfuse._base.errors import CompilerError
from einfuse._expr import memo

# Held by whoever links code that others will share. Were it linked twice, one copy would be unloaded while in use.
linking = threading.RLock()


def _before_fork() -> None:
    """A child has only the thread that forks, so no other may be amid a compile or a call of LLVM."""
    for lock in (memo.lock, linking, llvm.ffi.lib._lock):
        lock.__enter__()


def _after_fork() -> None:
    for lock in (llvm.ffi.lib._lock, linking, memo.lock):
        lock.__exit__(None, None, None)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class Library:
    """Maps symbols to their addresses. The code is unloaded when this is dropped.

    Each has a JIT of its own, since a shared one keeps some 9 kB for every library that it ever held.
    """

    def __init__(self, builder: llvm.JITLibraryBuilder) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._code = builder.link(jit, "library")
        # At exit, threads may still be running the code.
        weakref.finalize(self, _unload, self._code, jit).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return int(self._code[symbol])


def _unload(code: llvm.ResourceTracker, jit: llvm.LLJIT) -> None:
    code.close()
    jit.close()


def link(binaries: Iterable[bytes], symbols: Iterable[str]) -> Library:
    builder = llvm.JITLibraryBuilder().add_current_process()
    for binary in binaries:
        builder.add_object_img(binary)
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        return Library(builder)
    except RuntimeError as error:
        raise CompilerError(f"cannot load the compiled code: {error}") from error
