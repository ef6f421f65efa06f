"""What a launch costs, as indices over the sizes. The runtime shares work by it, and reports show it."""

from collections.abc import Mapping, Sequence

from einfuse._cost.cycles import CACHE_SHARE, SHARE_OF_PEAK
from einfuse._cost.units import speed_over_vectors
from einfuse._expr.build import TRUE, marked, unmarked
from einfuse._expr.index import ZERO, Index, maximum, minimum
from einfuse._expr.scalar import Op, postorder
from einfuse._target.gpu import AnyTarget
from einfuse._tensor.contraction import dots_of, product_of
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import instructions, points

_FLOPS_A_WORD = 4  # two products and their sums, in however many parts they are taken


def launch_costs(
    stages: Sequence[Stage], buffers: Mapping[str, tuple[Index, int]], target: AnyTarget
) -> tuple[Index, Index, Index]:
    """Cycles on one core, floating-point operations, and bytes of memory read or written.

    `buffers` has the number of elements of each, and the bytes of one.
    """
    cycles = flops = traffic = ZERO
    for stage in stages:
        if marked(stage.body, "wanted") is not TRUE:  # which is rarely, so its cost is that of looking
            cycles += stage.size // target.lanes
            continue
        term, rate = unmarked(stage.body), target.lanes * target.fma_rate * 4 / max(stage.dtype.bytes, 4)
        if dots := dots_of(stage):
            cycles += points(stage) * len(dots) // round(rate * SHARE_OF_PEAK * speed_over_vectors(target, stage))
        elif product_of(stage):  # its loads are shared by a register tile, and its last product is fused with the sum
            cycles += points(stage) * max(instructions(term), 1) // round(rate * SHARE_OF_PEAK)
        else:
            cycles += points(stage) * (instructions(term) + 1) // round(rate)
        arithmetic = sum(isinstance(node, Op) and node.dtype.is_float for node in postorder([term]))
        flops += points(stage) * (
            _FLOPS_A_WORD
            if dots and stage.dtype.is_float
            else arithmetic + (stage.reducer is not None and stage.dtype.is_float)
        )
    for name, (size, element) in buffers.items():
        readers = [stage for stage in stages if any(operand.name == name for operand in stage.operands)]
        traffic += (minimum(size, sum(map(points, readers), ZERO)) if readers else size) * element
    uncached = maximum(traffic - int(target.l2_bytes * CACHE_SHARE), 0)
    return maximum(cycles + traffic // target.l2_rate, uncached // target.memory_rate), flops, traffic
