"""Shares the time of a run among its calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence


def account(
    timings: Sequence[tuple[int, int, int]], phases: Mapping[int, int], threads: int
) -> dict[int, tuple[float, float]]:
    """For each call, its time and its loss, from the call, start and end of each chunk."""
    busy: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    ends: dict[int, int] = {}
    for call, start, end in timings:
        busy[phases[call]][call] += (end - start) / threads
        ends[phases[call]] = max(end, ends.get(phases[call], end))
    found: dict[int, tuple[float, float]] = {}
    previous = min((start for _, start, _ in timings), default=0)
    for phase, end in sorted(ends.items()):
        total = sum(busy[phase].values())
        lost, previous = end - previous - total, end
        found |= {call: (spent, lost * spent / total if total else 0) for call, spent in busy[phase].items()}
    return found
