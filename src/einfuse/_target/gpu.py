"""What the scheduler and the code generator know about a GPU, and the registry of named ones."""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from einfuse._target.cpu import KIB, Target
from einfuse._target.units import MMA_BF16, MMA_F16, Unit

WARP = 32


class Dialect(enum.StrEnum):
    CUDA = "cuda"
    OPENCL = "opencl"


@dataclass(frozen=True)
class Gpu:
    """`name` is a CUDA architecture, or the name of an OpenCL device. The limits are those of one block."""

    is_device: ClassVar[bool] = True
    features: ClassVar[tuple[str, ...]] = ()

    dialect: Dialect
    name: str
    processors: int
    most_threads: int = 1024
    shared_bytes: int = 48 * KIB  # what CUDA lets a kernel declare
    units: tuple[Unit, ...] = ()
    # For the cost model, a multiprocessor is a core whose vectors are warps. Rates are per cycle.
    lanes: int = WARP
    dot: str | None = None
    fma_rate: int = 4
    l1_bytes: int = 32 * KIB  # what a block can keep in shared memory and registers
    l2_bytes: int = 256 * KIB  # its share of the second level
    l2_rate: int = 32
    memory_rate: int = 12

    def using(self, names: Collection[str]) -> "Gpu":
        return self

    @property
    def architecture(self) -> str:
        return self.dialect

    @property
    def key(self) -> str:
        """Names it in tuning records."""
        return f"{self.dialect}/{self.name}"

    @property
    def has_shuffles(self) -> bool:
        return self.dialect is Dialect.CUDA

    @property
    def most_arguments(self) -> int | None:
        """CUDA passes 32,764 bytes. An OpenCL kernel reads its arguments from a table."""
        return 32764 // 8 if self.dialect is Dialect.CUDA else None


AnyTarget = Target | Gpu

# The multiprocessors of a large card of each architecture.
_PROCESSORS = {75: 40, 80: 108, 86: 84, 87: 16, 89: 128, 90: 132, 100: 148, 103: 148, 120: 170, 121: 48}
ARCHITECTURES = [f"sm_{number}" for number in _PROCESSORS]
ABSENT_OPENCL = Gpu(Dialect.OPENCL, "none", 32, 256, 32 * KIB)


def cuda(capability: int, processors: int | None = None) -> Gpu:
    return Gpu(
        Dialect.CUDA,
        f"sm_{capability}",
        processors or _PROCESSORS[capability],
        units=(MMA_F16, MMA_BF16) * (capability >= 80),
    )
