"""What an export asks a processor, to learn whether it can run a target's code."""

from einfuse._runtime.native.sessions import ARM_FEATURES, SAVED_REGISTERS, TILE_PERMISSION, Requirement
from einfuse._target.cpu import Target

_EAX, _EBX, _ECX, _EDX = range(4)
# For each leaf, subleaf and register, the bit of each feature. `xgetbv` comes late: it is illegal without osxsave.
_X86 = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22}
    | {"popcnt": 23, "osxsave": 27, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30}
    | {"avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (7, 0, _EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5},
    (SAVED_REGISTERS, 0, 0): {"xmm": 1, "ymm": 2, "masks": 5, "zmm": 6, "more zmm": 7, "tiles": 18},
    (TILE_PERMISSION, 0, 0): {"permission": 0},
}
_ARM = {(ARM_FEATURES, 0, 0): {"neon": 1, "dotprod": 20, "i8mm": 32 + 13, "bf16": 32 + 14}}
# The registers that the operating system must preserve.
_IMPLIED = {
    "avx": ("osxsave", "xmm", "ymm"),
    "avx512f": ("masks", "zmm", "more zmm"),
    "amx-tile": ("tiles", "permission"),
}


def requirements(target: Target) -> list[Requirement]:
    questions = _X86 if target.is_x86 else _ARM
    needed = {*target.features, *(name for feature in target.features for name in _IMPLIED.get(feature, ()))}
    assert needed <= {name for bits in questions.values() for name in bits}
    return [
        Requirement(leaf=leaf, subleaf=subleaf, register=register, mask=mask)
        for (leaf, subleaf, register), bits in questions.items()
        if (mask := sum(1 << bit for name, bit in bits.items() if name in needed))
    ]
