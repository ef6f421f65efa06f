"""What the compiler hands to the runtime: object code, and the calls of one launch over symbolic sizes.

Kernels find their arguments in one table, which holds the addresses of the feeds, the results, the constants and the
temporaries in that order, and then the values of `Plan.sizes`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from einfuse._base.dtypes import DType
from einfuse._base.errors import InputError
from einfuse._expr.guard import Guard
from einfuse._expr.index import Index, Size
from einfuse._target.gpu import AnyTarget

Timings = list[tuple[int, int, int]]  # the call, start and end of each chunk, in nanoseconds


@dataclass(frozen=True)
class Port:
    """A feed or a result."""

    name: str
    dtype: DType
    shape: tuple[Index, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Temporary:
    """Memory in the arena, in use from phase `first` to phase `last`."""

    bytes: Index
    first: int
    last: int


@dataclass(frozen=True)
class DeviceCode:
    """What a GPU's kernel needs of a block, and whether it `checks` indices. Only CUDA tells its use of registers."""

    threads: int
    shared_bytes: int
    checks: bool
    registers: int | None = None
    spilled_bytes: int | None = None


@dataclass(frozen=True)
class Code:
    """One compiled function. `source` is its LLVM IR or its C, compressed."""

    symbol: str
    binary: bytes
    source: bytes
    stages: str
    schedule: str
    device: DeviceCode | None = None
    units: tuple[str, ...] = ()  # the matrix units that it runs on


@dataclass(frozen=True)
class Call:
    """A launch of `code` on the table entries `slots`. Calls of one phase are independent of each other.

    A variant that the sizes rule out has no tasks. `cycles` is a rough cost, which decides how finely it is shared.
    """

    code: int
    slots: tuple[int, ...]
    phase: int
    tasks: Index
    scratch_bytes: Index
    cycles: Index
    flops: Index
    traffic: Index
    origins: tuple[str, ...]
    boundary: str
    written: tuple[int, ...] = ()  # those of `slots` that it writes
    names: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # the author's for the code's; not saved


class RecordUse(NamedTuple):
    """How many distinct kernels found a tuning record. `stale` says why some of the misses could not use theirs."""

    hits: int
    misses: int
    stale: tuple[str, ...] = ()


_NO_RECORDS = RecordUse(0, 0)


@dataclass(frozen=True)
class Plan:
    """`constants` are offsets into the weights."""

    target: AnyTarget
    threads: int
    feeds: tuple[Port, ...]
    results: tuple[Port, ...]
    guards: tuple[Guard, ...]
    constants: tuple[int, ...]
    temporaries: tuple[Temporary, ...]
    codes: tuple[Code, ...]
    calls: tuple[Call, ...]
    sizes: tuple[Size, ...]
    records: RecordUse = _NO_RECORDS


def bad_index(call: Call) -> InputError:
    return InputError(f"an index that comes from the data is out of range, in the kernel for {', '.join(call.origins)}")


def sizes_of(feeds: tuple[Port, ...]) -> tuple[Size, ...]:
    """The sizes that the feeds' shapes bind, in order of first appearance."""
    return tuple(dict.fromkeys(n.atom for feed in feeds for n in feed.shape if isinstance(n.atom, Size)))
