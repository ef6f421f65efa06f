"""All that the rest of the compiler asks of a back end. A new kind of target is one folder that implements it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from einfuse._expr.index import ONE, Index, maximum, minimum
from einfuse._loops.ir import Function
from einfuse._lower.launches import Launch
from einfuse._lower.storage import Storages
from einfuse._runtime.plan import DeviceCode
from einfuse._schedule.nest import Block, Nest
from einfuse._schedule.steps import Step
from einfuse._target.units import Unit
from einfuse._tensor.kernel import Kernel


@dataclass(frozen=True)
class Variant:
    """A schedule, and an index that is 1 at the sizes that it serves and 0 at others."""

    steps: tuple[Step, ...]
    chosen: Index = ONE


def at_least(value: Index, bound: Index | int) -> Index:
    """1 where `value >= bound`, else 0."""
    return minimum(maximum(value - bound + 1, 0), 1)


class Backend(ABC):
    """For one target. A kernel goes through the methods from `schedules` to `binary` in their order."""

    language: str  # that of `source`
    shortest_run: int  # of neighbouring elements that it reads efficiently, which guides layouts
    keys_a_block: int  # of an online softmax, whose scores must stay in the nearest memory
    uses_winograd: bool
    slides_vectors: bool  # whether a convolution may be a vector along an axis on which its window slides
    reads_halves: bool  # whether its contractions take 16-bit operands as they are, or want them widened once
    works_in_place: bool  # whether a launch may overwrite an operand that each task has finished with
    grows_state: bool  # whether a state can be appended to where it lies, between launches

    @abstractmethod
    def schedules(self, kernel: Kernel, threads: int) -> list[Variant]:
        """The default ones, the most general first. At any sizes, exactly one is chosen."""

    @abstractmethod
    def lower(self, nest: Nest, root: Block, storages: Storages) -> Function:
        """The launch of one root stage. `_lower.launches` fills in its arguments."""

    @abstractmethod
    def source(self, function: Function, symbol: str) -> str: ...

    @abstractmethod
    def binary(self, function: Function, source: str) -> tuple[bytes, DeviceCode | None]:
        """What the runtime loads, and what a device must give it."""

    @abstractmethod
    def assembly(self, source: str) -> str: ...

    @abstractmethod
    def unit_of(self, block: Block) -> Unit | None:
        """The matrix unit that a stage of a runnable nest is computed on."""

    @abstractmethod
    def mismatch(self, threads: int) -> str:
        """Why times on this machine would say nothing about the target; empty if they would."""

    def loops_text(self, nest: Nest, launch: Launch) -> str:
        return repr(Nest(nest.params, launch.blocks))
