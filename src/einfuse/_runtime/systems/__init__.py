"""One file for each operating system, with all that the runtime asks of it.

Each defines the functions of `native/system.py` in native code, and these in Python:

    reserve(size) -> address          pages that may be written
    install(address, code)            puts the code there, and makes it executable instead
    unmap(address, size)
    find(symbol) -> address           of a function of the C library, or of the system
"""

import importlib
import sys
from types import ModuleType

HOST = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")


def system_named(name: str) -> ModuleType:
    """Any can be imported anywhere, so that an export can be made for it."""
    return importlib.import_module(f"{__name__}.{name}")
