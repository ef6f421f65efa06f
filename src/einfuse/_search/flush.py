"""Drives memory out of every cache, as the rest of a model does to a kernel's weights between two of its runs."""

import ctypes
import functools
from collections.abc import Callable

import llvmlite.binding as llvm

from einfuse._base.dtypes import Array
from einfuse._base.limits import ALIGNMENT
from einfuse._base.machine_code import object_code
from einfuse._runtime.linker import Library
from einfuse._runtime.systems import CONVENTION
from einfuse._target.host import host_target

_SOURCE = """
define {convention} void @flush(ptr %start, i64 %bytes) nounwind {{
entry:
  br label %loop
loop:
  %offset = phi i64 [0, %entry], [%next, %loop]
  %line = getelementptr i8, ptr %start, i64 %offset
  call void asm sideeffect "{evict}", "r,~{{memory}}"(ptr %line)
  %next = add i64 %offset, {line}
  %more = icmp slt i64 %next, %bytes
  br i1 %more, label %loop, label %done
done:
  call void asm sideeffect "{wait}", "~{{memory}}"()
  ret void
}}
"""


def flush_source(is_x86: bool, unordered: bool) -> str:
    evict, wait = (f"clflush{'opt' * unordered} ($0)", "mfence") if is_x86 else ("dc civac, $0", "dsb ish")
    return _SOURCE.format(evict=evict, wait=wait, line=ALIGNMENT, convention=CONVENTION if is_x86 else "")


@functools.cache
def _native() -> tuple[object, Callable[[int, int], None]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmparser()
    target = host_target()
    source = flush_source(target.is_x86, target.is_x86 and llvm.get_host_cpu_features().get("clflushopt", False))
    code = Library([object_code(source, target.triple, target.cpu)])
    return code, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code["flush"])


def flush(block: Array) -> None:
    if block.size:
        _native()[1](block.ctypes.data, block.nbytes)
