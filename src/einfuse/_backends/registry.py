"""The back end of each kind of target. Each is imported when it is first needed."""

from einfuse._backends.interface import Backend
from einfuse._target.gpu import AnyTarget, Dialect, Gpu


def backend_for(target: AnyTarget) -> Backend:
    if isinstance(target, Gpu):
        from einfuse._backends.gpu.backend import Cuda, OpenCl

        return Cuda(target) if target.dialect is Dialect.CUDA else OpenCl(target)
    from einfuse._backends.cpu.backend import Cpu

    return Cpu(target)
