"""The instructions that multiply narrow numbers and add the products up, as data.

Every unit takes its operands as 32-bit words, each a group of neighbouring terms. The left operand has a row's words
one after another, and the right one has a word of each column in turn.
"""

import enum
from dataclasses import dataclass

from einfuse._base.dtypes import DType


class Accumulators(enum.Enum):
    """Where a unit keeps its accumulators."""

    VECTORS = enum.auto()  # in the vector registers
    TILES = enum.auto()  # in registers of its own, which only memory can fill and empty
    FRAGMENTS = enum.auto()  # spread over the threads of a warp


@dataclass(frozen=True, repr=False)
class Unit:
    """One instruction adds `rows` x `depth` by `depth` x `columns` terms to its accumulators, `rate` times a cycle.

    With no `columns`, it is as wide as a vector. A host needs the `features` to run it.
    """

    name: str
    features: tuple[str, ...]
    operands: tuple[DType, DType]
    rows: int
    columns: int | None
    depth: int
    accumulators: Accumulators
    rate: float

    @property
    def total(self) -> DType:
        return DType.FLOAT32 if self.operands[0].is_float else DType.INT32

    @property
    def group(self) -> int:
        """The terms in a word."""
        return 4 // self.operands[0].bytes

    @property
    def words(self) -> int:
        return self.depth // self.group

    @property
    def dot(self) -> str:
        """The scalar operator that it computes for each pair of words."""
        return f"dot_{self.operands[0]}"

    def __repr__(self) -> str:
        return self.name


_I16, _S8, _U8 = (DType.INT16, DType.INT16), (DType.INT8, DType.INT8), (DType.UINT8, DType.INT8)
_BF16, _F16 = (DType.BFLOAT16, DType.BFLOAT16), (DType.FLOAT16, DType.FLOAT16)
_VECTORS, _TILES, _FRAGMENTS = Accumulators

PMADDWD = Unit("pmaddwd", ("sse3",), _I16, 1, None, 2, _VECTORS, 1)  # an addition follows it
AVX_VNNI = Unit("avx-vnni", ("avxvnni",), _U8, 1, None, 4, _VECTORS, 2)
AVX512_VNNI = Unit("avx512-vnni", ("avx512vnni",), _U8, 1, None, 4, _VECTORS, 2)
AVX512_BF16 = Unit("avx512-bf16", ("avx512bf16",), _BF16, 1, None, 2, _VECTORS, 2)
AMX_INT8 = Unit("amx-int8", ("avx512vnni", "amx-tile", "amx-int8"), _U8, 16, 16, 64, _TILES, 1 / 16)
AMX_BF16 = Unit("amx-bf16", ("avx512bf16", "amx-tile", "amx-bf16"), _BF16, 16, 16, 32, _TILES, 1 / 16)
SDOT = Unit("sdot", ("dotprod",), _S8, 1, None, 4, _VECTORS, 4)
SMMLA = Unit("smmla", ("dotprod", "i8mm"), _S8, 2, 2, 8, _VECTORS, 4)
BFDOT = Unit("bfdot", ("bf16",), _BF16, 1, None, 2, _VECTORS, 4)
BFMMLA = Unit("bfmmla", ("bf16",), _BF16, 2, 2, 4, _VECTORS, 4)
MMA_F16 = Unit("mma-f16", (), _F16, 16, 8, 16, _FRAGMENTS, 1 / 2)
MMA_BF16 = Unit("mma-bf16", (), _BF16, 16, 8, 16, _FRAGMENTS, 1 / 2)

ON_VECTORS = (PMADDWD, AVX512_VNNI, SDOT, AVX512_BF16)  # one for each operator, whose definition serves any processor


def vector_unit(units: tuple[Unit, ...], dot: str) -> Unit:
    """The one of a single row, which computes the operator under any schedule."""
    return next(unit for unit in (*units, *ON_VECTORS) if unit.dot == dot and unit.rows == 1)
