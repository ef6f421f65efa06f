"""The back end for x86-64 and AArch64."""

from einfuse._backends.cpu.emit.llvm_ir import emit
from einfuse._backends.cpu.schedule.choose import default_schedules
from einfuse._backends.interface import Backend, Variant
from einfuse._base import machine_code
from einfuse._expr.scalar import Op, postorder
from einfuse._loops.ir import Function
from einfuse._lower.cpu.nest import lower_for_cpu
from einfuse._lower.storage import Storages
from einfuse._schedule.nest import Block, Nest
from einfuse._target.cpu import Target
from einfuse._target.host import host_target, lacking, usable_cores
from einfuse._target.units import Unit, vector_unit
from einfuse._tensor.kernel import Kernel


class Cpu(Backend):
    language = "LLVM IR"
    keys_a_block = 512
    uses_winograd = slides_vectors = works_in_place = grows_state = True
    reads_halves = False

    def __init__(self, target: Target) -> None:
        self.target, self.shortest_run = target, target.lanes

    def schedules(self, kernel: Kernel, threads: int) -> list[Variant]:
        return default_schedules(kernel, self.target, threads)

    def lower(self, nest: Nest, root: Block, storages: Storages) -> Function:
        return lower_for_cpu(self.target, nest, root, storages)

    def source(self, function: Function, symbol: str) -> str:
        return emit(function, symbol, self.target)

    def binary(self, function: Function, source: str) -> tuple[bytes, None]:
        return machine_code.object_code(source, self.target.triple, self.target.cpu), None

    def assembly(self, source: str) -> str:
        return machine_code.assembly(source, self.target.triple, self.target.cpu)

    def unit_of(self, block: Block) -> Unit | None:
        dots = [x.name for x in postorder([block.stage.body]) if isinstance(x, Op) and x.name.startswith("dot_")]
        return block.unit or (vector_unit(self.target.units, dots[0]) if dots else None)

    def mismatch(self, threads: int) -> str:
        if missing := lacking(self.target):
            return f"its processor lacks {', '.join(missing)}"
        if self.target.tune not in ("generic", host_target().tune):
            return f"its processor is a {host_target().tune}, not a {self.target.tune}"
        return f"it has {usable_cores()} cores for {threads} threads" if threads > usable_cores() else ""
