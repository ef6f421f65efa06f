"""The time of a contraction's micro-kernel, and the register tile that makes it least."""

import functools
from dataclasses import dataclass

from einfuse._expr.scalar import Op
from einfuse._target.cpu import Target
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import instructions

MOST_ROWS = 12  # more gain nothing, and run out of address registers
_MOST_VECTORS, _MOST_VECTORS_IN_FEW_ROWS = 6, 8  # few rows need a wider tile to cover the FMA latency
_SHARE_FOR_ACCUMULATORS = 3 / 4  # of the registers; with less slack, LLVM spills
_LATENCY_MARGIN = 1.25  # just enough accumulators for the latency stall at any hiccup
_EXPOSED_BROADCAST, _EXPOSED_PANEL_LOAD = 0.1, 0.25  # cycles not hidden; panels come from the second-level cache
_CYCLES_TO_STORE_AN_ACCUMULATOR = 3  # with a typical epilogue
_CYCLES_TO_START_A_TILE = 30  # mostly the mispredicted end of the last tile's loop
LONGEST_PLAIN_PRODUCT = 4  # instructions; a longer term decodes its weights
_REGISTERS_TO_DECODE = 3  # the packed weights, a scale and a mask


@dataclass(frozen=True)
class MicroKernel:
    """Its accumulators are `rows` by `width`. `cycles` is the time of the whole product."""

    rows: int
    width: int
    cycles: float


def temporary_registers(stage: Stage) -> int:
    """Those that a product needs on the way to its accumulator, or weights on the way to being floats."""
    adds_apart = isinstance(stage.body, Op) and stage.body.name == "dot_int16"
    decodes = stage.dtype.is_float and instructions(stage.body) > LONGEST_PLAIN_PRODUCT
    return adds_apart + _REGISTERS_TO_DECODE * decodes


@functools.cache
def best_micro_kernel(
    target: Target,
    lanes: int,
    rows: int,
    columns: int,
    depth: int,
    most_rows: int = MOST_ROWS,
    exact: bool = False,
    temporaries: int = 0,
) -> MicroKernel:
    """The fastest for `rows` x `columns` sums of `depth` terms.

    If `exact`, the width must divide the columns, as it must in a block of them.
    """
    candidates, widest = [], _MOST_VECTORS_IN_FEW_ROWS if rows < 3 else _MOST_VECTORS
    for vectors in range(1, min(-(-columns // lanes), widest) + 1):
        if exact and vectors > 1 and columns % (vectors * lanes):
            continue
        # One operand stays in registers and the other passes through one.
        free = min(target.registers - 1 - vectors - temporaries, int(target.registers * _SHARE_FOR_ACCUMULATORS))
        for height in range(1, min(free // vectors, most_rows, rows) + 1):
            cycles = sum(
                count * repeats * _tile_cycles(target, part, -(-width // lanes), depth)
                for part, count in _pieces(rows, height)
                for width, repeats in _pieces(columns, vectors * lanes)
            )
            candidates.append(MicroKernel(height, vectors * lanes, cycles))
    return min(candidates, key=lambda kernel: kernel.cycles)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    return [(size, extent // size)] + [(extent % size, 1)] * bool(extent % size)


def _tile_cycles(target: Target, rows: int, vectors: int, depth: int) -> float:
    products, loads = rows * vectors, rows + vectors
    step = max(
        products / target.fma_rate,
        loads / target.load_rate,
        (products + loads + 1) / target.issue_width,
        target.fma_latency * _LATENCY_MARGIN,
        vectors * 4 * target.lanes / target.l2_rate,
    )
    exposed = _EXPOSED_BROADCAST * rows + _EXPOSED_PANEL_LOAD * vectors
    return depth * (step + exposed) + products * _CYCLES_TO_STORE_AN_ACCUMULATOR + _CYCLES_TO_START_A_TILE
