"""What the scheduler and the code generator know about a processor, and the registry of named ones."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from einfuse._target.units import (
    AMX_BF16,
    AMX_INT8,
    AVX512_BF16,
    AVX512_VNNI,
    AVX_VNNI,
    BFDOT,
    BFMMLA,
    PMADDWD,
    SDOT,
    SMMLA,
    Unit,
)

KIB = 1024
PAGE = 4 * KIB  # hardware prefetchers stop at the end of one
# x86's MXCSR: round to nearest with no traps; the second also takes subnormals as zero. Every sticky flag is set
# already, since raising one is slow.
IEEE_MODE, FLUSHING_MODE = 0x1FBF, 0x9FFF
TILE_REQUEST = 158, 0x1023, 18  # Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


@dataclass(frozen=True)
class Target:
    """One kind of core. Rates are per cycle, and are rough: they only rank schedules."""

    triple: str
    cpu: str  # LLVM's name for the instruction set
    tune: str  # LLVM's name for the core
    features: tuple[str, ...]  # what a host needs to run the code
    lanes: int  # float32 values in a vector register
    registers: int
    l1_bytes: int
    l2_bytes: int
    has_fma: bool = True
    has_cheap_masks: bool = False
    units: tuple[Unit, ...] = (PMADDWD,)
    fma_rate: int = 2
    fma_latency: int = 4
    load_rate: int = 2
    issue_width: int = 4
    l2_rate: int = 24  # bytes
    memory_rate: int = 4  # bytes, from the shared cache or beyond

    @property
    def dot(self) -> str | None:
        """The operator that it uses for products of narrow integers."""
        return next((unit.dot for unit in reversed(self.units) if unit.total.is_integer), None)

    def with_units(self, *units: Unit) -> "Target":
        features = dict.fromkeys([*self.features, *(feature for unit in units for feature in unit.features)])
        return replace(self, features=tuple(features), units=(*self.units, *units))

    def using(self, names: Collection[str]) -> "Target":
        """For code that uses only these of its units, and so asks less of a host."""
        used = [unit for unit in self.units if unit.name in names or unit == PMADDWD]
        spare = {x for unit in self.units for x in unit.features} - {x for unit in used for x in unit.features}
        return replace(self, features=tuple(x for x in self.features if x not in spare), units=tuple(used))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

SSE4 = Target(_X86, "x86-64-v2", "generic", _V2, 4, 16, 32 * KIB, 256 * KIB, has_fma=False)
AVX2 = Target(_X86, "x86-64-v3", "generic", _V3, 8, 16, 32 * KIB, 256 * KIB)
AVX512 = Target(_X86, "x86-64-v4", "generic", _V4, 16, 32, 32 * KIB, 1024 * KIB, has_cheap_masks=True)
NEON = Target(_ARM, "generic", "generic", ("neon",), 4, 32, 64 * KIB, 1024 * KIB, units=(), fma_rate=4, load_rate=3)

_VNNI = AVX512.with_units(AVX512_VNNI)
# The units that a processor of each family may have. Its feature flags say which it does.
OPTIONAL_UNITS = {
    AVX512: (AVX512_VNNI, AVX512_BF16, AMX_INT8, AMX_BF16),
    AVX2: (AVX_VNNI,),
    SSE4: (),
    NEON: (SDOT, SMMLA, BFDOT, BFMMLA),
}
_CORES = (
    (SSE4, 256, "nehalem sandybridge"),
    (AVX2, 256, "haswell broadwell skylake"),
    (AVX2.with_units(AVX_VNNI), 1280, "alderlake raptorlake"),
    (AVX2, 512, "znver1 znver2 znver3"),
    (AVX512, 1024, "skylake-avx512"),
    (_VNNI, 1024, "cascadelake"),
    (_VNNI.with_units(AVX512_BF16), 1024, "cooperlake znver4 znver5"),
    (_VNNI, 1280, "icelake-server tigerlake"),
    (AVX512.with_units(*OPTIONAL_UNITS[AVX512]), 2048, "sapphirerapids emeraldrapids graniterapids"),
    (NEON, 1024, "cortex-a72"),
    (NEON.with_units(SDOT), 1024, "cortex-a76 neoverse-n1 apple-m1"),
    (NEON.with_units(*OPTIONAL_UNITS[NEON]), 1024, "neoverse-n2 neoverse-v1 neoverse-v2"),
)

NAMED: dict[str, Target] = {family.cpu: family for family in (SSE4, AVX2, AVX512)} | {
    name: replace(family, tune=name, l2_bytes=l2 * KIB) for family, l2, names in _CORES for name in names.split()
}
