"""What the scheduler and the code generator know about a processor, and the registry of named ones."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar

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

    is_device: ClassVar[bool] = False  # whether kernels run outside this process, in memory of their own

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
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def key(self) -> str:
        """Names it in tuning records."""
        return f"{self.architecture}/{self.cpu}/{self.tune}"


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
_BF16, _AMX = _VNNI.with_units(AVX512_BF16), AVX512.with_units(*OPTIONAL_UNITS[AVX512])
# The names of alike cores, their family, their first and second levels of cache in KiB, and their rates for whole
# vectors: multiply-adds a cycle, their latency, and loads a cycle. A core that splits each vector in two has half.
_CORES = (
    ("nehalem sandybridge", SSE4, 32, 256, 1, 4, 2),
    ("haswell broadwell", AVX2, 32, 256, 2, 5, 2),
    ("skylake", AVX2, 32, 256, 2, 4, 2),
    ("alderlake raptorlake", AVX2.with_units(AVX_VNNI), 48, 1280, 2, 4, 3),
    ("znver1", AVX2, 32, 512, 1, 5, 1),
    ("znver2", AVX2, 32, 512, 2, 5, 2),
    ("znver3", AVX2, 32, 512, 2, 4, 2),
    ("skylake-avx512", AVX512, 32, 1024, 2, 4, 2),
    ("cascadelake", _VNNI, 32, 1024, 2, 4, 2),
    ("cooperlake", _BF16, 32, 1024, 2, 4, 2),
    ("znver4", _BF16, 32, 1024, 1, 4, 1),
    ("znver5", _BF16, 48, 1024, 2, 4, 2),
    ("tigerlake", _VNNI, 48, 1280, 1, 4, 2),
    ("icelake-server", _VNNI, 48, 1280, 2, 4, 2),
    ("sapphirerapids emeraldrapids graniterapids", _AMX, 48, 2048, 2, 4, 2),
    ("cortex-a72", NEON, 32, 1024, 1, 7, 1),
    ("cortex-a76 neoverse-n1", NEON.with_units(SDOT), 64, 1024, 2, 4, 2),
    ("apple-m1", NEON.with_units(SDOT), 128, 1024, 4, 4, 3),
    ("neoverse-n2", NEON.with_units(*OPTIONAL_UNITS[NEON]), 64, 1024, 2, 4, 3),
    ("neoverse-v1 neoverse-v2", NEON.with_units(*OPTIONAL_UNITS[NEON]), 64, 1024, 4, 4, 3),
)

NAMED: dict[str, Target] = {family.cpu: family for family in (SSE4, AVX2, AVX512)} | {
    name: replace(
        family, tune=name, l1_bytes=l1 * KIB, l2_bytes=l2 * KIB, fma_rate=rate, fma_latency=wait, load_rate=loads
    )
    for names, family, l1, l2, rate, wait, loads in _CORES
    for name in names.split()
}
