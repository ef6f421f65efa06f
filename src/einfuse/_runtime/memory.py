"""Large blocks of memory: the arena and the weights on huge pages, and results that are recycled."""

import contextlib
import math
import mmap
import sys

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._base.limits import ALIGNMENT, SPARE_BYTES

HUGE_PAGE = 2 << 20
_SMALLEST_RECYCLED = 32 << 10
_MOST_KEPT = 3


def allocate(size: int) -> Array:
    """`size` aligned zero bytes that may be read past their end."""
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 4 else ALIGNMENT
    length = -(-(size + SPARE_BYTES) // alignment) * alignment + alignment
    try:
        pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot allocate {size:,} bytes: {error}") from None
    if alignment == HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel may be built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


class Recycler:
    """Hands out the arrays for one result. Fresh pages cost more than a kernel, so large ones reuse dead results."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self.dtype = dtype
        self._blocks: list[tuple[Array, int]] = []

    def take(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if size < _SMALLEST_RECYCLED:
            return np.empty(shape, self.dtype)
        for entry in self._blocks:
            # Every view holds a reference to the block; ours and the call's own are the other two.
            if size <= entry[0].size - ALIGNMENT <= 2 * size and sys.getrefcount(entry[0]) == 2:
                break
        else:
            try:
                block = np.empty(size + ALIGNMENT, np.uint8)
            except (MemoryError, ValueError):
                raise InputError(f"cannot allocate a result of shape {list(shape)}") from None
            entry = block, -block.ctypes.data % ALIGNMENT
            self._blocks = [entry, *self._blocks[: _MOST_KEPT - 1]]
        return np.ndarray(shape, self.dtype, *entry)
