"""What a launch costs, as indices over the sizes. The runtime shares work by it, and reports show it."""

from einfuse._expr.index import ZERO, Index, minimum
from einfuse._expr.scalar import Op, postorder
from einfuse._lower.launches import Launch
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.patterns import instructions, points

_BYTES_A_CYCLE = 16


def launch_costs(launch: Launch, target: AnyTarget) -> tuple[Index, Index, Index]:
    """Cycles on one core, floating-point operations, and bytes of memory read or written."""
    work = flops = traffic = ZERO
    for stage in (block.stage for block in launch.blocks):
        work += points(stage) * (instructions(stage.body) + (stage.reducer is None))
        arithmetic = sum(isinstance(node, Op) and node.dtype.is_float for node in postorder([stage.body]))
        flops += points(stage) * (arithmetic + (stage.reducer is not None and stage.dtype.is_float))
    for buffer in launch.function.buffers:
        readers = [block.stage for block in launch.blocks if any(x.name == buffer.name for x in block.stage.operands)]
        touched = minimum(buffer.size, sum(map(points, readers), ZERO)) if readers else buffer.size
        traffic += touched * buffer.dtype.bytes
    rate = target.lanes * target.fma_rate
    return work // rate + traffic // _BYTES_A_CYCLE, flops, traffic
