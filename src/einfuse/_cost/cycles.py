"""Cycles on one core, or one multiprocessor. They rank choices, and decide nothing about correctness."""

from einfuse._target.gpu import AnyTarget

SHARE_OF_PEAK = 0.85  # what a blocked product reaches, with its tails and epilogue
CACHE_SHARE = 3 / 4  # of a cache, that a working set can count on; the rest goes to conflicts and passing data
SHARE_THAT_STAYS = 1 / 4  # of a cache, that survives from one task or kernel to the next beside their other operands
SHARE_OF_AN_OPERAND = CACHE_SHARE / 2  # of a product: its rows, or its panels
STREAMS = 4  # of memory, which a core must read side by side to draw its full bandwidth
HALF_HIDDEN = 0.5  # of a fetch that runs beside a product's arithmetic, but is not planned ahead
_EXPOSED = 0.2  # of the shorter of arithmetic and transfer, which the longer does not hide
_CLEARLY_LESS = 0.8  # of what the alternative costs, for estimates this rough


def arithmetic_cycles(target: AnyTarget, vectors: float) -> float:
    """Of so many vector instructions."""
    return vectors / target.fma_rate


def transfer_cycles(target: AnyTarget, moved: float, working_set: float | None = None) -> float:
    """Of moving bytes from the nearest cache that holds the working set; without one, from beyond the core's own."""
    if working_set is None or working_set > target.l2_bytes * CACHE_SHARE:
        return moved / target.memory_rate
    return moved / target.l2_rate * (working_set > target.l1_bytes * CACHE_SHARE)


def round_trip_cycles(target: AnyTarget, size: float) -> float:
    """Of one kernel storing so many bytes and another reading them, which is what fusing the two saves."""
    return transfer_cycles(target, 2 * size)


def repays_refetching(target: AnyTarget, size: int, depth: int, columns: int) -> bool:
    """Whether a product gains by sharing blocks of rows with the stages on both its sides.

    Each block then fetches all the weights again, but no row leaves the cache. `size` is the bytes of one element of
    every matrix in the product's batch.
    """
    row = size * (depth + columns)
    rows = target.l2_bytes * CACHE_SHARE / row
    return transfer_cycles(target, size * depth * columns) < _CLEARLY_LESS * rows * round_trip_cycles(target, row)


def overlapped(arithmetic: float, transfer: float) -> float:
    return max(arithmetic, transfer) + _EXPOSED * min(arithmetic, transfer)


def product_cycles(target: AnyTarget, vectors: float, moved: float) -> float:
    """Of a contraction of so many vector multiply-adds, for which `moved` bytes come from memory."""
    return overlapped(arithmetic_cycles(target, vectors) / SHARE_OF_PEAK, transfer_cycles(target, moved))


def balance(target: AnyTarget) -> float:
    """The rows with which a product takes as long to use a vector of its weights as to fetch it."""
    return transfer_cycles(target, 4 * target.lanes) / arithmetic_cycles(target, 1)
