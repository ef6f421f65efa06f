"""Memory that may be written, beside pages that may not be touched, so that a stray access is a crash."""

import ctypes
import mmap

import numpy as np
from support import guarded


def fenced(shape, dtype, at_end):
    """An array that starts or ends at such a page. Its bytes are all ones, which as a float is NaN."""
    array = guarded(np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, 255, np.uint8), at_end)
    protect, lead = ctypes.CDLL(None).mprotect, array.ctypes.data % mmap.PAGESIZE
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    assert protect(array.ctypes.data - lead, lead + array.size, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    array.flags.writeable = True
    return np.ndarray(shape, dtype, array)
