"""Divides the tasks of a run among threads, once the sizes are known."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

CYCLES_FOR_A_THREAD = 1500  # less work than this costs more to hand over than to do
CYCLES_FOR_A_CHUNK = 10_000
CYCLES_TO_WAKE = 20_000
MOST_CHUNKS = 7


class Work(NamedTuple):
    """One call at known sizes."""

    call: int
    phase: int
    tasks: int
    cycles: int


class Chunk(NamedTuple):
    call: int
    first: int
    end: int


def share(works: Sequence[Work], threads: int) -> list[list[list[Chunk]]]:
    """For each phase and each thread, the chunks that it runs unless an idle thread takes them first.

    A thread gets the same part of every call, so it tends to read what it wrote. Calls with too little work for all
    threads go to those that have the least so far.
    """
    if sum(work.cycles for work in works) < CYCLES_TO_WAKE:
        threads = 1
    phases = []
    for _, group in itertools.groupby(sorted(works, key=lambda work: work.phase), lambda work: work.phase):
        queues: list[list[Chunk]] = [[] for _ in range(threads)]
        loads = [0] * threads
        for work in sorted(group, key=lambda work: -work.cycles):
            parts = max(1, min(threads, work.tasks, work.cycles // CYCLES_FOR_A_THREAD))
            by_load = sorted(range(threads), key=loads.__getitem__)[:parts]
            counts = {thread: (work.tasks + parts - 1 - rank) // parts for rank, thread in enumerate(by_load)}
            first = 0
            for thread, count in sorted(counts.items()):
                loads[thread] += work.cycles * count // work.tasks
                queues[thread] += _halves(work, first, first + count, MOST_CHUNKS if threads > 1 else 1)
                first += count
        phases.append(queues)
    return phases


def _halves(work: Work, first: int, end: int, most: int) -> Iterator[Chunk]:
    """Ever smaller chunks, so that a thread that falls behind leaves little for the others to wait on."""
    while most > 1 and end - first > 1 and work.cycles * (end - first) > 2 * CYCLES_FOR_A_CHUNK * work.tasks:
        middle = (first + end + 1) // 2
        yield Chunk(work.call, first, middle)
        first, most = middle, most - 1
    yield Chunk(work.call, first, end)
