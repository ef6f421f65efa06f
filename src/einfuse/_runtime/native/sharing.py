"""Divides the tasks of a launch among threads. It keeps a few numbers for each call, however many threads there are.

A call is cut into pieces, which are dealt to the threads in order, so a thread gets about the same part of every call
and tends to read what it wrote. What does not go round starts at the thread whose turn it is, which evens out a phase.
"""

from einfuse._runtime.native.language import native
from einfuse._runtime.native.records import LaunchState, Share

CYCLES_FOR_A_THREAD = 1500  # less work than this costs more to hand over than to do
CYCLES_FOR_A_CHUNK = 10_000
CYCLES_TO_WAKE = 20_000
MOST_CHUNKS = 7  # of one call, for one thread


@native
def divide_tasks(launch: LaunchState, threads: int) -> None:
    """The shares have their calls, tasks and cycles."""
    cycles, goal, turn, first = 0, 0, 0, 0
    for place in range(launch.share_count):
        share = launch.shares[place]
        worth = max(share.cycles // CYCLES_FOR_A_THREAD, 1)
        cycles, goal = min(cycles + share.cycles, CYCLES_TO_WAKE), goal + share.tasks
        share.pieces = share.tasks if worth >= threads else min(share.tasks, worth)
        share.grain = max(2 * CYCLES_FOR_A_CHUNK // max(share.cycles // share.tasks, 1), 1)
        share.goal, share.turn, turn = goal, turn, (turn + share.pieces) % threads
        if place + 1 == launch.share_count or launch.shares[place + 1].call.phase != share.call.phase:
            launch.shares[first].phase_end = place + 1
            turn, first = 0, place + 1
    launch.threads = threads if cycles >= CYCLES_TO_WAKE else 1


@native
def first_task(share: Share, thread: int, threads: int) -> int:
    """A thread's tasks end where those of the next begin."""
    piece = (thread * share.pieces + threads - 1 - share.turn) // threads
    return piece if share.pieces == share.tasks else piece * share.tasks // share.pieces


@native
def chunk_end(share: Share, first: int, end: int, chunk: int) -> int:
    """Ever smaller chunks, so that a thread that falls behind leaves little for the others to wait on."""
    return (first + end + 1) >> 1 if chunk < MOST_CHUNKS - 1 and end - first > share.grain else end
