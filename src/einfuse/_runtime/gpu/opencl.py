"""Runs a plan through OpenCL. All its kernels are one program, since each build costs a driver about a second."""

import contextlib
import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._runtime.gpu.device import MOST_REMEMBERED_SHAPES, ArenaLayout, DevicePlan, Sizes
from einfuse._runtime.plan import Plan, Timings
from einfuse._runtime.sizing import Sized
from einfuse._target.gpu import Gpu
from einfuse._target.opencl import device, library


@functools.cache
def _queue() -> Any:
    cl = library()
    return cl.CommandQueue(cl.Context([device()]), properties=cl.command_queue_properties.PROFILING_ENABLE)


@contextlib.contextmanager
def _driver() -> Iterator[Any]:
    cl = library()
    try:
        yield cl
    except cl.MemoryError as error:
        raise InputError(f"the OpenCL device has too little free memory: {error}") from None
    except cl.Error as error:
        raise UnsupportedError(f"the OpenCL driver failed: {error}") from None


def _buffer(size: int, contents: Array | None = None) -> Any:
    cl, most = library(), device().max_mem_alloc_size
    if size > most:
        raise InputError(f"this needs {size:,} bytes of memory in one piece, and the OpenCL device allows {most:,}")
    buffer = cl.Buffer(_queue().context, cl.mem_flags.READ_WRITE, max(size, 1))
    if contents is not None and size:
        cl.enqueue_copy(_queue(), buffer, contents)
    return buffer


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class OpenClPlan(DevicePlan):
    def __init__(self, gpu: Gpu, plan: Plan, weights: Array, sized: Callable[[Sizes], Sized]) -> None:
        super().__init__(gpu, plan, weights, sized)
        self._arena: Any = None
        self._layouts: dict[Sizes, tuple[ArenaLayout, Any, list[int]]] = {}

    @functools.cached_property
    def _program(self) -> tuple[list[Any], Any]:
        """The kernels, and the weights on the device."""
        cl, codes = library(), self.plan.codes
        program = cl.Program(_queue().context, "".join(zlib.decompress(code.source).decode() for code in codes))
        rounds = device().single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        if codes:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program.build(["-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds), cache_dir=False)
        return [cl.Kernel(program, code.symbol) for code in codes], _buffer(self.weights.size, self.weights)

    def run(self, feeds: list[Array], sizes: Sizes, timings: Timings | None = None) -> list[Array]:
        with self._lock, _driver():
            layout = self._launch(feeds, sizes, timings)
            return self._fetch(layout.ports[len(feeds) :], self._empty_results(layout))

    def run_in_place(self, feeds: list[Array], sizes: Sizes) -> None:
        with self._lock, _driver():
            self._fetch(self._launch(feeds, sizes, None).ports, feeds)

    def _launch(self, feeds: list[Array], sizes: Sizes, timings: Timings | None) -> ArenaLayout:
        cl, queue, calls = library(), _queue(), self.plan.calls
        layout, table, firsts = self._prepared(sizes)
        (kernels, weights), status, events = self._program, np.zeros(len(calls), np.int32), []
        for offset, array in zip((0, *layout.ports), (status, *feeds), strict=False):
            if array.size:
                cl.enqueue_copy(queue, self._arena, _bytes_of(array), dst_offset=offset)
        for start, first in zip(layout.starts, firsts, strict=False):
            kernel = kernels[calls[start.call].code]
            kernel.set_args(self._arena, weights, table, np.int32(first))
            events.append(cl.enqueue_nd_range_kernel(queue, kernel, (start.blocks * start.threads,), (start.threads,)))
        queue.finish()
        if timings is not None:
            timings += [(x.call, y.profile.start, y.profile.end) for x, y in zip(layout.starts, events, strict=True)]
        if self._checks:
            self._raise_if_failed(*self._fetch([0], [status]))
        return layout

    def _fetch(self, offsets: list[int], arrays: list[Array]) -> list[Array]:
        for offset, array in zip(offsets, arrays, strict=False):
            if array.size:
                library().enqueue_copy(_queue(), _bytes_of(array), self._arena, src_offset=offset)
        return arrays

    def _prepared(self, sizes: Sizes) -> tuple[ArenaLayout, Any, list[int]]:
        """Also the table of arguments on the device, and where those of each launch start in it."""
        if sizes not in self._layouts:
            layout, table, firsts = ArenaLayout(self.plan, self._sized(sizes)), list[int](), list[int]()
            entries = [*layout.ports, *(~offset for offset in self.plan.constants), *layout.temporaries, *layout.sizes]
            for start in layout.starts:
                firsts.append(len(table))
                table += [*(entries[slot] for slot in self.plan.calls[start.call].slots), 4 * start.call]
            if self._arena is None or self._arena.size < layout.bytes:
                self._arena = _buffer(layout.bytes)
            if len(self._layouts) >= MOST_REMEMBERED_SHAPES:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[sizes] = layout, _buffer(8 * len(table), np.array(table, np.int64)), firsts
        return self._layouts[sizes]
