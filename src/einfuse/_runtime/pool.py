"""The process's one thread pool, whose native half is `pool.ll`."""

import ctypes
import functools
import os
import string
import threading
import time
from importlib import resources

from einfuse._base.machine_code import object_code
from einfuse._runtime.linker import Library
from einfuse._target.host import host_target

_SPIN_NANOSECONDS = 1_000_000  # how long a worker stays ready for the next run before it sleeps
_POOL_BYTES, _CONDITION_OFFSET = 512, 128
COUNTER_WORDS = 16

_X86 = """
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}
define internal void @restore_flags(i32 %flags) nounwind {
  %slot = alloca i32
  store i32 %flags, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
define internal i32 @set_ieee_flags() nounwind {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %flags = load i32, ptr %slot
  call void @restore_flags(i32 8127) ; IEEE_MODE of _target/cpu.py
  ret i32 %flags
}
"""
_ARM = """
declare void @llvm.aarch64.isb(i32)
define internal void @pause() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
define internal void @restore_flags(i32 %flags) nounwind {
  ret void
}
define internal i32 @set_ieee_flags() nounwind {
  ret i32 0
}
"""


class Job(ctypes.Structure):
    """`%Job` of `pool.ll`."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("chunks", "bounds", "phases", "threads", "table", "scratch", "scratch_stride"),
            *("counters", "clock_readings", "arrays", "failed_chunk"),
        )
    )


def pool_source(is_x86: bool) -> str:
    return string.Template(resources.files(__package__).joinpath("pool.ll").read_text()).substitute(
        processor=_X86 if is_x86 else _ARM,
        clock=time.CLOCK_MONOTONIC,
        spin=_SPIN_NANOSECONDS,
        tuple_items=tuple.__basicsize__,
        array_data=object.__basicsize__,  # NumPy's ABI puts the data pointer right after the object's header
    )


class Pool:
    """Workers start when a run first needs them, and live as long as the process."""

    def __init__(self) -> None:
        target = host_target()
        code = Library([object_code(pool_source(target.is_x86), target.triple, target.cpu)])
        self._code = code
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)(code["run"])
        self._serve = ctypes.c_void_p(code["serve"])
        self._libc = ctypes.CDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        self._start_empty()
        os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        self.address: int = self._libc.calloc(1, _POOL_BYTES)
        self.threads = 1
        self._growing = threading.Lock()
        self._libc.pthread_mutex_init(ctypes.c_void_p(self.address), None)
        self._libc.pthread_cond_init(ctypes.c_void_p(self.address + _CONDITION_OFFSET), None)

    def grow(self, threads: int) -> None:
        """Start workers until there are `threads` with the caller. If one cannot start, the others do its share."""
        with self._growing:
            while self.threads < threads:
                argument = (ctypes.c_int64 * 2).from_address(self._libc.calloc(2, 8))
                argument[0], argument[1] = self.address, self.threads
                self._libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, self._serve, argument)
                self.threads += 1


@functools.cache
def shared_pool() -> Pool:
    return Pool()
