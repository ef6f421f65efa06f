"""Tells what tensors hold, without reading them again unless they may have changed.

A tensor's version counter misses writes through `.data` and NumPy. So its storage is made copy-on-write, with no
second owner: PyTorch then clears that mark whenever anyone asks for write access, and copies nothing. Memory that may
be written behind PyTorch's back is hashed at every call instead.
"""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from einfuse._frontends.torch.memory import array_at, span

Digests = tuple[int, ...]
_MOST_REMEMBERED = 256
_is_marked, _address = torch._C._is_cow_tensor, torch.Tensor.const_data_ptr


@dataclass
class _Watch:
    can_be_marked: bool = True
    address: int | None = None  # set while it is marked
    digests: dict[tuple[int, int], int] = field(default_factory=dict)


class Contents:
    """For tensors whose shapes and strides are the same at each call."""

    _watches = WeakIdKeyDictionary()
    _markings = 0
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Digests] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> Digests:
        # If no storage anywhere has been marked since, then one that is still marked has not been written.
        are_marked = all(map(_is_marked, tensors))
        key = (Contents._markings, *map(_address, tensors))
        if are_marked and (found := self._known.get(key)):
            return found
        with self._lock:
            owners: dict[int, set[int]] = defaultdict(set)
            for tensor in tensors:
                owners[tensor.untyped_storage()._cdata] |= {x._cdata for x in (tensor, tensor._base) if x is not None}
            digests = tuple(self._digest(tensor, owners) for tensor in tensors)
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            if all(self._watches[tensor.untyped_storage()].address for tensor in tensors):
                self._known[Contents._markings, *map(_address, tensors)] = digests
        return digests

    def _digest(self, tensor: torch.Tensor, owners: dict[int, set[int]]) -> int:
        storage = tensor.untyped_storage()
        watch = self._watches.setdefault(storage, _Watch())
        if not _is_marked(tensor) or watch.address != torch._C._data_address(tensor):
            watch.address, watch.digests = None, {}
            # Any other tensor on this storage may belong to an array. One more owner is the storage's Python object.
            if watch.can_be_marked and torch._C._storage_Use_Count(storage._cdata) <= len(owners[storage._cdata]) + 1:
                Contents._markings += 1  # first, for threads that do not take the lock
                watch.can_be_marked = _mark(tensor)
                watch.address = torch._C._data_address(tensor) if watch.can_be_marked else None
        region = _address(tensor), span(tensor) * tensor.itemsize
        if region not in watch.digests:
            watch.digests[region] = xxhash.xxh3_128_intdigest(array_at(tensor, [span(tensor)]).view("u1").data)
        return int(watch.digests[region])


def _mark(tensor: torch.Tensor) -> bool:
    """Only PyTorch's own memory can be marked, so a private mapping of a checkpoint is first moved there."""
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())
        return True
    storage = tensor.untyped_storage()
    if not _is_privately_mapped(torch._C._data_address(tensor)):
        return False
    storage._swap_data_ptr_(storage.clone())
    torch._lazy_clone(tensor.detach())
    return True


def _is_privately_mapped(address: int) -> bool:
    maps = Path("/proc/self/maps")
    files = re.findall(rb"^(\w+)-(\w+) ...p \w+ \S+ [1-9]", maps.read_bytes() if maps.exists() else b"", re.MULTILINE)
    return any(int(start, 16) <= address < int(end, 16) for start, end in files)
