"""A host program that is loaded and ready to run, from any number of threads at once."""

import contextlib
import ctypes
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._expr.index import Var
from einfuse._expr.memo import compiling
from einfuse._host import failures
from einfuse._host.ir import Draw, HostProgram
from einfuse._host.lower import MODEL, driver_code, register_count
from einfuse._runtime.driver import Workspace, row, runtime, view
from einfuse._runtime.feeds import converted
from einfuse._runtime.linker import Library, find, linking
from einfuse._runtime.native import records
from einfuse._runtime.native.language import size_of
from einfuse._runtime.native.launch import size_plan
from einfuse._runtime.native.python import UNCONVERTED
from einfuse._runtime.native.sharing import MOST_CHUNKS
from einfuse._runtime.plan import Plan, Timings
from einfuse._runtime.sizing import Shape, Sized, bind_sizes
from einfuse._target.gpu import Gpu
from einfuse._target.host import host_target, lacking, processor_for

_NO_TARGETS: list[Any] = []


@dataclass
class Trace:
    """A finished run. `launches` counts those of each plan, at each value of its sizes. `sizes` are as it left them.

    The clock in `timings` stands still between launches.
    """

    results: list[Array] = field(default_factory=list)
    launches: Counter[tuple[int, tuple[int, ...]]] = field(default_factory=Counter)
    sizes: dict[Var, int] = field(default_factory=dict)
    timings: Timings = field(default_factory=list)

    def add(self, program: HostProgram, number: int, sizes: tuple[int, ...], timings: Timings) -> None:
        self.launches[number, sizes] += 1
        if timings:
            clock, first = self.timings[-1][2] if self.timings else 0, program.first_calls[number]
            shift = clock - min(start for _, start, _ in timings)
            moved = [(first + call, start + shift, end + shift) for call, start, end in timings]
            self.timings += sorted(moved, key=lambda timing: timing[2])


def executable_for(program: HostProgram | Plan, weights: Array) -> "Executable":
    if not isinstance(program.target, Gpu):
        return Executable(program, weights)
    from einfuse._host.on_device import GpuExecutable

    return GpuExecutable(program, weights, program.target)


class Executable:
    converts_feeds = True  # whether `run` takes whatever users may feed

    def __init__(self, program: HostProgram | Plan, weights: Array) -> None:
        self.program, self.weights = HostProgram.of(program) if isinstance(program, Plan) else program, weights
        self.result_names = [result.name for result in self.program.results]
        self._is_random = any(isinstance(step, Draw) and step.seed is None for step in self.program.steps)
        self._draws = np.zeros(register_count(self.program), np.int64)
        self._idle: list[Workspace] = []
        self._library: Library | None = None

    def run(self, feeds: list[Any]) -> list[Array]:
        try:  # as `_workspace`, whose generator would be much of a tiny kernel's time
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._open()
        try:
            return self._run_in(workspace, feeds, _NO_TARGETS)
        finally:
            self._idle.append(workspace)

    def run_into(self, feeds: list[Any], targets: Sequence[Array | None], cancel: ctypes.c_int64 | None) -> list[Array]:
        """Write each result that has a target there. The run ends early if `cancel` is ever not 0."""
        with self._workspace() as workspace:
            job = view(records.Job, workspace.context.job)
            never, job.cancel = job.cancel, job.cancel if cancel is None else ctypes.addressof(cancel)
            try:
                results = self._run_in(workspace, feeds, list(targets))
            finally:
                job.cancel = never
        for place, target in enumerate(targets):
            results[place] = results[place] if target is None else target
        return results

    def run_in_place(self, feeds: list[Array]) -> None:
        """For a plan whose kernels write to its feeds."""
        self.run(feeds)

    def trace(self, feeds: list[Any]) -> Trace:
        """It always draws the same keys, so that runs can be compared."""
        trace, draws = Trace(), np.zeros_like(self._draws)
        most = max((len(plan.calls) for plan in self.program.plans), default=0) * self.program.threads * MOST_CHUNKS
        readings = np.empty((most + 1, len(records.Reading.__annotations__)), np.int64)
        with self._workspace() as workspace:
            context, job = workspace.context, view(records.Job, workspace.context.job)

            def observe() -> None:
                timings = self._timings(context, [(x, y, z) for x, y, z in readings[: job.reading_count].tolist()])
                trace.add(self.program, context.plan, self._launch_sizes(context), timings)

            job.readings, context.draws, context.entropy = readings.ctypes.data, draws.ctypes.data, 0
            try:
                with self._observed(workspace, observe):
                    trace.results = self._run_in(workspace, feeds, _NO_TARGETS, is_repeatable=True)
            finally:
                job.readings, context.draws = 0, self._draws.ctypes.data
            trace.sizes = failures.sizes_in(self.program, context)
        return trace

    def prepare(self, feeds: list[Array]) -> None:
        """Do now what only the first run on these feeds would."""
        with self._workspace():
            pass

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape | None]:
        """None for each that depends on more than the feeds' shapes."""
        value = self._checked_sizes(shapes).__getitem__
        return [
            tuple(max(extent.evaluate(value), 0) for extent in port.shape) if is_foreseen else None
            for port, is_foreseen in zip(self.program.results, self.program.foreseen, strict=True)
        ]

    def sized(self, shapes: Sequence[Shape]) -> Sized:
        """Of the plans that these shapes settle and suit, the one with the largest arena."""
        sizes, found = self._checked_sizes(shapes), []
        for number, plan in enumerate(self.program.plans):
            with contextlib.suppress(*[KeyError, InputError] * (not self.program.is_one_launch)):
                found.append(self.sized_plan(number, [sizes[size] for size in plan.sizes]))
        return max(found, key=lambda sized: sized.arena_bytes, default=Sized(sizes, [], [], [], 0, 1, []))

    def sized_plan(self, number: int, sizes: Sequence[int]) -> Sized:
        """As a first run would find it."""
        workspace, plan = self._new_workspace(), self.program.plans[number]
        context, values = workspace.context, dict(zip(plan.sizes, sizes, strict=True))
        row(context.sizes, len(self.program.all_sizes))[:] = [values.get(size, 0) for size in self.program.all_sizes]
        if status := runtime().call(size_plan, workspace.caller.context, number):
            raise failures.failure(self.program, status, context, None)
        return Sized.read(plan, context.launches + number * size_of(records.LaunchState))

    @property
    def library(self) -> Library:
        """Kernels that this processor cannot run are left out, and the driver then only evaluates plans."""
        if self._library is None:
            host, target, driver = host_target(), self.program.target, self.program.driver
            if not driver or processor_for(target).architecture != host.architecture:
                with compiling():
                    driver = driver_code(self.program, host)
            kernels, shared = {code.symbol: code.binary for code in self.program.codes}, runtime().library
            binaries = [driver, *([] if lacking(target) else kernels.values())]
            with linking:
                self._library = self._library or Library(
                    binaries, lambda name: 0 if name in kernels else shared[name] if name in shared else find(name)
                )
        return self._library

    def _checked_sizes(self, shapes: Sequence[Shape]) -> dict[Var, int]:
        sizes = bind_sizes(self.program.feeds, shapes)
        for guard in self.program.guards:
            if guard.nonneg.evaluate(sizes.__getitem__) < 0:
                raise failures.broken_guard(guard, self.program.feeds, sizes)
        return sizes

    def _new_workspace(self) -> Workspace:
        dtypes = [port.dtype.numpy for port in (*self.program.feeds, *self.program.results)]
        workspace = Workspace(self.library, self.library[MODEL], self.weights.ctypes.data, self.program.threads, dtypes)
        workspace.context.draws = self._draws.ctypes.data
        return workspace

    def _open(self) -> Workspace:
        if missing := lacking(self.program.target):
            raise UnsupportedError(
                f"this module was compiled for a processor with {', '.join(missing)}; this one lacks it"
            )
        return self._new_workspace()

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._open()
        try:
            yield workspace
        finally:
            self._idle.append(workspace)

    @contextlib.contextmanager
    def _observed(self, workspace: Workspace, observe: Callable[[], object]) -> Iterator[None]:
        workspace.caller.observer = id(observe)
        try:
            yield
        finally:
            workspace.caller.observer = 0

    def _timings(self, context: Any, readings: Timings) -> Timings:
        """Those of the launch that is being observed."""
        return readings

    def _launch_sizes(self, context: Any) -> tuple[int, ...]:
        values = view(records.LaunchState, context.launches, context.plan).values
        return tuple(row(values, len(self.program.plans[context.plan].sizes)))

    def _run_in(
        self, workspace: Workspace, feeds: list[Any], targets: list[Any], is_repeatable: bool = False
    ) -> list[Array]:
        if self._is_random and not is_repeatable:
            workspace.context.entropy = random.getrandbits(64)
        outcome = workspace.run(feeds, targets)
        if type(outcome) is list:
            return outcome
        if outcome != UNCONVERTED:
            shapes = [feed.shape for feed in feeds]
            raise failures.failure(self.program, outcome, workspace.context, shapes)
        wanted = zip(feeds, self.program.feeds, row(workspace.caller.unconverted, len(feeds)), strict=True)
        arrays = [converted(feed, port) if is_unfit else feed for feed, port, is_unfit in wanted]
        return self._run_in(workspace, arrays, targets, is_repeatable=True)
