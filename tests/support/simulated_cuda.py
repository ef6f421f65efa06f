"""A stand-in for the CUDA driver, whose memory is the host's and whose kernels run in the loop interpreter.

Work waits in its stream until something waits for it, freed memory is overwritten, and a graph runs the last of its
ready nodes first, so a missing dependency gives a wrong result.
"""

import contextlib
import ctypes
import itertools
from collections import Counter, defaultdict, deque

import numpy as np
from cuda.bindings import driver

from support.gpu_model import launch

SUCCESS = driver.CUresult.CUDA_SUCCESS
MEMORY = 1 << 28


class SimulatedDriver:
    """`functions` has the loop IR by symbol, and `calls` counts the uses of each entry point."""

    def __init__(self, monkeypatch):
        self.functions, self.calls, self.objects, self.blocks = {}, Counter(), {}, {}
        self.streams, self.numbers, self.contexts = defaultdict(deque), itertools.count(100), 0
        for name in (name for name in dir(self) if name.startswith("cu")):
            monkeypatch.setattr(driver, name, self._entry(name, getattr(driver, name)))

    def _entry(self, name, real):
        def entry(*arguments):
            if not self.calls[name]:  # the real one checks the arguments' types, and only then misses the driver
                with contextlib.suppress(RuntimeError):
                    real(*arguments)
            self.calls[name] += 1
            assert self.contexts or name.startswith(("cuInit", "cuDevice", "cuCtxPush")), f"{name} has no context"
            result = getattr(self, name)(*arguments)
            return (result,) if isinstance(result, driver.CUresult) else (SUCCESS, result)

        return entry

    def _new(self, item):
        self.objects[number := next(self.numbers)] = item
        return number

    def _drop(self, handle):
        del self.objects[handle]

    def _bytes(self, address):
        start = max(start for start in self.blocks if start <= address)
        assert address <= start + self.blocks[start].size
        return self.blocks[start][address - start :]

    def _snapshot(self, function, blocks, threads, pointers):
        function = self.objects[int(function)]
        count = len(function.buffers) + len(function.sizes) + 1
        values = [ctypes.c_uint64.from_address(at).value for at in (ctypes.c_uint64 * count).from_address(pointers)]
        addresses, sizes = values[: len(function.buffers)], values[len(function.buffers) : -1]
        assert blocks == function.tasks.evaluate(dict(zip(function.sizes, sizes, strict=True)).__getitem__)
        assert threads == function.block_size and not any(address % 16 for address in addresses)

        def run():
            if not launch(function, list(map(self._bytes, addresses)), sizes):
                self._bytes(values[-1])[0] = 1

        return run

    def cuInit(self, flags):
        return None

    cuDeviceGet = cuDevicePrimaryCtxRetain = staticmethod(lambda _: 0)
    cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = cuEventDestroy = cuMemPoolDestroy = _drop
    cuModuleLoadData = cuEventCreate = _new
    cuGraphUpload = staticmethod(lambda *_: None)

    def cuDeviceGetAttribute(self, key, device):
        return {"MAJOR": 9, "MINOR": 0, "COUNT": 132}[key.name.rpartition("_")[2]]

    def cuCtxPushCurrent(self, context):
        self.contexts += 1

    def cuCtxPopCurrent(self):
        self.contexts -= 1

    def cuModuleGetFunction(self, module, name):
        assert name in self.objects[module]
        return self._new(self.functions[name.decode()])

    def cuMemAlloc(self, size):
        if size > MEMORY:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        block = np.full(size, 0xFF, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def cuMemPoolCreate(self, properties):
        return self._new({})

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self.objects[pool][attribute.name] = int(value)

    def cuMemAllocFromPoolAsync(self, size, pool, stream):
        assert self.objects[pool]["CU_MEMPOOL_ATTR_RELEASE_THRESHOLD"] > MEMORY
        return self.cuMemAlloc(size)

    def cuMemFree(self, address):
        self.blocks.pop(address).fill(0xFF)

    def cuMemFreeAsync(self, address, stream):
        self.streams[stream].append(lambda: self.cuMemFree(address))

    def cuMemcpyHtoD(self, target, source, size):
        self._bytes(target)[:size] = np.frombuffer(ctypes.string_at(source, size), np.uint8)

    def cuMemcpyDtoH(self, target, source, size):
        ctypes.memmove(target, self._bytes(source)[:size].tobytes(), size)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.streams[stream].append(lambda: self.cuMemcpyHtoD(target, source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.streams[stream].append(lambda: self.cuMemcpyDtoH(target, source, size))

    def cuMemsetD8Async(self, target, value, size, stream):
        self.streams[stream].append(lambda: self._bytes(target)[:size].fill(value))

    def cuGraphCreate(self, flags):
        return self._new({})

    def cuGraphAddKernelNode(self, graph, dependencies, count, p):
        node, earlier = driver.CUgraphNode(next(self.numbers)), set(map(int, dependencies or ()))
        assert count == len(earlier)
        self.objects[graph][int(node)] = earlier, self._snapshot(p.func, p.gridDimX, p.blockDimX, p.kernelParams)
        return node

    def cuGraphAddEventRecordNode(self, graph, dependencies, count, event):
        node, earlier = driver.CUgraphNode(next(self.numbers)), set(map(int, dependencies or ()))
        self.objects[graph][int(node)] = earlier, lambda: self.objects.update({event: (None, [next(self.numbers)])})
        return node

    def cuGraphInstantiate(self, graph, flags):
        return self._new(self.objects[graph].copy())

    def cuGraphExecKernelNodeSetParams(self, graph, node, p):
        nodes = self.objects[graph]
        nodes[int(node)] = nodes[int(node)][0], self._snapshot(p.func, p.gridDimX, p.blockDimX, p.kernelParams)

    def cuGraphLaunch(self, graph, stream):
        waiting = self.objects[graph].copy()
        while waiting:
            ready = max(node for node, (earlier, _) in waiting.items() if earlier.isdisjoint(waiting))
            self.streams[stream].append(waiting.pop(ready)[1])

    def cuEventRecord(self, event, stream):
        self.objects[event] = stream, (times := [])
        self.streams[stream].append(lambda: times.append(next(self.numbers)))

    def cuEventQuery(self, event):
        return SUCCESS if self.objects[event][1] else driver.CUresult.CUDA_ERROR_NOT_READY

    def cuEventElapsedTime(self, start, end):
        return self.objects[end][1][0] - self.objects[start][1][0]

    def cuStreamWaitEvent(self, stream, event, flags):
        other, times = self.objects[event]
        self.streams[stream].append(lambda: self.cuStreamSynchronize(other, times))

    def cuStreamSynchronize(self, stream, until=()):
        while self.streams[stream] and not until:
            self.streams[stream].popleft()()

    def cuCtxSynchronize(self):
        for stream in reversed(list(self.streams)):
            self.cuStreamSynchronize(stream)
