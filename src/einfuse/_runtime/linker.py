"""Loads object code into this process."""

import functools
import itertools
from collections.abc import Iterable

import llvmlite.binding as llvm

from einfuse._base.errors import CompilerError

_names = (f"library{number}" for number in itertools.count())


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(binaries: Iterable[bytes], symbols: Iterable[str]) -> llvm.ResourceTracker:
    """A mapping from `symbols` to their addresses. The code is unloaded when it is dropped."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for binary in binaries:
        builder.add_object_img(binary)
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        return builder.link(_jit(), next(_names))
    except RuntimeError as error:
        raise CompilerError(f"cannot load the compiled code: {error}") from error
