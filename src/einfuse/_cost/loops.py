"""The time of loops other than micro-kernels, and of the tasks that threads share."""

import heapq
from collections import deque
from collections.abc import Sequence
from math import prod

from einfuse._cost.cycles import CACHE_SHARE, HALF_HIDDEN, SHARE_THAT_STAYS, arithmetic_cycles, transfer_cycles
from einfuse._target.gpu import AnyTarget

LONGEST_SHUFFLED_STRIDE = 4  # beyond it, a vector is gathered lane by lane
INSTRUCTIONS_ACROSS_LANES = 8  # that reduce a vector to one value
_BROADCAST, _GATHERED_LANE = 0.2, 1.5  # instructions; a broadcast is mostly hoisted or folded
_CYCLES_TO_START_A_STAGE, _CYCLES_TO_START_A_PLANE, _CYCLES_TO_START_A_ROW = 40, 12, 3
_SLOWDOWN_IN_L2 = 1.15  # of simple loops whose tiles have left the first level
_SAFE_SHARE_OF_L2, _SLOWDOWN_A_CACHEFUL = 0.6, 2  # beyond that share, tiles start to come from further away
_DRIFT = 0.04  # of a task, by which threads that started together have come apart
_WAIT_AT_THE_END = 0.25  # of a task, where only their number is known


def access_instructions(stride: int, lanes: int) -> float:
    """Of loading or storing a vector whose elements lie so far apart."""
    return _BROADCAST if stride == 0 else stride if stride <= LONGEST_SHUFFLED_STRIDE else _GATHERED_LANE * lanes


def loop_cycles(target: AnyTarget, extents: Sequence[int], instructions: float, working_set: int) -> float:
    """Of a vectorised stage over a box, with so many instructions at each point, in a task that holds so many bytes."""
    spilt = max(working_set / target.l2_bytes - _SAFE_SHARE_OF_L2, 0)
    slowdown = 1 if working_set <= target.l1_bytes * CACHE_SHARE else _SLOWDOWN_IN_L2 + _SLOWDOWN_A_CACHEFUL * spilt
    starts = prod(extents[:-1]) * _CYCLES_TO_START_A_ROW + prod(extents[:-2]) * _CYCLES_TO_START_A_PLANE
    work = arithmetic_cycles(target, prod(extents) * instructions / target.lanes)
    return work * slowdown + starts + _CYCLES_TO_START_A_STAGE


def reload_cycles(target: AnyTarget, panels: int) -> float:
    """Of fetching so many bytes of panels again for a task, among the other tiles that it holds."""
    if panels <= target.l1_bytes // 2:
        return 0
    stays = panels < target.l2_bytes * SHARE_THAT_STAYS
    return transfer_cycles(target, panels, target.l1_bytes if stays else None) * HALF_HIDDEN


def rounds(tasks: int, threads: int) -> float:
    """How many of some equal tasks the slowest thread takes the time of."""
    return -(-tasks // threads) + _WAIT_AT_THE_END * (threads > 1)


def makespan(tasks: Sequence[float], threads: int) -> float:
    """When the last thread finishes, if each has a run of the tasks and then helps the others, as in the pool.

    Threads drift apart, so long tasks also mean waiting.
    """
    runs = [deque(tasks[len(tasks) * n // threads : len(tasks) * (n + 1) // threads]) for n in range(threads)]
    finish = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        clock, thread = finish[0]
        heapq.heapreplace(finish, (clock + (runs[thread] or max(runs, key=len)).popleft(), thread))
    return max(finish)[0] + _DRIFT * max(tasks, default=0) * (threads > 1)
