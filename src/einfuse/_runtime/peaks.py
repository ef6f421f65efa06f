"""Measures what this machine can do at best, as a yardstick for kernels: multiply-adds, copying and reading."""

import ctypes
import functools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from einfuse._base.dtypes import Array
from einfuse._base.machine_code import object_code
from einfuse._runtime.linker import Library
from einfuse._runtime.memory import allocate
from einfuse._runtime.systems import CONVENTION
from einfuse._target.host import host_target

_FMA_STEPS = 1000
_STREAMS = 4  # vectors that a step of a memory loop moves
_SHORTEST_TRIAL = 0.002  # seconds
_PAGE = 4096


class Probe:
    """A native loop that every thread runs at once, each on its own two blocks of memory."""

    def __init__(self, loop: str, blocks: Sequence[tuple[Array, Array]], steps: int, units_a_step: int) -> None:
        self._loop, self._blocks, self._steps = _Loop.named(loop), blocks, steps
        self._units = len(blocks) * steps * units_a_step
        repeats = 1
        self._time(repeats)  # touches the pages
        while (seconds := self._time(repeats)) < _SHORTEST_TRIAL:
            repeats *= 4
        self._pace = seconds / repeats

    def rate(self, seconds: float = 0.05) -> float:
        """Units a second, over about that long."""
        repeats = max(1, round(seconds / self._pace))
        self._pace = self._time(repeats) / repeats
        return self._units / self._pace

    def _time(self, repeats: int) -> float:
        together = threading.Barrier(len(self._blocks))

        def work(blocks: tuple[Array, Array]) -> tuple[float, float]:
            source, destination = (block.ctypes.data for block in blocks)
            together.wait()
            start = time.perf_counter()
            self._loop.run(source, destination, self._steps, repeats)
            return start, time.perf_counter()

        with ThreadPoolExecutor(len(self._blocks)) as executor:
            spans = list(executor.map(work, self._blocks))
        return max(end for _, end in spans) - min(start for start, _ in spans)


def fma_probe(threads: int) -> Probe:
    """Its units are float32 operations, a multiply-add counting as two."""
    blocks = [(allocate(_PAGE), allocate(_PAGE)) for _ in range(threads)]
    for source, _ in blocks:
        source.view("float32")[:] = 0.5  # x * 0.5 + 0.5 settles at 1, far from subnormals and overflow
    return Probe("fma", blocks, _FMA_STEPS, 2 * host_target().lanes * _chains())


def copy_probe(size: int, threads: int) -> Probe:
    """Its units are bytes read or written, of which each pass has `size`: half of each kind."""
    return _memory_probe("copy", size, threads, 2)


def read_probe(size: int, threads: int) -> Probe:
    """Its units are bytes read, in passes over `size` of them."""
    return _memory_probe("read", size, threads, 1)


def _memory_probe(loop: str, size: int, threads: int, sides: int) -> Probe:
    step = 4 * host_target().lanes * _STREAMS
    steps = max(1, size // (threads * sides * step))
    # Half a page apart, so that the processor does not take loads to depend on recent stores.
    blocks = [
        (allocate(steps * step), allocate((steps * step if sides == 2 else _PAGE) + _PAGE // 2)[_PAGE // 2 :])
        for _ in range(threads)
    ]
    for source, _ in blocks:
        source[:] = 1  # untouched pages would all be one page of zeros
    return Probe(loop, blocks, steps, sides * step)


def _chains() -> int:
    """Independent multiply-adds: enough to hide their latency, with registers left for the operands."""
    return host_target().registers * 3 // 4


class _Loop:
    """`run(source, destination, steps, repeats)`, which releases the interpreter's lock."""

    def __init__(self, name: str) -> None:
        target = host_target()
        self._code = Library([object_code(_source(name, target.lanes), target.triple, target.cpu)])
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self.run = signature(self._code["probe"])

    @staticmethod
    @functools.cache
    def named(name: str) -> "_Loop":
        return _Loop(name)


def _source(loop: str, lanes: int) -> str:
    """Each chain carries one vector from step to step, and stores it at the end so that it is not optimised away."""
    vector = f"<{lanes} x {'float' if loop == 'fma' else 'i32'}>"
    multiply_add = f"@llvm.fmuladd.v{lanes}f32"
    starts, carried, step, ends = [], [], [], []
    for k in range(_chains() if loop == "fma" else _STREAMS):
        if loop == "fma":
            step.append(f"%next{k} = call {vector} {multiply_add}({vector} %x{k}, {vector} %half, {vector} %half)")
        else:
            step += [
                f"%place{k} = add i64 %first, {k}",
                f"%from{k} = getelementptr {vector}, ptr %source, i64 %place{k}",
                f"%value{k} = load volatile {vector}, ptr %from{k}",
            ]
        if loop == "copy":
            step += [
                f"%to{k} = getelementptr {vector}, ptr %destination, i64 %place{k}",
                f"store {vector} %value{k}, ptr %to{k}",
            ]
            continue
        if loop == "read":
            step.append(f"%next{k} = xor {vector} %x{k}, %value{k}")
        starts.append(f"%start{k} = load volatile {vector}, ptr %source")
        carried.append(f"%x{k} = phi {vector} [ %start{k}, %pass ], [ %next{k}, %step ]")
        ends.append(f"store volatile {vector} %next{k}, ptr %destination")
    lines = [
        f"declare <{lanes} x float> {multiply_add}(<{lanes} x float>, <{lanes} x float>, <{lanes} x float>)",
        f"define {CONVENTION} void @probe(ptr %source, ptr %destination, i64 %steps, i64 %repeats) #0 {{",
        "entry:",
        f"%half = load {vector}, ptr %source",
        "br label %pass",
        "pass:",
        "%passes = phi i64 [ 0, %entry ], [ %passes.next, %passed ]",
        *starts,
        "br label %step",
        "step:",
        "%count = phi i64 [ 0, %pass ], [ %count.next, %step ]",
        *carried,
        f"%first = mul i64 %count, {_STREAMS}",
        *step,
        "%count.next = add i64 %count, 1",
        "%more = icmp slt i64 %count.next, %steps",
        "br i1 %more, label %step, label %passed",
        "passed:",
        *ends,
        "%passes.next = add i64 %passes, 1",
        "%again = icmp slt i64 %passes.next, %repeats",
        "br i1 %again, label %pass, label %done",
        "done:",
        "ret void",
        "}",
        f'attributes #0 = {{ nounwind "min-legal-vector-width"="{32 * lanes}" "prefer-vector-width"="{32 * lanes}" }}',
    ]
    return "\n".join(lines) + "\n"
