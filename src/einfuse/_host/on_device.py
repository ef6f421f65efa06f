"""Runs a host program whose plans are for a GPU. The driver is that of a CPU, and hands each launch to Python."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import Cancelled, InputError
from einfuse._host.executable import Executable, Trace
from einfuse._host.ir import HostProgram, LaunchPlan
from einfuse._runtime.driver import Workspace, row, view
from einfuse._runtime.gpu.cuda import CudaPlan
from einfuse._runtime.gpu.device import MOST_REMEMBERED_SHAPES, DevicePlan
from einfuse._runtime.gpu.opencl import OpenClPlan
from einfuse._runtime.native.records import Tensor
from einfuse._runtime.plan import Plan, Port, Timings
from einfuse._runtime.sizing import Shape, bind_sizes
from einfuse._target.gpu import Dialect, Gpu

_PLANS: dict[Dialect, type[DevicePlan]] = {Dialect.CUDA: CudaPlan, Dialect.OPENCL: OpenClPlan}


class GpuExecutable(Executable):
    """A program that is one launch has nothing to drive, so its tensors need not pass through the host."""

    converts_feeds = False

    def __init__(self, program: HostProgram | Plan, weights: Array, gpu: Gpu) -> None:
        super().__init__(program, weights)
        whole, kind = self.program, _PLANS[gpu.dialect]
        ends = (*whole.starts[1:], weights.size)
        sizer = Executable(whole, weights)  # not `self`, which would be a cycle
        self.parts = [
            kind(gpu, plan, weights[start:end], functools.partial(sizer.sized_plan, number))
            for number, (plan, start, end) in enumerate(zip(whole.plans, whole.starts, ends, strict=False))
        ]
        self._launches = {step.plan: step for step in whole.steps if isinstance(step, LaunchPlan)}
        self._sizes = functools.lru_cache(MOST_REMEMBERED_SHAPES)(functools.partial(_only_sizes, whole))

    def run(self, feeds: list[Any]) -> list[Any]:
        if self.program.is_one_launch:
            return self.parts[0].run(feeds, self._sizes(tuple([feed.shape for feed in feeds])))
        return super().run_into(feeds, [], None)

    def run_into(self, feeds: list[Any], targets: Sequence[Array | None], cancel: ctypes.c_int64 | None) -> list[Array]:
        if not self.program.is_one_launch:
            return super().run_into(feeds, targets, cancel)
        if cancel and cancel.value:
            raise Cancelled("the run was cancelled")
        results = self.run(feeds)
        for place, target in enumerate(targets):
            if target is not None:
                if (target.shape, target.dtype) != (results[place].shape, results[place].dtype):
                    raise InputError(f"output {self.result_names[place]!r} does not suit the array given for it")
                target[...], results[place] = results[place], target
        return results

    def run_in_place(self, feeds: list[Array]) -> None:
        self.parts[0].run_in_place(feeds, self._sizes(tuple([feed.shape for feed in feeds])))

    def trace(self, feeds: list[Any]) -> Trace:
        if not self.program.is_one_launch:
            return super().trace(feeds)
        sizes, timings = self._sizes(tuple([feed.shape for feed in feeds])), Timings()
        trace = Trace(
            self.parts[0].run(feeds, sizes, timings), sizes=dict(zip(self.program.plans[0].sizes, sizes, strict=True))
        )
        trace.add(self.program, 0, sizes, timings)
        return trace

    def prepare(self, feeds: list[Array]) -> None:
        self.run(feeds)  # a device's driver may finish compiling only now

    def _open(self) -> Workspace:
        workspace = self._new_workspace()
        workspace.context.is_on_device = True
        return workspace

    def _run_in(
        self, workspace: Workspace, feeds: list[Any], targets: list[Any], is_repeatable: bool = False
    ) -> list[Array]:
        if workspace.caller.observer:
            return super()._run_in(workspace, feeds, targets, is_repeatable)
        with self._observed(workspace, functools.partial(self._launch, workspace.context, None)):
            return super()._run_in(workspace, feeds, targets, is_repeatable)

    def _timings(self, context: Any, readings: Timings) -> Timings:
        self._launch(context, readings)
        return readings

    def _launch(self, context: Any, timings: Timings | None) -> None:
        step, part = self._launches[context.plan], self.parts[context.plan]
        feeds = [_array(context, *pair) for pair in zip(step.operands, part.plan.feeds, strict=True)]
        results = part.run(feeds, self._launch_sizes(context), timings)
        for register, port, result in zip(step.results, part.plan.results, results, strict=True):
            _array(context, register, port)[...] = result


def _only_sizes(program: HostProgram, shapes: Sequence[Shape]) -> tuple[int, ...]:
    sizes = bind_sizes(program.feeds, shapes)
    return tuple(sizes[size] for size in program.plans[0].sizes)


def _array(context: Any, register: int, port: Port) -> Array:
    tensor = view(Tensor, context.registers, register)
    shape = tuple(row(tensor.shape, tensor.rank))
    memory = (ctypes.c_byte * (int(np.prod(shape)) * port.dtype.bytes)).from_address(tensor.data)
    return np.ndarray(shape, port.dtype.numpy, memoryview(memory))
