"""Linux: sysfs, and the auxiliary vector, which unlike /proc is right under emulation too."""

import ctypes
import os
from pathlib import Path

from einfuse._target.cpu import KIB
from einfuse._target.systems import EFFICIENT_SPEED

_DEVICES = Path("/sys/devices")
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13), "bf16": (_AT_HWCAP2, 14)}


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _listed(text: str) -> set[int]:
    """`0-3,8` -> {0, 1, 2, 3, 8}"""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _speeds(devices: Path, allowed: set[int]) -> dict[int, float]:
    """Of one logical processor of each core. Arm states capacities, and Intel lists its efficiency cores."""
    efficient, cores = _listed(_text(devices / "cpu_atom/cpus")), dict[object, tuple[int, float]]()
    for number in sorted(allowed):
        folder = devices / f"system/cpu/cpu{number}"
        speed = EFFICIENT_SPEED if number in efficient else int(_text(folder / "cpu_capacity") or 1024) / 1024
        cores.setdefault(_text(folder / "topology/thread_siblings_list") or number, (number, speed))
    return dict(cores.values())


def core_speeds(devices: Path = _DEVICES, allowed: set[int] | None = None) -> list[float]:
    return list(_speeds(devices, allowed or os.sched_getaffinity(0)).values())


def cache_bytes(level: int) -> int | None:
    speeds = _speeds(_DEVICES, os.sched_getaffinity(0))
    for cache in _DEVICES.glob(f"system/cpu/cpu{max(speeds, key=speeds.__getitem__)}/cache/index*"):
        if _text(cache / "level") == str(level) and _text(cache / "type") != "Instruction" and _text(cache / "size"):
            return int(_text(cache / "size").removesuffix("K")) * KIB
    return None


def arm_features() -> set[str]:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {name for name, (word, bit) in _ARM_BITS.items() if getauxval(word) >> bit & 1}
