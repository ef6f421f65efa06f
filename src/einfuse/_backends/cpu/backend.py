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
from einfuse._target.units import Unit, vector_unit
from einfuse._tensor.kernel import Kernel


class Cpu(Backend):
    language, uses_winograd, reads_halves, works_in_place = "LLVM IR", True, False, True
    slides_vectors = True
    keys_a_block = 512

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
