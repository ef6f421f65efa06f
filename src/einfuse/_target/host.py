"""The machine that this process runs on."""

import ctypes
import functools
import os
from collections.abc import Sequence
from dataclasses import replace

import llvmlite.binding as llvm

from einfuse._base.cgroups import cpu_quota
from einfuse._base.errors import UnsupportedError
from einfuse._target import cpu
from einfuse._target.cpu import Target
from einfuse._target.gpu import AnyTarget
from einfuse._target.systems import HOST, host_system

_LEAST_GAIN = 1 / 3  # that slower cores must add to the speed of the faster ones, since every barrier may wait for one
_NEARLY_AS_FAST = 2 / 3


@functools.cache
def host_target() -> Target:
    """Its triple is that of Linux on every system: all run the same kernels, which einfuse links itself."""
    triple, core = llvm.get_process_triple(), llvm.get_host_cpu_name()
    family = next((family for family in (cpu.AVX512, cpu.AVX2, cpu.SSE4, cpu.NEON) if not lacking(family)), None)
    if family is None:
        raise UnsupportedError(f"this processor ({triple}, {core}) is neither x86-64 with SSE4.2 nor AArch64")
    if HOST == "windows" and not family.is_x86:
        raise UnsupportedError("on Windows einfuse needs a Python for x86-64")
    family = family.with_units(*(unit for unit in cpu.OPTIONAL_UNITS[family] if not lacking(family.with_units(unit))))
    known, system = cpu.NAMED.get(core, family), host_system()
    l1, l2 = system.cache_bytes(1) or known.l1_bytes, system.cache_bytes(2) or known.l2_bytes
    if known.lanes == family.lanes:
        family = replace(family, fma_rate=known.fma_rate, fma_latency=known.fma_latency, load_rate=known.load_rate)
    return replace(family, tune=core, l1_bytes=l1, l2_bytes=l2)


def processor_for(target: AnyTarget) -> Target:
    """The one that runs a module's driver: its target, or this host if that is a device."""
    return target if isinstance(target, Target) else host_target()


@functools.cache
def _features() -> frozenset[str]:
    """With the architecture among them."""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return frozenset({"aarch64", "neon", *host_system().arm_features()})
    found = llvm.get_host_cpu_features()
    return frozenset({triple.partition("-")[0], *filter(found.get, found)})


def lacking(target: AnyTarget) -> list[str]:
    """What this processor would need in order to run code built for `target`."""
    if target.architecture not in _features():
        return [target.architecture]
    missing = [feature for feature in target.features if feature not in _features()]
    return missing or ["permission to use AMX"] * ("amx-tile" in target.features and not _may_use_tiles())


@functools.cache
def _may_use_tiles() -> bool:
    """Linux gives a process AMX's registers only if it asks, and may refuse."""
    return HOST != "linux" or not ctypes.CDLL(None).syscall(*map(ctypes.c_long, cpu.TILE_REQUEST))


def usable_cores() -> int:
    """The logical processors that this process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def default_threads() -> int:
    """One for each physical core that is worth waiting for. Two threads of a core would share its vector units."""
    return min(worthwhile_cores(host_system().core_speeds()) or usable_cores(), usable_cores())


def worthwhile_cores(speeds: Sequence[float]) -> int:
    """The fast ones, and the slow ones too if together they add enough. Threads even out the rest by stealing."""
    least = _NEARLY_AS_FAST * max(speeds, default=0)
    fast = [speed for speed in speeds if speed >= least]
    return len(speeds) if sum(speeds) >= (1 + _LEAST_GAIN) * sum(fast) else len(fast)
