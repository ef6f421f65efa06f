"""One file for each operating system, with all that the runtime asks of it.

Each defines the functions of `native/system.py` in native code, and these in Python:

    reserve(size) -> address          pages that may be written
    install(address, code)            puts the code there, and makes it executable instead
    unmap(address, size)
    find(symbol) -> address           of a function of the C library, or of the system
    find_for_kernels(symbol)          the same, to be called by System V's convention
"""

import importlib
from types import ModuleType

from einfuse._target.systems import HOST

__all__ = ["CONVENTION", "HOST", "system_named"]
CONVENTION = "win64cc" if HOST == "windows" else ""  # in LLVM IR, of a function that Python calls


def system_named(name: str) -> ModuleType:
    """Any can be imported anywhere, so that an export can be made for it."""
    return importlib.import_module(f"{__name__}.{name}")
