"""Schedules, lowers and compiles each distinct kernel once."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import xxhash

from einfuse._backends.cpu.emit.llvm_ir import emit
from einfuse._backends.cpu.schedule.choose import Variant, default_schedules
from einfuse._backends.gpu.emit.nvrtc import assemble
from einfuse._backends.gpu.emit.source import emit as emit_c
from einfuse._backends.gpu.schedule.choose import gpu_schedules
from einfuse._base.machine_code import object_code
from einfuse._build.costs import launch_costs
from einfuse._build.in_place import overwritable
from einfuse._build.settings import Settings
from einfuse._build.workers import Workers
from einfuse._expr.index import Index, Size
from einfuse._loops.ir import Checked, Space
from einfuse._lower.cpu.nest import lower_for_cpu
from einfuse._lower.gpu.nest import lower_for_gpu
from einfuse._lower.launches import Launch, lower, temporaries
from einfuse._runtime.plan import Code, DeviceCode
from einfuse._schedule.gpu.placement import place
from einfuse._schedule.keys import sizes_in
from einfuse._schedule.nest import Nest
from einfuse._schedule.steps import Step, replay
from einfuse._target.gpu import AnyTarget, Dialect, Gpu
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
    longest_first = sorted(kernels, key=lambda kernel: -len(kernel.text))
    jobs = [
        functools.partial(compile_kernel, x, settings.target, settings.threads, recorded.get(x)) for x in longest_first
    ]
    compiled = workers.run(jobs, lambda done: settings.report("compiling kernels", done, len(jobs)))
    return dict(zip(longest_first, compiled, strict=True))


def compile_kernel(kernel: Kernel, target: AnyTarget, threads: int, steps: Steps = None) -> list[Compiled]:
    return [compile_variant(kernel, variant, target) for variant in variants_of(kernel, target, threads, steps)]


def variants_of(kernel: Kernel, target: AnyTarget, threads: int, steps: Steps) -> list[Variant]:
    """Tuned steps replace the general variant. Any other stays, for the sizes that it serves."""
    if steps is not None and not sizes_in(kernel):
        return [Variant(steps)]
    general, *others = (
        gpu_schedules(kernel, target) if isinstance(target, Gpu) else default_schedules(kernel, target, threads)
    )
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
            launch_costs(launch, target),
            () if isinstance(target, Gpu) else tuple(overwritable(kernel, nest, launch.blocks)),
        )
        for launch in launches_of(nest, target)
    ]
    return Compiled(variant.chosen, _constant_stages(nest), tuple(temporaries(nest)), tuple(launches))


def launches_of(nest: Nest, target: AnyTarget) -> list[Launch]:
    how = (
        functools.partial(lower_for_gpu, target)
        if isinstance(target, Gpu)
        else functools.partial(lower_for_cpu, target)
    )
    return lower(nest, how, {stage.name for stage in _constant_stages(nest)})


def source_of(launch: Launch, target: AnyTarget) -> tuple[str, str]:
    """The launch's symbol and its source. The symbol is a digest, so launches that come out alike share their code."""
    function = launch.function
    source = emit_c(function, _UNNAMED, target.dialect) if isinstance(target, Gpu) else emit(function, _UNNAMED, target)
    symbol = "kernel_" + xxhash.xxh3_128_hexdigest((source + _stages_text(launch)).encode())
    return symbol, source.replace(_UNNAMED, symbol)


def _stages_text(launch: Launch) -> str:
    return "\n".join(repr(block.stage) for block in launch.blocks)


def _code(nest: Nest, launch: Launch, target: AnyTarget) -> Code:
    symbol, source = source_of(launch, target)
    trips = place(nest, nest.root_of(launch.blocks[0])).trips if isinstance(target, Gpu) else {}
    texts = zlib.compress(source.encode(), 1), _stages_text(launch), Nest(nest.params, launch.blocks).text(trips)
    if not isinstance(target, Gpu):
        return Code(symbol, object_code(source, target.triple, target.cpu), *texts)
    function = launch.function
    shared = sum(buffer.size.hi * buffer.dtype.bytes for buffer in function.declared(Space.SHARED))
    needs = function.block_size, shared, any(isinstance(node, Checked) for node in function.nodes)
    if target.dialect is Dialect.OPENCL:  # the driver builds it
        return Code(symbol, source.encode(), *texts, DeviceCode(*needs))
    built = assemble(source, target.name)
    return Code(symbol, built.cubin, *texts, DeviceCode(*needs, built.registers, built.spilled_bytes))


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
