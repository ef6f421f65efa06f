"""Schedules, lowers and compiles each distinct kernel once."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import xxhash

from einfuse._backends.interface import Variant
from einfuse._backends.registry import backend_for
from einfuse._build import cache
from einfuse._build.in_place import overwritable
from einfuse._build.settings import Settings
from einfuse._build.workers import Workers
from einfuse._cost.launches import launch_costs
from einfuse._expr.index import Index, Size
from einfuse._lower.launches import Launch, lower, temporaries
from einfuse._runtime.plan import Code
from einfuse._schedule.keys import sizes_in
from einfuse._schedule.nest import Nest
from einfuse._schedule.steps import Step, replay
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel, Param
from einfuse._tensor.patterns import axes_in, points

Steps = tuple[Step, ...] | None  # None stands for the default schedule
_UNNAMED = "unnamed_kernel"


@dataclass(frozen=True)
class CompiledLaunch:
    """All that linking needs of a launch. `overwritable` pairs a result with an operand whose memory it could take."""

    code: Code
    buffers: tuple[str, ...]
    written: frozenset[str]
    sizes: tuple[Size, ...]
    tasks: Index
    scratch_bytes: Index
    costs: tuple[Index, Index, Index]
    overwritable: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Compiled:
    """One variant of a kernel. The stages in `folded` are constants, and `temporaries` pass between its launches."""

    chosen: Index
    folded: tuple[Stage, ...]
    temporaries: tuple[Param, ...]
    launches: tuple[CompiledLaunch, ...]


def compile_kernels(
    kernels: Sequence[Kernel], recorded: Mapping[Kernel, Steps], settings: Settings, workers: Workers
) -> dict[Kernel, list[Compiled]]:
    """Each is cached by itself, so a changed model, or a program built in Python, compiles only what is new."""
    target, threads = settings.target, settings.threads
    entries = {
        x: cache.kernel_entry(text=x.text, sizes=sizes_in(x), steps=recorded.get(x), target=target, threads=threads)
        for x in kernels
    }
    compiled = {kernel: found for kernel in kernels if (found := cache.load_kernel(entries[kernel])) is not None}
    longest_first = sorted((x for x in kernels if x not in compiled), key=lambda kernel: -len(kernel.text))
    jobs = [functools.partial(compile_kernel, x, target, threads, recorded.get(x)) for x in longest_first]
    results = workers.run(jobs, lambda done: settings.report("compiling kernels", done, len(jobs)))
    for kernel, compiled[kernel] in zip(longest_first, results, strict=True):
        cache.store_kernel(entries[kernel], compiled[kernel])
    return compiled


def compile_kernel(kernel: Kernel, target: AnyTarget, threads: int, steps: Steps = None) -> list[Compiled]:
    return [compile_variant(kernel, variant, target) for variant in variants_of(kernel, target, threads, steps)]


def variants_of(kernel: Kernel, target: AnyTarget, threads: int, steps: Steps) -> list[Variant]:
    """Tuned steps replace the general variant. Any other stays, for the sizes that it serves."""
    if steps is not None and not sizes_in(kernel):
        return [Variant(steps)]
    general, *others = backend_for(target).schedules(kernel, threads)
    return [general if steps is None else Variant(steps, general.chosen), *others]


def compile_variant(kernel: Kernel, variant: Variant, target: AnyTarget) -> Compiled:
    nest = replay(kernel, variant.steps, target)
    launches = [
        CompiledLaunch(
            _code(nest, launch, target),
            tuple(buffer.name for buffer in launch.function.buffers),
            launch.written,
            launch.function.sizes,
            launch.function.tasks,
            launch.function.scratch_bytes,
            launch_costs(
                [x.stage for x in launch.blocks],
                {x.name: (x.size, x.dtype.bytes) for x in launch.function.buffers},
                target,
            ),
            tuple(overwritable(kernel, nest, launch.blocks)) if backend_for(target).works_in_place else (),
        )
        for launch in launches_of(nest, target)
    ]
    return Compiled(variant.chosen, _constant_stages(nest), tuple(temporaries(nest)), tuple(launches))


def launches_of(nest: Nest, target: AnyTarget) -> list[Launch]:
    return lower(nest, backend_for(target).lower, {stage.name for stage in _constant_stages(nest)})


def source_of(launch: Launch, target: AnyTarget) -> tuple[str, str]:
    """The launch's symbol and its source. The symbol is a digest, so launches that come out alike share their code."""
    source = backend_for(target).source(launch.function, _UNNAMED)
    symbol = "kernel_" + xxhash.xxh3_128_hexdigest((source + launch.stages_text).encode())
    return symbol, source.replace(_UNNAMED, symbol)


def _code(nest: Nest, launch: Launch, target: AnyTarget) -> Code:
    backend, (symbol, source) = backend_for(target), source_of(launch, target)
    binary, device = backend.binary(launch.function, source)
    texts = zlib.compress(source.encode(), 1), launch.stages_text, backend.loops_text(nest, launch)
    units = dict.fromkeys(unit.name for unit in map(backend.unit_of, launch.blocks) if unit)
    return Code(symbol, binary, *texts, device, tuple(units))


def _constant_stages(nest: Nest) -> tuple[Stage, ...]:
    """The packs and other root stages that depend on constants alone."""
    constants = {param.name for param in nest.params if param.constant}
    return tuple(
        stage
        for block, stage in ((block, block.stage) for block in nest.blocks)
        if block.site is None and block.store is None and stage.reducer is None and stage.operands
        if not block.alignments
        if all(operand.name in constants for operand in stage.operands) and points(stage).value is not None
        if stage.body.vars == axes_in(stage.body)
        and not any(other.site and other.site.stage == block.name for other in nest.blocks)
    )
