"""`einfuse.load`."""

import os

from einfuse._api.boundary_module import with_boundary
from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import UnsupportedError
from einfuse._expr.memo import compiling
from einfuse._host.executable import runnable
from einfuse._host.ir import HostProgram
from einfuse._host.saved.file import read_module
from einfuse._runtime.plan import Plan
from einfuse._target.gpu import AnyTarget, Dialect, Gpu
from einfuse._target.host import lacking, usable_cores


def load(path: str | os.PathLike[str] | bytes) -> Module:
    """The module that `Module.save` wrote, or the bytes of its file. No kernel is compiled, and the weights are mapped.

    The file holds native code, so trust it as you would a shared library. The module uses the threads that it was
    compiled for, or the cores that this process may use if those are fewer.
    """
    with compiling():  # sizes are interned
        program, weights = read_module(path, usable_cores())
    if missing := lacking(program.target):
        raise UnsupportedError(
            f"{'the module' if isinstance(path, bytes) else path} was compiled for a processor with "
            f"{', '.join(missing)}, which this one lacks; compile the model here, or for a target that both have"
        )
    return with_boundary(module_of(program, weights))


def module_of(program: HostProgram | Plan, weights: Array) -> Module:
    return module_type(program.target)(program.feeds, runnable(program, weights))


def module_type(target: AnyTarget) -> type[Module]:
    if not isinstance(target, Gpu) or target.dialect is not Dialect.CUDA:
        return Module
    from einfuse._api.cuda_module import CudaModule

    return CudaModule
