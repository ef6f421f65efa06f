"""The back ends for CUDA and OpenCL, which differ only in how a kernel is spelt and built."""

from dataclasses import replace

from einfuse._backends.gpu.emit import nvrtc
from einfuse._backends.gpu.emit.source import emit
from einfuse._backends.gpu.schedule.choose import gpu_schedules
from einfuse._backends.interface import Backend, Variant
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._loops.ir import Checked, Function, Space
from einfuse._lower.gpu.nest import lower_for_gpu
from einfuse._lower.launches import Launch
from einfuse._lower.storage import Storages
from einfuse._runtime.plan import DeviceCode
from einfuse._schedule.gpu.placement import place
from einfuse._schedule.gpu.tensor_cores import half_factors
from einfuse._schedule.nest import Block, Nest
from einfuse._target.gpu import Gpu
from einfuse._target.resolve import present_gpu
from einfuse._target.units import Unit
from einfuse._tensor.kernel import Kernel


class _Gpu(Backend):
    language = "C"
    shortest_run = 8
    keys_a_block = 64
    uses_winograd = slides_vectors = works_in_place = grows_state = False
    reads_halves = True

    def __init__(self, target: Gpu) -> None:
        self.target = target

    def schedules(self, kernel: Kernel, threads: int) -> list[Variant]:
        return gpu_schedules(kernel, self.target)

    def lower(self, nest: Nest, root: Block, storages: Storages) -> Function:
        return lower_for_gpu(self.target, nest, root, storages)

    def source(self, function: Function, symbol: str) -> str:
        return emit(function, symbol, self.target.dialect)

    def unit_of(self, block: Block) -> Unit | None:
        dtypes = tuple(read.dtype for read in half_factors(block.stage))
        return next((unit for unit in self.target.units if block.tensorized and unit.operands == dtypes), None)

    def mismatch(self, threads: int) -> str:
        try:
            found = present_gpu(self.target.dialect).name
        except UnsupportedError as error:
            return str(error)
        return "" if found == self.target.name else f"its device is {found}, not {self.target.name}"

    def loops_text(self, nest: Nest, launch: Launch) -> str:
        return Nest(nest.params, launch.blocks).text(place(nest, nest.root_of(launch.blocks[0])).trips)


class Cuda(_Gpu):
    def binary(self, function: Function, source: str) -> tuple[bytes, DeviceCode]:
        built = nvrtc.assemble(source, self.target.name)
        return built.cubin, replace(_needs(function), registers=built.registers, spilled_bytes=built.spilled_bytes)

    def assembly(self, source: str) -> str:
        return nvrtc.assemble(source, self.target.name).ptx


class OpenCl(_Gpu):
    def binary(self, function: Function, source: str) -> tuple[bytes, DeviceCode]:
        """The driver builds it."""
        return source.encode(), _needs(function)

    def assembly(self, source: str) -> str:
        raise InputError("the assembly of an OpenCL kernel is its driver's; use --ir source")


def _needs(function: Function) -> DeviceCode:
    shared = sum(buffer.size.hi * buffer.dtype.bytes for buffer in function.declared(Space.SHARED))
    return DeviceCode(function.block_size, shared, any(isinstance(node, Checked) for node in function.nodes))
