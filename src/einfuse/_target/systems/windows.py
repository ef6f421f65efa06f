"""Windows on x86-64: `GetLogicalProcessorInformationEx`."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any

from einfuse._target.systems import EFFICIENT_SPEED

_RELATION_CORE, _RELATION_CACHE, _INSTRUCTION_CACHE = 0, 2, 1
_HEAD = struct.Struct("<II")  # the relation, and the record's size
_CORE = struct.Struct("<9xB22xQH")  # its efficiency class, of which the highest is fastest; its mask and group
_CACHE = struct.Struct("<8xB3xII20xQ")  # its level, size, type and mask


def kernel32() -> Any:
    return vars(ctypes)["WinDLL"]("kernel32", use_last_error=True)


def _records(relation: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
    length, start = ctypes.c_uint32(), 0
    kernel32().GetLogicalProcessorInformationEx(relation, None, ctypes.byref(length))
    data = ctypes.create_string_buffer(length.value)
    if kernel32().GetLogicalProcessorInformationEx(relation, data, ctypes.byref(length)):
        while start < length.value:
            yield layout.unpack_from(data, start)
            start += _HEAD.unpack_from(data, start)[1]


def _cores() -> list[tuple[int, ...]]:
    """An affinity mask says nothing about a machine of several groups."""
    own, system, cores = ctypes.c_uint64(), ctypes.c_uint64(), list(_records(_RELATION_CORE, _CORE))
    kernel32().GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(system))
    return cores if any(group for _, _, group in cores) else [core for core in cores if core[1] & own.value]


def core_speeds() -> list[float]:
    classes = [core[0] for core in _cores()]
    return [1.0 if kind == max(classes) else EFFICIENT_SPEED for kind in classes]


def cache_bytes(level: int) -> int | None:
    fastest = max(_cores(), default=(0, -1), key=lambda core: core[0])[1]
    caches = _records(_RELATION_CACHE, _CACHE)
    return next(
        (size for at, size, kind, mask in caches if at == level and kind != _INSTRUCTION_CACHE and mask & fastest), None
    )


def arm_features() -> set[str]:
    return set()
