"""Schedules, lowers and compiles each distinct kernel once."""

import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from einfuse._autoschedule.choose import Variant, default_schedules
from einfuse._base.machine_code import object_code
from einfuse._build.settings import Settings
from einfuse._codegen.llvm_ir import emit
from einfuse._expr.index import Index
from einfuse._lower.launches import Launch, lower
from einfuse._runtime.plan import Code
from einfuse._schedule.nest import Nest
from einfuse._schedule.steps import replay
from einfuse._target.cpu import Target
from einfuse._tensor.ir import Stage
from einfuse._tensor.kernel import Kernel
from einfuse._tensor.patterns import axes_in, points


@dataclass(frozen=True)
class Compiled:
    """One variant of a kernel. The stages in `folded` are constants; `codes` numbers the code of each launch."""

    nest: Nest
    chosen: Index
    folded: tuple[Stage, ...]
    launches: tuple[Launch, ...]
    codes: tuple[int, ...]


class CodeFactory:
    """LLVM works on one function, in a thread of its own, while Python lowers the next."""

    def __init__(self, target: Target, executor: ThreadPoolExecutor) -> None:
        self.target, self._executor = target, executor
        self._codes: list[Future[Code]] = []

    def compile(self, kernel: Kernel, variant: Variant) -> Compiled:
        nest = replay(kernel, variant.steps)
        folded = _constant_stages(nest)
        launches = lower(nest, self.target.lanes, {stage.name for stage in folded})
        numbers = range(len(self._codes), len(self._codes) + len(launches))
        for number, launch in zip(numbers, launches, strict=True):
            symbol = f"kernel{number}"
            stages = "\n".join(repr(block.stage) for block in launch.blocks)
            described = Code(symbol, b"", b"", stages, repr(Nest(nest.params, launch.blocks)))
            self._codes.append(
                self._executor.submit(self._assemble, described, emit(launch.function, symbol, self.target))
            )
        return Compiled(nest, variant.chosen, folded, tuple(launches), tuple(numbers))

    def _assemble(self, code: Code, source: str) -> Code:
        binary = object_code(source, self.target.triple, self.target.cpu)
        return replace(code, binary=binary, source=zlib.compress(source.encode(), 1))

    def results(self) -> list[Future[Code]]:
        return self._codes


def compile_kernels(kernels: Sequence[Kernel], settings: Settings) -> tuple[dict[Kernel, list[Compiled]], list[Code]]:
    compiled, codes = {}, []
    with ThreadPoolExecutor(1) as executor:
        factory = CodeFactory(settings.target, executor)
        for done, kernel in enumerate(kernels):
            settings.report("scheduling kernels", done, len(kernels))
            compiled[kernel] = [
                factory.compile(kernel, variant)
                for variant in default_schedules(kernel, settings.target, settings.threads)
            ]
        for done, future in enumerate(factory.results()):
            settings.report("generating code", done, len(factory.results()))
            codes.append(future.result())
    return compiled, codes


def _constant_stages(nest: Nest) -> tuple[Stage, ...]:
    """The packs and other root stages that depend on constants alone."""
    constants = {param.name for param in nest.params if param.constant}
    return tuple(
        stage
        for block, stage in ((block, block.stage) for block in nest.blocks)
        if block.site is None and block.store is None and stage.reducer is None and stage.operands
        if all(operand.name in constants for operand in stage.operands) and points(stage).value is not None
        if stage.body.vars == axes_in(stage.body)
        and not any(other.site and other.site.stage == block.name for other in nest.blocks)
    )
