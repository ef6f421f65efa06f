"""Picks the tile of a contraction by the cost model."""

import itertools
from dataclasses import dataclass

from einfuse._backends.gpu.schedule.draft import Threads
from einfuse._backends.script import parts
from einfuse._cost.cycles import HALF_HIDDEN, arithmetic_cycles, transfer_cycles
from einfuse._target.gpu import WARP, Gpu

_THREADS = ((16, 16), (32, 8), (8, 32), (8, 16), (8, 8))
_GAIN_OF_TENSOR_CORES = 8  # over the multiply-adds of the threads
_CYCLES_TO_WAIT_FOR_A_TILE = 400  # the latency of global memory
_RESIDENT_BLOCKS = 4  # on one processor, which wait together
_CYCLES_A_SHARED_LOAD = 1.5  # beside a multiply-add
_LONGEST_RUN = 4  # floats in one access


@dataclass(frozen=True)
class BlockTile:
    """Each thread holds `rows` x `columns` accumulators. On tensor cores, `threads` counts warps of 8 x 4 threads."""

    threads: Threads
    rows: int
    columns: int
    on_tensor_cores: bool = False

    @property
    def height(self) -> int:
        return self.threads[0] * self.rows * (8 if self.on_tensor_cores else 1)

    @property
    def width(self) -> int:
        return self.threads[1] * self.columns * (4 if self.on_tensor_cores else 1)

    @property
    def block(self) -> Threads:
        return (self.threads[0] * self.threads[1], WARP) if self.on_tensor_cores else self.threads

    @property
    def runs(self) -> tuple[int, int]:
        """Of neighbouring rows and columns. Virtual threads repeat them, so a warp reads shared memory in order."""
        return min(self.rows, _LONGEST_RUN), min(self.columns, _LONGEST_RUN)

    @property
    def depth(self) -> int:
        return (
            32 if self.on_tensor_cores or self.height + self.width <= 64 else 8 if self.rows * self.columns > 32 else 16
        )


def tiles_for(gpu: Gpu, element_bytes: int, on_tensor_cores: bool) -> list[BlockTile]:
    if on_tensor_cores:
        shapes = itertools.product(((2, 4), (2, 2), (1, 4), (4, 1)), (2, 4, 8), (2, 4, 8))
        return [BlockTile(warps, rows, columns, True) for warps, rows, columns in shapes]
    sides = (1, 2, 4, 8) if element_bytes <= 4 else (1, 2, 4)
    fitting = [threads for threads in _THREADS if threads[0] * threads[1] <= gpu.most_threads]
    return [BlockTile(*shape) for shape in itertools.product(fitting, sides, sides)]


def cycles(tile: BlockTile, gpu: Gpu, batch: int, rows: int, columns: int, depth: int) -> float:
    """Blocks on one processor hide each other's waits, but share its arithmetic and its way to memory."""
    blocks = parts(batch * parts(rows, tile.height) * parts(columns, tile.width), gpu.processors)
    threads, loads = tile.block[0] * tile.block[1], (tile.rows + tile.columns) * _CYCLES_A_SHARED_LOAD
    if tile.on_tensor_cores:
        instructions = tile.height * tile.width / _GAIN_OF_TENSOR_CORES + threads * loads / _LONGEST_RUN
    else:
        instructions = threads * (tile.rows * tile.columns + loads)
    fetching = transfer_cycles(gpu, (tile.height + tile.width) * 4, gpu.l1_bytes)
    step = arithmetic_cycles(gpu, instructions / gpu.lanes) + fetching * HALF_HIDDEN
    return depth * (
        blocks * step + _CYCLES_TO_WAIT_FOR_A_TILE / tile.depth * parts(blocks, _RESIDENT_BLOCKS) * HALF_HIDDEN
    )
