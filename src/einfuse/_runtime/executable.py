"""A plan that is loaded and ready to run, from any number of threads at once."""

import ctypes
import itertools
import math
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._base.limits import MOST_STEPS
from einfuse._expr.index import LARGEST_SIZE
from einfuse._runtime.linker import Library, linking
from einfuse._runtime.memory import Recycler, allocate
from einfuse._runtime.plan import Call, Plan
from einfuse._runtime.pool import COUNTER_WORDS, Job, shared_pool
from einfuse._runtime.repeat import Move, native_repeat
from einfuse._runtime.sizing import Shape, Sized, size_plan
from einfuse._target.host import lacking

_MOST_REMEMBERED_SHAPES = 1024
_STEPS_A_CYCLE = 32  # at most, in the estimate of a cost

Timings = list[tuple[int, int, int]]  # the call, start and end of each chunk, in nanoseconds


def bad_index(call: Call) -> InputError:
    return InputError(f"an index that comes from the data is out of range, in the kernel for {', '.join(call.origins)}")


class _Loaded:
    """A plan's code in this process."""

    def __init__(self, plan: Plan) -> None:
        if missing := lacking(plan.target):
            raise UnsupportedError(
                f"this module was compiled for a processor with {', '.join(missing)}; this one lacks it"
            )
        symbols = [code.symbol for code in plan.codes]
        self._library = Library(code.binary for code in plan.codes)
        self.pool = shared_pool()
        self._slots = [np.array(call.slots, np.int64) for call in plan.calls]
        self.entries = [
            (self._library[symbols[call.code]], slots.ctypes.data)
            for call, slots in zip(plan.calls, self._slots, strict=True)
        ]


class _Queues:
    """The chunks of each phase and thread, as the pool reads them."""

    def __init__(self, loaded: _Loaded, sized: Sized) -> None:
        queues = [queue for phase in sized.phases for queue in phase]
        self.chunks = [chunk for queue in queues for chunk in queue]
        self._arrays = {
            "chunks": np.array([(*loaded.entries[call], first, end) for call, first, end in self.chunks], np.int64),
            "bounds": np.cumsum([0, *map(len, queues)], dtype=np.int64),
        }
        self.addresses = {name: array.ctypes.data for name, array in self._arrays.items()}


class _Prepared:
    """The native job for one set of shapes in one workspace, and the arrays that it points to."""

    def __init__(self, executable: "Executable", sized: Sized, memory: Array, queues: _Queues) -> None:
        plan, base = executable.plan, memory.ctypes.data
        self.queues, self.shapes = queues, sized.result_shapes
        self.threads = len(sized.phases[0]) if sized.phases else 1
        arrays, weights = len(plan.feeds) + len(plan.results), executable.weights.ctypes.data
        table = [0] * arrays + [weights + offset for offset in plan.constants]
        table += [base + offset for offset in sized.offsets] + [sized.sizes[size] for size in plan.sizes]
        self._table = (ctypes.c_int64 * len(table))(*table)
        counters = base + sized.arena_bytes
        self.job = Job(
            **self.queues.addresses,
            table=ctypes.addressof(self._table),
            phases=len(sized.phases),
            threads=self.threads,
            counters=counters,
            scratch=counters + _counter_bytes(plan.threads),
            scratch_stride=sized.scratch_bytes,
            arrays=arrays,
        )
        self.address = ctypes.addressof(self.job)


def _counter_bytes(threads: int) -> int:
    return 8 * COUNTER_WORDS * (threads + 1)


class _Workspace:
    """What one run needs to itself: the arena, followed by the pool's counters and each thread's scratch."""

    def __init__(self, plan: Plan) -> None:
        self.memory = np.empty(0, np.uint8)
        self.prepared: dict[tuple[Shape, ...], _Prepared] = {}
        self.recent: tuple[Sized, _Queues] | None = None
        self.recyclers = [Recycler(result.dtype.numpy) for result in plan.results]


class Executable:
    def __init__(self, plan: Plan, weights: Array) -> None:
        self.plan, self.weights = plan, weights
        self.result_names = [result.name for result in plan.results]
        self._idle: list[_Workspace] = []
        self._loaded: _Loaded | None = None

    @property
    def loaded(self) -> _Loaded:
        if self._loaded is None:
            with linking:
                self._loaded = self._loaded or _Loaded(self.plan)
        return self._loaded

    def sized(self, shapes: Sequence[Shape]) -> Sized:
        return size_plan(self.plan, shapes, self.plan.threads)

    def run(self, feeds: list[Array], timings: Timings | None = None) -> list[Array]:
        """The results for feeds that are contiguous, aligned and of the plan's types."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.plan)
        try:
            shapes = tuple([feed.shape for feed in feeds])
            prepared = workspace.prepared.get(shapes) or self._prepare(workspace, shapes)
            results = list(map(Recycler.take, workspace.recyclers, prepared.shapes))
            pool = self.loaded.pool
            if pool.threads < prepared.threads:
                pool.grow(prepared.threads)
            if timings is None:
                failed = pool.run(pool.address, prepared.address, (*feeds, *results))
            else:
                readings = np.zeros((len(prepared.queues.chunks), 2), np.int64)
                timed = Job.from_buffer_copy(prepared.job)
                timed.clock_readings = readings.ctypes.data
                failed = pool.run(pool.address, ctypes.addressof(timed), (*feeds, *results))
                timings += [
                    (chunk.call, start, end)
                    for chunk, (start, end) in zip(prepared.queues.chunks, readings.tolist(), strict=True)
                ]
        finally:
            self._idle.append(workspace)
        if failed >= 0:
            raise bad_index(self.plan.calls[prepared.queues.chunks[failed].call])
        return results

    def repeat(self, feeds: list[Array], moves: Sequence[Move], counter: Array, end: int, flag: Array) -> None:
        """Run until `counter` reaches `end` or `flag` ends it. `moves` places the feeds and then the results."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.plan)
        try:
            shapes = tuple([feed.shape for feed in feeds])
            prepared = workspace.prepared.get(shapes) or self._prepare(workspace, shapes)
            pool, job = self.loaded.pool, Job.from_buffer_copy(prepared.job)
            pool.grow(prepared.threads)
            job.arrays, table = 0, (ctypes.c_int64 * (3 * len(moves)))(*itertools.chain(*moves))
            arguments = ctypes.byref(job), job.table, table, len(moves), counter.ctypes.data, end, flag.ctypes.data
            failed = native_repeat()(pool.run, pool.address, *arguments)
        finally:
            self._idle.append(workspace)
        if failed >= 0:
            raise bad_index(self.plan.calls[prepared.queues.chunks[failed].call])

    def _check_limits(self, sized: Sized) -> None:
        """Kernels count in 64 bits."""
        for name, shape in zip(self.result_names, sized.result_shapes, strict=True):
            if math.prod(filter(None, shape)) > LARGEST_SIZE:
                raise InputError(f"output {name!r} of shape {list(shape)} is too large: the most is 2^47 elements")
        for work in sized.works:
            if max(work.tasks, work.cycles * _STEPS_A_CYCLE) > MOST_STEPS:
                origins = ", ".join(self.plan.calls[work.call].origins)
                raise InputError(f"these sizes are too large: the kernel for {origins} would run for years")

    def _prepare(self, workspace: _Workspace, shapes: tuple[Shape, ...]) -> _Prepared:
        recent, threads = workspace.recent, self.plan.threads
        sized = size_plan(self.plan, shapes, threads, recent[0] if recent else None)
        self._check_limits(sized)
        needed = sized.arena_bytes + _counter_bytes(threads) + threads * sized.scratch_bytes
        if needed > workspace.memory.size:
            # Growing by a margin keeps a slowly rising size from reallocating at every call.
            workspace.memory = allocate(max(needed, workspace.memory.size * 3 // 2))
            workspace.prepared.clear()
        if len(workspace.prepared) >= _MOST_REMEMBERED_SHAPES:
            del workspace.prepared[next(iter(workspace.prepared))]
        queues = recent[1] if recent and recent[0].phases is sized.phases else _Queues(self.loaded, sized)
        workspace.recent = sized, queues
        prepared = workspace.prepared[shapes] = _Prepared(self, sized, workspace.memory, queues)
        return prepared
