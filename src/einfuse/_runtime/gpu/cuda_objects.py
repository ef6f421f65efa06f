"""Objects of the CUDA driver that free themselves, and the stream that a run is on."""

import contextlib
import contextvars
import weakref
from typing import Any

from einfuse._base.errors import Error
from einfuse._target.cuda import bindings, call, context

DEFAULT_STREAM = 1  # the legacy one, to both the driver and DLPack
current_stream = contextvars.ContextVar("current_stream", default=DEFAULT_STREAM)


def _release(destroy: str, *arguments: object) -> None:
    with contextlib.suppress(Error), context():
        if destroy in ("cuModuleUnload", "cuMemFree"):  # a kernel may still be using it
            call("cuCtxSynchronize")
        call(destroy, *arguments)


class Owned:
    """`handle` is passed to the driver's function `destroy` when this is dropped."""

    def __init__(self, handle: Any, destroy: str, *more: object) -> None:
        self.handle = handle
        self._finalizer = weakref.finalize(self, _release, destroy, handle, *more)
        self._finalizer.atexit = False


class StreamMemory(Owned):
    """Allocated and freed in the order of a stream, so that neither waits for the device."""

    def __init__(self, size: int, stream: int) -> None:
        super().__init__(int(call("cuMemAllocAsync", max(size, 1), stream)), "cuMemFreeAsync", stream)

    def hand_to(self, stream: int) -> None:
        self._finalizer.detach()
        Owned.__init__(self, self.handle, "cuMemFreeAsync", stream)


def allocate(size: int) -> Owned:
    return Owned(int(call("cuMemAlloc", max(size, 1))), "cuMemFree")


def event_on(stream: int, is_timed: bool = False) -> Owned:
    flags = 0 if is_timed else int(bindings("driver").CUevent_flags.CU_EVENT_DISABLE_TIMING)
    event = Owned(call("cuEventCreate", flags), "cuEventDestroy")
    call("cuEventRecord", event.handle, stream)
    return event


def has_happened(event: Owned) -> bool:
    return bool(bindings("driver").cuEventQuery(event.handle)[0].name == "CUDA_SUCCESS")
