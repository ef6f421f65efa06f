"""Times builds of a whole model in turns, kernel by kernel, and compares their outputs."""

import statistics
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError
from einfuse._expr.index import Var
from einfuse._host.executable import Executable, executable_for
from einfuse._host.samples import pick_sizes, random_feeds
from einfuse._runtime.plan import Timings
from einfuse._runtime.sizing import bind_sizes
from einfuse._runtime.timing import account
from einfuse._search.builds import Built
from einfuse._search.reference import agree
from einfuse._search.task import Sizes
from einfuse._search.trials import span_of

Feeds = list[Array]

_FEWEST_TURNS = 5
_MOST_TURNS = 200
_WARM_UP_BELOW = 0.03  # seconds; the weights of a longer run do not stay in any cache
_TOLERANCE = 1e-3  # two builds each have their own rounding errors, which grow from layer to layer
_TOLERANCE_WHEN_ROUNDED = 3e-2  # another order of sums then rounds some operands the other way
_SMALL_RUN = 1 << 26  # cycles


@dataclass(frozen=True)
class Times:
    """Of one build, in seconds: `totals[feeds, turn]`, and for each instance that ran, its median on each feeds."""

    totals: NDArray[np.float64]
    instances: dict[int, NDArray[np.float64]]
    is_right: bool

    @property
    def seconds(self) -> float:
        return statistics.geometric_mean(np.median(self.totals, axis=1))

    def ratio_to(self, other: "Times") -> float:
        """Taken turn by turn, since a machine's speed drifts."""
        return statistics.geometric_mean(np.median(self.totals / other.totals, axis=1))

    def spent_in(self, instances: Collection[int]) -> NDArray[np.float64]:
        return sum(
            (self.instances[number] for number in instances if number in self.instances),
            np.full(len(self.totals), 1e-9),
        )


def race(builds: Sequence[Built], samples: Sequence[Feeds], seconds: float, is_rounded: bool = False) -> list[Times]:
    """A build `is_right` if it gives the outputs of the first, or nearly so if the model `is_rounded` to bfloat16."""
    contestants = [executable_for(*built) for built in builds]
    right = [True] * len(builds)
    runs: list[list[list[Timings]]] = [[[] for _ in samples] for _ in builds]
    for feeds in samples:
        expected = contestants[0].trace(feeds).results
        for place, contestant in enumerate(contestants[1:], 1):
            right[place] &= all(
                agree(*pair, _TOLERANCE_WHEN_ROUNDED if is_rounded else _TOLERANCE)
                for pair in zip(contestant.trace(feeds).results, expected, strict=True)
            )
    turn, start = 0, time.perf_counter()
    while turn < _FEWEST_TURNS or (turn < _MOST_TURNS and time.perf_counter() - start < seconds):
        for sample, feeds in enumerate(samples):
            for place in np.roll(range(len(builds)), turn):
                own = runs[place][sample]
                if not own or span_of(own[-1]) < _WARM_UP_BELOW:
                    contestants[place].trace(feeds)
                own.append(contestants[place].trace(feeds).timings)
        turn += 1
    return [_times(*entry) for entry in zip(contestants, runs, right, strict=True)]


def _times(contestant: Executable, runs: list[list[Timings]], is_right: bool) -> Times:
    calls, threads = contestant.program.calls, contestant.program.threads
    phases = {number: call.phase for number, call in enumerate(calls)}

    def by_instance(timings: Timings) -> Counter[int]:
        spent = Counter[int]()
        for call, shares in account(timings, phases, threads).items():
            spent[int(calls[call].origins[0])] += round(sum(shares))
        return spent

    spent = [list(map(by_instance, own)) for own in runs]
    ran = {number for own in spent for number in own[0]}
    medians = {n: np.array([statistics.median(run[n] for run in own) / 1e9 for own in spent]) for n in ran}
    return Times(np.array([list(map(span_of, own)) for own in runs]), medians, is_right)


def sample_feeds(built: Built, given: Feeds | None) -> list[tuple[Feeds, dict[int, Sizes]]]:
    """Feeds at a few representative sizes, each with the sizes at which it launches the model's pieces.

    They are those `given`, or moderate ones; then shorter and longer ones, with a larger batch if runs are short.
    """
    model, plan = executable_for(*built), built[0]
    usual = pick_sizes(plan) if given is None else bind_sizes(plan.feeds, [feed.shape for feed in given])
    first = list(random_feeds(plan.feeds, usual).values()) if given is None else given
    samples = [(first, _launched_sizes(model, first))]
    cycles = sum(call.cycles.evaluate(lambda var: usual.get(var, 1)) for call in plan.calls)
    batch = min(max(_SMALL_RUN // max(cycles, 1), 1), 96)
    if set(usual.values()) == {1}:
        batch = max(batch, 2)
    choices: list[dict[Var, int]] = [
        {size: n * 3 // 10 + 1 if n > 1 else batch // 8 + 1 for size, n in usual.items()},
        {size: n * 3 // 2 + 1 if n > 1 else batch for size, n in usual.items()},
    ]
    for sizes in (sizes for sizes in choices if sizes != usual):
        try:
            feeds = list(random_feeds(plan.feeds, sizes).values())
            samples.append((feeds, _launched_sizes(model, feeds)))
        except InputError:
            continue  # the model does not take these sizes
    return samples


def _launched_sizes(model: Executable, feeds: Feeds) -> dict[int, Sizes]:
    launches = model.trace(feeds).launches
    return {piece: dict(zip(model.program.plans[piece].sizes, sizes, strict=True)) for piece, sizes in launches}
