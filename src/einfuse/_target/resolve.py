"""From the name that users give to a target."""

from einfuse._base.errors import InputError, UnsupportedError
from einfuse._target import cpu, cuda, gpu, opencl
from einfuse._target.gpu import AnyTarget, Dialect, Gpu
from einfuse._target.host import host_target


def resolve_target(name: str) -> AnyTarget:
    """Without its device, `cuda` or `opencl` gets a modest one, so that compiling works and only running fails."""
    kind, _, model = name.partition(":")
    if name == "cpu":
        return host_target()
    if kind == "cpu":
        if model not in cpu.NAMED:
            raise InputError(f"unknown processor {model!r}; use one of {', '.join(sorted(cpu.NAMED))}")
        return cpu.NAMED[model]
    if name in list(Dialect):
        try:
            return present_gpu(Dialect(name))
        except UnsupportedError:
            return gpu.cuda(80) if name == Dialect.CUDA else gpu.ABSENT_OPENCL
    if kind == Dialect.CUDA:
        if model not in gpu.ARCHITECTURES:
            raise InputError(f"unknown CUDA architecture {model!r}; use one of {', '.join(gpu.ARCHITECTURES)}")
        return gpu.cuda(int(model.removeprefix("sm_")))
    raise UnsupportedError(
        f"target {name!r} is not supported; use cpu, cpu:<name>, cuda, cuda:<architecture> or opencl"
    )


def present_gpu(dialect: Dialect) -> Gpu:
    return cuda.present() if dialect is Dialect.CUDA else opencl.present()
