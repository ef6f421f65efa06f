"""A kernel to be tuned, and what a trial of a schedule for it comes to."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from einfuse._expr.index import Index, Var
from einfuse._schedule.keys import kernel_key
from einfuse._target.cpu import Target
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel

Sizes = Mapping[Var, int]


@dataclass(frozen=True, eq=False)
class Task:
    """It is timed at each of `sizes`, and planned for the first. If `cold`, no run finds its weights in a cache."""

    kernel: Kernel
    target: AnyTarget
    threads: int
    sizes: tuple[Sizes, ...] = ({},)
    cold: bool = True

    @cached_property
    def key(self) -> str:
        return kernel_key(self.kernel)

    @property
    def cpu(self) -> Target:
        """For the rules that only a CPU has."""
        assert isinstance(self.target, Target)
        return self.target

    def value(self, index: Index) -> int:
        return index.value if index.value is not None else index.evaluate(lambda var: self.sizes[0].get(var, 0))

    def extents(self, stage: Stage) -> list[int]:
        return [max(self.value(axis.extent), 1) for axis in stage.all_axes]

    def lanes(self, stage: Stage) -> int:
        return self.cpu.lanes * 4 // max(stage.dtype.bytes, 4)


class Status(enum.StrEnum):
    OK = "ok"
    BUILD_ERROR = "build error"
    BUILD_TIMEOUT = "build timeout"
    RUN_ERROR = "run error"
    RUN_TIMEOUT = "run timeout"
    CRASH = "crash"
    WRONG = "wrong answer"
    NO_BASELINE = "default failed"


@dataclass(frozen=True)
class Outcome:
    """A machine's speed drifts, so each schedule is timed in turns with the default one.

    Times are geometric means over the task's sizes, and `worst` is the largest ratio at any of them.
    """

    status: Status
    seconds: float = 0
    default_seconds: float = 0
    worst: float = 0
    detail: str = ""

    @property
    def ratio(self) -> float:
        return self.seconds / self.default_seconds if self.status is Status.OK else float("inf")


def is_tunable(kernel: Kernel) -> bool:
    """Whether each result is a plain stage that is stored once, at addresses that do not depend on data."""
    params = [store.param for store in kernel.stores.values()]
    plain = all(type(stage) is Stage and stage.body.sources.isdisjoint(params) for stage in kernel.stages)
    direct = not any(store.serial or store.address.lookups for store in kernel.stores.values())
    return plain and direct and len(set(params)) == len(params)
