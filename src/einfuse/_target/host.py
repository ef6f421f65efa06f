"""The machine that this process runs on."""

import ctypes
import functools
import os
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from einfuse._base.cgroups import cpu_quota
from einfuse._base.errors import UnsupportedError
from einfuse._target import cpu
from einfuse._target.cpu import Target
from einfuse._target.gpu import AnyTarget, Gpu


@functools.cache
def host_target() -> Target:
    triple, core = llvm.get_process_triple(), llvm.get_host_cpu_name()
    family = next((family for family in (cpu.AVX512, cpu.AVX2, cpu.SSE4, cpu.NEON) if not lacking(family)), None)
    if family is None:
        raise UnsupportedError(f"this processor ({triple}, {core}) is neither x86-64 with SSE4.2 nor AArch64")
    family = family.with_units(*(unit for unit in cpu.OPTIONAL_UNITS[family] if not lacking(family.with_units(unit))))
    known = cpu.NAMED.get(core, family)
    l1, l2 = _data_cache_bytes(1) or known.l1_bytes, _data_cache_bytes(2) or known.l2_bytes
    if known.lanes == family.lanes:
        family = replace(family, fma_rate=known.fma_rate, fma_latency=known.fma_latency, load_rate=known.load_rate)
    return replace(family, triple=triple, tune=core, l1_bytes=l1, l2_bytes=l2)


def lacking(target: AnyTarget) -> list[str]:
    """What this processor would need in order to run code built for `target`."""
    if isinstance(target, Gpu):
        return ["a GPU"]
    if target.is_x86 != llvm.get_process_triple().startswith("x86_64"):
        return [target.triple.partition("-")[0]]
    present = {"neon": True} | llvm.get_host_cpu_features()  # every AArch64 core has NEON
    missing = [feature for feature in target.features if not present.get(feature)]
    return missing or ["permission to use AMX"] * ("amx-tile" in target.features and not _may_use_tiles())


@functools.cache
def _may_use_tiles() -> bool:
    """Linux gives a process AMX's registers only if it asks, and may refuse."""
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(*map(ctypes.c_long, cpu.TILE_REQUEST))


def _data_cache_bytes(level: int) -> int | None:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        fields = {
            name: file.read_text().strip() for name in ("level", "type", "size") if (file := cache / name).exists()
        }
        if fields.get("level") == str(level) and fields.get("type") != "Instruction" and "size" in fields:
            return int(fields["size"].removesuffix("K")) * cpu.KIB
    return None


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)
