"""Tells what tensors hold.

PyTorch does not see writes through NumPy or a raw pointer, so the memory itself is hashed at every call. The whole
pages of a large tensor are read again only if the system cannot say that they are unwritten.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Sequence

import torch
import xxhash

from einfuse._api.torch.pages import WriteWatch
from einfuse._frontends.torch.memory import check_stored, memory_at, span

Digests = tuple[int, ...]
_SMALLEST_WATCHED = 1 << 16  # bytes; fewer are hashed sooner than the system answers
_MOST_WATCHED = 1 << 14


class _Pages:
    """The digests of ranges of pages. The ranges never overlap, since protecting one would hide writes to the other."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._digests: dict[tuple[int, int], int | None] = {}  # None for a range that cannot be watched
        self._watch: WriteWatch | None = None
        with contextlib.suppress(OSError):
            self._watch = WriteWatch()

    def digest(self, start: int, end: int) -> int:
        with self._lock:
            known = self._digests.get((start, end), 0)
            if self._watch is not None and known is not None:
                if known and self._watch.is_unwritten(start, end):
                    return known
                recent = list(self._digests.items())[-_MOST_WATCHED:]
                self._digests = {(a, b): digest for (a, b), digest in recent if b <= start or end <= a}
                known = self._digests[start, end] = _hashed(start, end) if self._watch.protect(start, end) else None
        return known or _hashed(start, end)


_pages = _Pages()


def digests_of(tensors: Sequence[torch.Tensor]) -> Digests:
    return tuple(map(_digest, tensors))


def _digest(tensor: torch.Tensor) -> int:
    """It may also depend on where in a page the tensor starts."""
    check_stored(tensor)
    start = tensor.const_data_ptr()
    end = start + (tensor.nbytes if tensor.is_contiguous() else span(tensor) * tensor.itemsize)
    if end - start < _SMALLEST_WATCHED + 2 * mmap.PAGESIZE:
        return _hashed(start, end)
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    return (_hashed(start, first) * 3 + _pages.digest(first, last)) * 3 + _hashed(last, end)


def _hashed(start: int, end: int) -> int:
    return int(xxhash.xxh3_128_intdigest(memory_at(start, end)))
