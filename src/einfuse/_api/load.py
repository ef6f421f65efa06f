"""`einfuse.load`."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from einfuse._api.boundary_module import with_boundary
from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._base.limits import MOST_THREADS
from einfuse._expr.memo import compiling
from einfuse._host.executable import executable_for
from einfuse._host.fleet import best_for_host, unpacked
from einfuse._host.ir import HostProgram
from einfuse._host.saved.file import read_module
from einfuse._runtime.plan import Plan
from einfuse._target.gpu import AnyTarget, Dialect
from einfuse._target.host import default_threads, lacking, usable_cores


def load(path: str | os.PathLike[str] | bytes, threads: int | None = None) -> Module:
    """The module that `Module.save` wrote, or the bytes of its file, with the best of its targets for this host.

    The file holds native code, so trust it as you would a shared library. `threads` defaults to this host's cores, or
    to the number that was given to `compile` if that is less.
    """
    check_threads(threads)
    with compiling():  # sizes are interned
        programs, stored = read_module(path)
    program = best_for_host(programs)
    if missing := lacking(program.target):
        raise UnsupportedError(
            f"{'the module' if isinstance(path, bytes) else path} was compiled for a processor with "
            f"{', '.join(missing)}, which this one lacks; compile the model here, or add a target that it has"
        )
    module = module_of(*unpacked(with_threads(program, threads), stored))
    module._original = [with_threads(x, threads) for x in programs] if threads else programs, stored
    return with_boundary(module)


def check_threads(threads: object) -> None:
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= MOST_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")


def with_threads(program: HostProgram, threads: int | None) -> HostProgram:
    if threads:
        return replace(program, threads=int(threads), takes_all_cores=False)
    usual = default_threads() if program.takes_all_cores else min(program.threads, usable_cores())
    return replace(program, threads=usual)


def module_of(program: HostProgram | Plan, weights: Array) -> Module:
    return module_type(program.target)(program.feeds, executable_for(program, weights))


def module_of_fleet(programs: Sequence[HostProgram], stored: Array) -> Module:
    """It keeps all the targets, to be saved or exported."""
    module = module_of(*unpacked(best_for_host(programs), stored))
    module._original = programs, stored
    return module


def module_type(target: AnyTarget) -> type[Module]:
    if target.architecture != Dialect.CUDA:
        return Module
    from einfuse._api.cuda_module import CudaModule

    return CudaModule
