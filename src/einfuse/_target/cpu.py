"""What the scheduler and the code generator know about a processor, and the registry of named ones."""

from dataclasses import dataclass, replace

KIB = 1024
PAGE = 4 * KIB  # hardware prefetchers stop at the end of one
# x86's MXCSR: round to nearest with no traps; the second also takes subnormals as zero. Every sticky flag is set
# already, since raising one is slow.
IEEE_MODE, FLUSHING_MODE = 0x1FBF, 0x9FFF
DOTS = {"avx512vnni": "dot_uint8", "avxvnni": "dot_uint8", "dotprod": "dot_int8"}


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
    dot: str | None = "dot_int16"  # the operator for products of narrow integers that it has an instruction for
    fma_rate: int = 2
    fma_latency: int = 4
    load_rate: int = 2
    issue_width: int = 4
    l2_rate: int = 24  # bytes
    memory_rate: int = 4  # bytes, from the shared cache or beyond

    @property
    def dot_feature(self) -> str | None:
        return next((feature for feature in self.features if feature in DOTS), None)

    def with_dot(self, feature: str) -> "Target":
        return replace(self, features=(*self.features, feature), dot=DOTS[feature])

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
NEON = Target(_ARM, "generic", "generic", ("neon",), 4, 32, 64 * KIB, 1024 * KIB, dot=None, fma_rate=4, load_rate=3)

_VNNI = AVX512.with_dot("avx512vnni")
_CORES = (
    (SSE4, 256, "nehalem sandybridge"),
    (AVX2, 256, "haswell broadwell skylake"),
    (AVX2.with_dot("avxvnni"), 1280, "alderlake raptorlake"),
    (AVX2, 512, "znver1 znver2 znver3"),
    (AVX512, 1024, "skylake-avx512"),
    (_VNNI, 1024, "cascadelake znver4 znver5"),
    (_VNNI, 1280, "icelake-server tigerlake"),
    (_VNNI, 2048, "sapphirerapids emeraldrapids graniterapids"),
    (NEON, 1024, "cortex-a72"),
    (NEON.with_dot("dotprod"), 1024, "cortex-a76 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1"),
)

NAMED: dict[str, Target] = {family.cpu: family for family in (SSE4, AVX2, AVX512)} | {
    name: replace(family, tune=name, l2_bytes=l2 * KIB) for family, l2, names in _CORES for name in names.split()
}
