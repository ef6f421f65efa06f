"""Runs a plan through the CUDA driver. A run is one graph, in which the calls of a phase are parallel branches."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import UnsupportedError
from einfuse._runtime.gpu.arrays import DeviceArray
from einfuse._runtime.gpu.cuda_objects import MemoryPool, Owned, allocate, current_stream, has_happened, new_event
from einfuse._runtime.gpu.device import MOST_REMEMBERED_SHAPES, ArenaLayout, DevicePlan, Sizes, Start
from einfuse._runtime.plan import Plan, Timings
from einfuse._runtime.sizing import Sized
from einfuse._target.cuda import bindings, call, context, present
from einfuse._target.gpu import Gpu


class _Node:
    """A launch, whose arguments are entries of the graph's table."""

    def __init__(self, start: Start, function: Any, slots: Sequence[int], table: Array) -> None:
        self.start, self.slots, self.handle = start, frozenset(slots), None
        self._pointers = table.ctypes.data + 8 * np.array(slots, np.int64)
        self.parameters = parameters = bindings("driver").CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = function, self._pointers.ctypes.data
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = start.blocks, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = start.threads, 1, 1


class _Graph:
    """A plan at one set of shapes, in one arena. Only the addresses of feeds and results can change."""

    def __init__(self, plan: Plan, layout: ArenaLayout, functions: Sequence[Any], weights: int, arena: int) -> None:
        self.layout, self.staging = layout, [arena + offset for offset in layout.ports]
        table = [*self.staging, *(weights + offset for offset in plan.constants)]
        table += [*(arena + offset for offset in layout.temporaries), *layout.sizes]
        self._table = np.array([*table, *range(arena, arena + 4 * len(plan.calls), 4)], np.uint64)
        self.nodes = [
            _Node(x, functions[plan.calls[x.call].code], (*plan.calls[x.call].slots, len(table) + x.call), self._table)
            for x in layout.starts
        ]
        self._graph, earlier = Owned(call("cuGraphCreate", 0), "cuGraphDestroy"), list[Any]()
        for _, group in itertools.groupby(self.nodes, lambda node: plan.calls[node.start.call].phase):
            phase = list(group)
            for node in phase:
                node.handle = call(
                    "cuGraphAddKernelNode", self._graph.handle, earlier or None, len(earlier), node.parameters
                )
            earlier = [node.handle for node in phase]
        self.instance = Owned(call("cuGraphInstantiate", self._graph.handle, 0), "cuGraphExecDestroy")
        self._bound = self.staging
        self._users = [[node for node in self.nodes if slot in node.slots] for slot in range(len(self.staging))]

    def bind(self, addresses: list[int]) -> None:
        if addresses != self._bound:
            changes = zip(self._users, addresses, self._bound, strict=True)
            self._table[: len(addresses)] = self._bound = addresses
            for node in {node for users, new, old in changes if new != old for node in users}:
                call("cuGraphExecKernelNodeSetParams", self.instance.handle, node.handle, node.parameters)


class CudaPlan(DevicePlan):
    """If any feed is a `DeviceArray`, so are the results, and the run is only queued, unless it checks indices."""

    _arena: Owned

    def __init__(self, gpu: Gpu, plan: Plan, weights: Array, sized: Callable[[Sizes], Sized]) -> None:
        super().__init__(gpu, plan, weights, sized)
        self._arena_bytes = 0
        self._graphs: dict[Sizes, _Graph] = {}
        self._running: deque[tuple[Owned, object]] = deque()  # the end of each run, and what must live until then
        self._spare_events: list[Owned] = []
        self._last_stream: int | None = None

    @functools.cached_property
    def _pool(self) -> MemoryPool:
        return MemoryPool()

    @functools.cached_property
    def _program(self) -> tuple[list[Any], Owned, list[Owned]]:
        """The kernels, the weights on the device, and the modules that hold the kernels."""
        target, device = self.gpu, present()
        if target.name[:-1] != device.name[:-1] or target.name > device.name:
            raise UnsupportedError(f"this module was compiled for {target.name}, and the GPU is an {device.name}")
        modules = [Owned(call("cuModuleLoadData", code.binary), "cuModuleUnload") for code in self.plan.codes]
        symbols, weights = [code.symbol.encode() for code in self.plan.codes], allocate(self.weights.size)
        if self.weights.size:
            call("cuMemcpyHtoD", weights.handle, self.weights.ctypes.data, self.weights.size)
            call("cuCtxSynchronize")  # a copy from pageable memory may return early
        return (
            [call("cuModuleGetFunction", x.handle, y) for x, y in zip(modules, symbols, strict=True)],
            weights,
            modules,
        )

    def run(self, feeds: list[Any], sizes: Sizes, timings: Timings | None = None) -> list[Any]:
        stream = current_stream.get()
        with self._lock, context():
            graph = self._graph_for(sizes)
            layout, staging = graph.layout, graph.staging[len(feeds) :]
            if not any(isinstance(feed, DeviceArray) for feed in feeds):
                self._launch(graph, feeds, staging, stream, timings)
                return _fetch(staging, self._empty_results(layout), stream)
            memories = [self._pool.take(size, stream) for size in layout.port_bytes[len(feeds) :]]
            done = self._launch(graph, feeds, [memory.handle for memory in memories], stream, timings)
            results = zip(memories, layout.result_shapes, self.plan.results, strict=True)
            return [DeviceArray(memory.handle, shape, port.dtype, memory, done) for memory, shape, port in results]

    def run_in_place(self, feeds: list[Array], sizes: Sizes) -> None:
        with self._lock, context():
            graph, stream = self._graph_for(sizes), current_stream.get()
            self._launch(graph, feeds, graph.staging[len(feeds) :], stream, None)
            _fetch(graph.staging, feeds, stream)

    def _launch(
        self, graph: _Graph, feeds: list[Any], results: list[int], stream: int, timings: Timings | None
    ) -> Owned:
        while self._running and has_happened(self._running[0][0]):
            self._spare_events.append(self._running.popleft()[0])
        if self._running and stream != self._last_stream:
            call("cuStreamWaitEvent", stream, self._running[-1][0].handle, 0)
        addresses = []
        for feed, staging in zip(feeds, graph.staging, strict=False):
            addresses.append(feed._address if isinstance(feed, DeviceArray) else staging)
            if not isinstance(feed, DeviceArray) and feed.size:
                call("cuMemcpyHtoDAsync", staging, feed.ctypes.data, feed.nbytes, stream)
        graph.bind(addresses + results)
        if self._checks:
            call("cuMemsetD8Async", self._arena.handle, 0, 4 * len(self.plan.calls), stream)
        if timings is None:
            call("cuGraphLaunch", graph.instance.handle, stream)
        else:
            timings += _timed(graph.nodes, stream)
        # A result that still holds a spare event then waits for this run, which follows its own.
        done, self._last_stream = self._spare_events.pop() if self._spare_events else new_event(), stream
        call("cuEventRecord", done.handle, stream)
        self._running.append((done, feeds.copy()))
        if self._checks:
            self._raise_if_failed(*_fetch([self._arena.handle], [np.empty(len(self.plan.calls), np.int32)], stream))
        return self._running[-1][0]

    def _graph_for(self, sizes: Sizes) -> _Graph:
        if sizes not in self._graphs:
            layout, (functions, weights, _) = ArenaLayout(self.plan, self._sized(sizes)), self._program
            if layout.bytes > self._arena_bytes:
                self._graphs.clear()
                self._arena, self._arena_bytes = allocate(layout.bytes), layout.bytes
            if len(self._graphs) >= MOST_REMEMBERED_SHAPES:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[sizes] = _Graph(self.plan, layout, functions, weights.handle, self._arena.handle)
        return self._graphs[sizes]


def _fetch(addresses: Sequence[int], arrays: list[Array], stream: int) -> list[Array]:
    for address, array in zip(addresses, arrays, strict=False):
        if array.size:
            call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
    call("cuStreamSynchronize", stream)
    return arrays


def _timed(nodes: Sequence[_Node], stream: int) -> Timings:
    """One kernel after another, between events. They are a graph, so that the device never waits for Python."""
    graph, events = Owned(call("cuGraphCreate", 0), "cuGraphDestroy"), [new_event(is_timed=True)]
    last = call("cuGraphAddEventRecordNode", graph.handle, None, 0, events[0].handle)
    for node in nodes:
        events.append(new_event(is_timed=True))
        kernel = call("cuGraphAddKernelNode", graph.handle, [last], 1, node.parameters)
        last = call("cuGraphAddEventRecordNode", graph.handle, [kernel], 1, events[-1].handle)
    instance = Owned(call("cuGraphInstantiate", graph.handle, 0), "cuGraphExecDestroy")
    call("cuGraphUpload", instance.handle, stream)
    call("cuGraphLaunch", instance.handle, stream)
    call("cuStreamSynchronize", stream)
    clock = [round(1e6 * call("cuEventElapsedTime", events[0].handle, event.handle)) for event in events]
    return [(node.start.call, *times) for node, times in zip(nodes, itertools.pairwise(clock), strict=True)]
