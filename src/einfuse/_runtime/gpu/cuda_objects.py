"""Objects of the CUDA driver that free themselves, and the stream that a run is on."""

import contextlib
import contextvars
import sys
from collections.abc import Callable
from typing import Any

from einfuse._base.errors import Error
from einfuse._target.cuda import bindings, call, context

DEFAULT_STREAM = 1  # the legacy one, to both the driver and DLPack
current_stream = contextvars.ContextVar("current_stream", default=DEFAULT_STREAM)


class Owned:
    """`handle` is passed to the driver's function `destroy` when this is dropped, unless the process is ending."""

    def __init__(self, handle: Any, destroy: str, *more: object) -> None:
        self.handle, self._destroy, self._more = handle, destroy, more

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with contextlib.suppress(Error), context():
                if self._destroy in ("cuModuleUnload", "cuMemFree"):  # a kernel may still be using it
                    call("cuCtxSynchronize")
                call(self._destroy, self.handle, *self._more)


class StreamMemory(Owned):
    """Allocated and freed in the order of a stream, so that neither waits for the device."""

    def hand_to(self, stream: int) -> bool:
        """Returns whether that is another stream."""
        before, self._more = self._more, (stream,)
        return before != self._more


class MemoryPool:
    """The default pool gives its memory back at each synchronisation. This one keeps it, until it is dropped."""

    def __init__(self) -> None:
        driver = bindings("driver")
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
        self._pool = Owned(call("cuMemPoolCreate", properties), "cuMemPoolDestroy")
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", self._pool.handle, threshold, driver.cuuint64_t(2**64 - 1))

    def take(self, size: int, stream: int) -> StreamMemory:
        return StreamMemory(
            int(call("cuMemAllocFromPoolAsync", max(size, 1), self._pool.handle, stream)), "cuMemFreeAsync", stream
        )


def allocate(size: int) -> Owned:
    return Owned(int(call("cuMemAlloc", max(size, 1))), "cuMemFree")


def new_event(is_timed: bool = False) -> Owned:
    flags = 0 if is_timed else int(bindings("driver").CUevent_flags.CU_EVENT_DISABLE_TIMING)
    return Owned(call("cuEventCreate", flags), "cuEventDestroy")


def has_happened(event: Owned) -> bool:
    return not bindings("driver").cuEventQuery(event.handle)[0]
