"""A build from end to end: rewrite, fuse, compile the kernels, and link them."""

from dataclasses import replace

from einfuse._backends.registry import backend_for
from einfuse._base.dtypes import Array
from einfuse._build.kernels import compile_kernels
from einfuse._build.link import link_program
from einfuse._build.passes import rewrite
from einfuse._build.settings import Settings
from einfuse._build.workers import Workers, shared_workers
from einfuse._fuse.extract import Instance, extract_kernels
from einfuse._fuse.layout import Layouts
from einfuse._fuse.policy import partition_stages
from einfuse._runtime.plan import Plan, RecordUse
from einfuse._target.host import usable_cores
from einfuse._tensor.ir import Program

_TENSORS_A_WORKER = 100  # fewer are compiled before a worker has started
_MOST_WORKERS = 15


def fuse(program: Program, settings: Settings) -> tuple[Program, list[Instance]]:
    backend = backend_for(settings.target)
    layouts = Layouts(program, backend.shortest_run, backend.slides_vectors, settings.tuning.decide)
    partition = partition_stages(layouts, settings.target, settings.threads, settings.tuning.decide)
    return layouts.program, extract_kernels(partition, layouts)


def hire(workers: Workers, wanted: int, settings: Settings) -> None:
    count = min(usable_cores() - 1, wanted, _MOST_WORKERS)
    workers.hire(count, compile_kernels.__module__, type(backend_for(settings.target)).__module__)


def build(program: Program, settings: Settings) -> tuple[Plan, Array]:
    """The plan and its weights."""
    settings.report("fusing")
    with shared_workers() as workers:
        hire(workers, len(program.tensors) // _TENSORS_A_WORKER, settings)
        program, instances = fuse(rewrite(program, settings), settings)
        kernels = list(dict.fromkeys(instance.kernel for instance in instances))
        recorded, stale = settings.tuning.recorded(kernels, settings.target)
        compiled = compile_kernels(kernels, recorded, settings, workers)
    settings.report("packing weights")
    plan, weights = link_program(program, instances, compiled, settings.target, settings.threads)
    return replace(plan, records=RecordUse(len(recorded), len(kernels) - len(recorded), tuple(stale))), weights
