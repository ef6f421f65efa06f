"""Large blocks of memory, such as the weights, on huge pages."""

import contextlib
import mmap
import sys

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._base.limits import ALIGNMENT, HUGE_PAGE, SPARE_BYTES


def allocate(size: int) -> Array:
    """`size` aligned zero bytes that may be read past their end."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 4 else ALIGNMENT
    length = -(-(size + SPARE_BYTES) // alignment) * alignment + alignment
    try:
        pages = mmap.mmap(-1, length, access=mmap.ACCESS_DEFAULT if sys.platform == "win32" else mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot allocate {size:,} bytes: {error}") from None
    if alignment == HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def unload(array: Array) -> None:
    """If it views a file that is mapped read-only, give back that file's pages. They return when they are next read."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if (
        isinstance(array, np.memmap)
        and array.mode == "r"
        and isinstance(array.base, mmap.mmap)
        and sys.platform != "win32"
    ):
        array.base.madvise(mmap.MADV_DONTNEED)
