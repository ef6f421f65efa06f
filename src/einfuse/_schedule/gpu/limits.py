"""What a GPU asks of a nest beyond the rules of every target: its threads, its memory and its arguments."""

from math import prod

from einfuse._base.errors import ScheduleError
from einfuse._expr.index import Axis
from einfuse._schedule.gpu.placement import Level, Placed, Placement, is_shared, place
from einfuse._schedule.gpu.tensor_cores import operands_of
from einfuse._schedule.keys import sizes_in
from einfuse._schedule.nest import Block, Kind, Nest
from einfuse._target.gpu import Gpu
from einfuse._tensor.kernel import Kernel

_MOST_PRIVATE_BYTES = 16 << 10  # of one stage in one thread; beyond about 1 KiB they leave the registers
_MOST_PRIVATE_BYTES_A_BLOCK = 4 << 20  # an OpenCL driver for CPUs keeps them on one stack
_MOST_VIRTUAL_THREADS = 256
SHARED_ALIGNMENT = 16


def verify_for_gpu(nest: Nest, gpu: Gpu) -> list[Placement]:
    """Raise a `ScheduleError` with the reason, unless the device can run every launch."""
    for block in nest.blocks:
        for loop in block.visible:
            if loop.kind is Kind.PARALLEL:
                raise ScheduleError(f"{block.name}.{loop.name} is parallel; on a GPU, bind it to blocks or threads")
        _verify_collisions(nest, block)
        if block.tensorized and not gpu.units:
            raise ScheduleError(f"{block.name} is tensorized, but the target {gpu.name} has no such tensor cores")
        if block.doubled and not is_shared(block):
            raise ScheduleError(f"{block.name} has a double buffer, so it must be in shared memory")
    placements = [place(nest, root) for root in nest.blocks if root.site is None]
    for placement in placements:
        _verify_launch(nest, placement, gpu)
    return placements


def _verify_collisions(nest: Nest, block: Block) -> None:
    """Each element of memory must have one thread that writes it."""
    for fusion in block.fusions if block.store else ():
        axes = [block.stage.all_axes[block.loops[block.position(member)].axis] for member in fusion.members]
        if (
            block.store
            and set(axes) & set(block.store.serial)
            and any(x.kind is not Kind.SERIAL for x in fusion.pieces)
        ):
            raise ScheduleError(f"{block.name}.{fusion.pieces[0].name} must stay serial: it may store to one element")
    if block.site is not None and block.follows is not None:
        host = nest[block.site.stage]
        outer = {loop.name for loop in host.loops[: host.position(block.site.loop) + 1]}
        for loop in (loop for loop in host.visible if loop.kind.is_block):
            if not outer.issuperset(fusion_of.members if (fusion_of := host.fusion_of(loop.name)) else [loop.name]):
                raise ScheduleError(f"{block.name} must share all the loops of {host.name} that are bound to blocks")


def accumulator_loops(placed: Placed) -> list[Axis]:
    """The loops whose iterations each have an accumulator of their own, while a reduction runs."""
    first = next(place for place, level in enumerate(placed.levels) if level.reduces)
    inner = [x.var for x in placed.levels[first:] if x.var and not x.reduces and x.kind is not Kind.VIRTUAL_THREAD]
    return [*placed.virtual, *inner]


def shared_bytes(placement: Placement) -> int:
    threads, total = prod(axis.extent.hi for axis in placement.threads), 0
    for placed in placement.root.family():
        copies = (1 + placed.block.doubled) * is_shared(placed.block)
        elements = _elements(placed) * copies if copies else 0
        total += (elements + (2 * threads if placed.across else 0)) * placed.block.stage.dtype.bytes
        total += SHARED_ALIGNMENT * (copies + 2 * bool(placed.across))
    return total


def _elements(placed: Placed) -> int:
    size = placed.block.strides(placed.room)[1]
    if size.value is None:
        raise ScheduleError(f"{placed.block.name} would hold {size} elements; on a GPU that must be a number")
    return size.value


def _verify_launch(nest: Nest, placement: Placement, gpu: Gpu) -> None:
    name, family = placement.root.block.name, list(placement.root.family())
    if (threads := prod(axis.extent.hi for axis in placement.threads)) > gpu.most_threads:
        raise ScheduleError(f"{name} needs {threads} threads in a block, and the target has {gpu.most_threads}")
    if (size := shared_bytes(placement)) > gpu.shared_bytes:
        raise ScheduleError(f"{name} needs {size} bytes of shared memory, and the target has {gpu.shared_bytes}")
    stages = tuple(placed.block.stage for placed in family)
    tensors = {operand.name for stage in stages for operand in stage.operands} | {stage.name for stage in stages}
    arguments = len(tensors) + len(sizes_in(Kernel((), stages, {}))) + 1
    if arguments > (gpu.most_arguments or arguments):
        raise ScheduleError(f"{name} needs {arguments} arguments, and the target passes {gpu.most_arguments}")
    if (size := threads * sum(map(_private_bytes, family))) > _MOST_PRIVATE_BYTES_A_BLOCK:
        raise ScheduleError(f"the threads of a block of {name} would hold {size} bytes of their own; tile it")
    for placed in family:
        if placed.block.tensorized:
            operands_of(placed, placement.threads)
        for level in placed.levels:
            for guest in (guest for guest in level.guests if guest.block.doubled):
                _verify_doubled(nest, guest, level)


def sums_in_place(placed: Placed) -> bool:
    """Whether a thread's own copy of the stage has just one element for each iteration, and so can accumulate."""
    spatial = [x.var for x in placed.levels if x.var and not x.reduces]
    is_private = placed.block.is_in_scratch and not is_shared(placed.block) and not placed.block.alignments
    return is_private and prod(axis.extent.hi for axis in spatial) == _elements(placed)


def _private_bytes(placed: Placed) -> int:
    block, virtual = placed.block, prod(axis.extent.hi for axis in placed.virtual)
    if virtual > _MOST_VIRTUAL_THREADS:
        raise ScheduleError(f"{block.name} has {virtual} virtual threads; the most is {_MOST_VIRTUAL_THREADS}")
    held = _elements(placed) * virtual if block.is_in_scratch and not is_shared(block) else 0
    accumulators = prod(axis.extent.hi for axis in accumulator_loops(placed)) if block.stage.reducer else 0
    if max(held, accumulators) * block.stage.dtype.bytes > _MOST_PRIVATE_BYTES:
        raise ScheduleError(f"each thread would hold more than {_MOST_PRIVATE_BYTES} bytes of {block.name}; tile it")
    return (held + accumulators * (not sums_in_place(placed))) * block.stage.dtype.bytes


def _verify_doubled(nest: Nest, guest: Placed, level: Level) -> None:
    block = guest.block
    if level.kind not in (Kind.SERIAL, Kind.UNROLL):
        raise ScheduleError(f"{block.name} has a double buffer, so it must be computed in a serial loop")
    operands = [nest.by_name[x.name] for x in block.stage.operands if x.name in nest.by_name]
    if any(nest.root_of(operand) is nest.root_of(block) for operand in operands):
        raise ScheduleError(f"{block.name} has a double buffer, so it can read only what earlier launches wrote")
