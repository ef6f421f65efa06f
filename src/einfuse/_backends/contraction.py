"""Recognises a contraction in a kernel, and picks its register tile from a model of the core."""

import functools
from dataclasses import dataclass
from math import prod

from einfuse._backends.script import extents_of, is_constant
from einfuse._expr.scalar import Op
from einfuse._target.cpu import Target
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import instructions, reduced_reads

_ISSUE_WIDTH = 4
MOST_ROWS = 12
_LONGEST_PLAIN_PRODUCT = 4
_CYCLES_TO_FINISH_A_VECTOR = 3
_CYCLES_TO_START_A_TILE = 30


@dataclass(frozen=True)
class Contraction:
    """Each step multiplies a vector of `panels` along the stage's last axis by a scalar of `streams` for each row.

    `panels` and `streams` number the stage's reads. `rows` are the axes that the panels ignore; `batch` the others.
    """

    panels: tuple[int, ...]
    streams: tuple[int, ...]
    rows: tuple[int, ...]
    batch: tuple[int, ...]
    constant: bool

    @staticmethod
    def of(stage: Stage) -> "Contraction | None":
        if not stage.rank:
            return None
        reads = reduced_reads(stage)
        panels = [read for read in reads if stage.axes[-1] in read.vars]
        streams = [read for read in reads if read not in panels]
        outer = range(stage.rank - 1)
        rows = tuple(axis for axis in outer if all(stage.axes[axis] not in read.vars for read in panels))
        constant = all(map(is_constant, panels))
        if not panels or not streams or not (constant or prod(extents_of(stage)[axis] for axis in rows) > 1):
            return None
        numbers = [tuple(map(stage.reads.index, group)) for group in (panels, streams)]
        return Contraction(numbers[0], numbers[1], rows, tuple(axis for axis in outer if axis not in rows), constant)


@dataclass(frozen=True)
class RegisterTile:
    """`cycles` is the model's time for the whole product."""

    rows: int
    width: int
    cycles: float


def passing_registers(stage: Stage) -> int:
    """Those that a product needs on the way to its total, or weights on the way to being floats."""
    adds_apart = isinstance(stage.body, Op) and stage.body.name == "dot_int16"
    widens = stage.dtype.is_float and instructions(stage.body) > _LONGEST_PLAIN_PRODUCT
    return adds_apart + 3 * widens


@functools.cache
def best_tile(
    target: Target,
    lanes: int,
    rows: int,
    columns: int,
    depth: int,
    most_rows: int = MOST_ROWS,
    exact: bool = False,
    passing: int = 0,
) -> RegisterTile:
    """The fastest tile for `rows` x `columns` sums of `depth` terms.

    If `exact`, the width must divide the columns, as it must in a block of them.
    """
    candidates = []
    for vectors in range(1, min(-(-columns // lanes), 8 if rows < 3 else 6) + 1):
        if exact and vectors > 1 and columns % (vectors * lanes):
            continue
        # One operand stays in registers and the other passes through one. With less slack than this, LLVM spills.
        totals = min(target.registers - 1 - vectors - passing, target.registers * 3 // 4)
        most = min(totals // vectors, most_rows, rows)
        for height in range(1, most + 1):
            cycles = sum(
                count * repeats * _tile_cycles(target, part, -(-width // lanes), depth)
                for part, count in _pieces(rows, height)
                for width, repeats in _pieces(columns, vectors * lanes)
            )
            candidates.append(RegisterTile(height, vectors * lanes, cycles))
    return min(candidates, key=lambda tile: tile.cycles)


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    return [(size, extent // size)] + [(extent % size, 1)] * bool(extent % size)


def _tile_cycles(target: Target, rows: int, vectors: int, depth: int) -> float:
    products, loads = rows * vectors, rows + vectors
    step = max(
        products / target.fma_rate,
        loads / target.load_rate,
        (products + loads + 1) / _ISSUE_WIDTH,
        target.fma_latency * 1.25,
        vectors * 4 * target.lanes / target.l2_rate,
    )
    # Loads are never wholly hidden, and those of the panel come from the second-level cache.
    exposed = 0.1 * rows + 0.25 * vectors
    return depth * (step + exposed) + products * _CYCLES_TO_FINISH_A_VECTOR + _CYCLES_TO_START_A_TILE
