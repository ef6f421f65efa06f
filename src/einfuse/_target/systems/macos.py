"""macOS: sysctl. Performance level 0 is the fastest, and an Intel Mac may have no levels."""

import ctypes

from einfuse._target.systems import EFFICIENT_SPEED

ARM_NAMES = {
    "dotprod": b"hw.optional.arm.FEAT_DotProd",
    "i8mm": b"hw.optional.arm.FEAT_I8MM",
    "bf16": b"hw.optional.arm.FEAT_BF16",
}


def sysctl(name: bytes) -> int:
    """0 if there is no such name. The number may have 32 bits or 64."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    has_failed = ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return 0 if has_failed else value.value


def core_speeds() -> list[float]:
    cores = sysctl(b"hw.physicalcpu")
    levels = [sysctl(b"hw.perflevel%d.physicalcpu" % level) for level in range(sysctl(b"hw.nperflevels"))]
    slow = levels[-1] if len(levels) > 1 else 0
    return [1.0] * (cores - slow) + [EFFICIENT_SPEED] * slow


def cache_bytes(level: int) -> int | None:
    """The cores of a cluster share its second level."""
    name = b"l1dcachesize" if level == 1 else b"l2cachesize"
    sharers = sysctl(b"hw.perflevel0.cpusperl2") if level == 2 and sysctl(b"hw.optional.arm64") else 1
    return (sysctl(b"hw.perflevel0." + name) or sysctl(b"hw." + name)) // max(sharers, 1) or None


def arm_features() -> set[str]:
    """Every Apple silicon Mac has the dot product, though macOS 11 does not say so."""
    return {"dotprod", *(feature for feature, name in ARM_NAMES.items() if sysctl(name))}
