"""What running a plan means on any device."""

import abc
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._base.limits import ALIGNMENT
from einfuse._runtime.plan import Plan, Timings, bad_index
from einfuse._runtime.sizing import Sized
from einfuse._target.gpu import Gpu

Sizes = tuple[int, ...]

_MOST_BLOCKS = (1 << 31) - 1
MOST_REMEMBERED_SHAPES = 64


class Start(NamedTuple):
    """One launch of a run."""

    call: int
    blocks: int
    threads: int


class ArenaLayout:
    """A plan at one set of sizes. The arena has a status word for each call, temporaries, feeds and results."""

    def __init__(self, plan: Plan, sized: Sized) -> None:
        self.result_shapes, self.sizes = sized.result_shapes, [sized.sizes[size] for size in plan.sizes]
        shapes = [[extent.evaluate(sized.sizes.__getitem__) for extent in feed.shape] for feed in plan.feeds]
        ports = zip((*plan.feeds, *plan.results), (*shapes, *sized.result_shapes), strict=True)
        self.port_bytes = [math.prod(shape) * port.dtype.bytes for port, shape in ports]
        lengths = [4 * len(plan.calls), sized.arena_bytes, *self.port_bytes]
        arena, *self.ports, self.bytes = itertools.accumulate(
            length // ALIGNMENT * ALIGNMENT + ALIGNMENT for length in lengths
        )
        self.temporaries = [arena + offset for offset in sized.offsets]
        self.starts = []
        for work in sized.works:
            call = plan.calls[work.call]
            if work.tasks > _MOST_BLOCKS:
                raise InputError(f"the kernel for {', '.join(call.origins)} would need {work.tasks:,} blocks")
            device = plan.codes[call.code].device
            assert device is not None
            self.starts.append(Start(work.call, work.tasks, device.threads))


class DevicePlan(abc.ABC):
    """`sized` evaluates the plan for values of its sizes. Runs take turns, since they share one arena."""

    def __init__(self, gpu: Gpu, plan: Plan, weights: Array, sized: Callable[[Sizes], Sized]) -> None:
        self.gpu, self.plan, self.weights, self._sized = gpu, plan, weights, sized
        self._lock = threading.Lock()
        self._checks = any(code.device and code.device.checks for code in plan.codes)

    @abc.abstractmethod
    def run(self, feeds: list[Any], sizes: Sizes, timings: Timings | None = None) -> list[Any]: ...

    @abc.abstractmethod
    def run_in_place(self, feeds: list[Array], sizes: Sizes) -> None:
        """For a plan whose kernels write to its feeds, which are copied back."""

    def _empty_results(self, layout: ArenaLayout) -> list[Array]:
        try:
            return [
                np.empty(x, port.dtype.numpy) for x, port in zip(layout.result_shapes, self.plan.results, strict=True)
            ]
        except (MemoryError, ValueError):
            raise InputError(f"cannot allocate results of the shapes {list(map(list, layout.result_shapes))}") from None

    def _raise_if_failed(self, status: Array) -> None:
        if status.any():
            raise bad_index(min(itertools.compress(self.plan.calls, status), key=lambda call: call.phase))
