"""Compiles CUDA C with NVRTC, which needs neither a GPU nor a driver."""

import re
from typing import Any, NamedTuple

from einfuse._base.errors import CompilerError, UnsupportedError
from einfuse._target.cuda import bindings


class Assembled(NamedTuple):
    cubin: bytes
    ptx: str
    registers: int
    spilled_bytes: int


def assemble(source: str, architecture: str) -> Assembled:
    """The assembler may spill to fit one more block on a processor. It is then told that one block is enough."""
    built = _assemble(source, architecture)
    return _assemble(source, architecture, b"--ptxas-options=--minnctapersm=1") if built.spilled_bytes else built


def _assemble(source: str, architecture: str, *more: bytes) -> Assembled:
    nvrtc = bindings("nvrtc")
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except RuntimeError as error:  # its library cannot be loaded
        raise UnsupportedError(f"the target cuda needs NVRTC, from the extra `cuda` of einfuse: {error}") from None
    try:
        # With its own cache, NVRTC would not run the assembler again, and so not report on registers.
        options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=-v", b"--no-cache", b"-w", *more]
        options.append(b"--fmad=false")  # lowering has fused what may be
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(nvrtc, program, "ProgramLog").decode().rstrip("\0")
        if status.name == "NVRTC_ERROR_INVALID_OPTION":
            raise UnsupportedError(f"this version of NVRTC cannot compile for {architecture}: {log}")
        if status.name != "NVRTC_SUCCESS":
            raise CompilerError(f"NVRTC refused a kernel: {log}")
        counts = (
            max(map(int, re.findall(text, log))) for text in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
        )
        return Assembled(
            _output(nvrtc, program, "CUBIN"), _output(nvrtc, program, "PTX").decode().rstrip("\0"), *counts
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(nvrtc: Any, program: Any, kind: str) -> bytes:
    output = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{kind}")(program, output)
    return bytes(output)
