"""Shares trials among a model's kernels, and keeps their records."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from einfuse._base.errors import ScheduleError
from einfuse._schedule.calls import Call, encode, stored_steps
from einfuse._schedule.keys import family_key, size_names
from einfuse._schedule.records import Record
from einfuse._schedule.steps import Step
from einfuse._search import features
from einfuse._search.candidates import Candidate
from einfuse._search.cost_model import CostModel
from einfuse._search.evolution import Evolution
from einfuse._search.machine import Machines
from einfuse._search.task import Outcome, Status, Task
from einfuse._tensor.patterns import points

_TRIALS_A_WORKER = 6  # in a round
_ROUND_SECONDS = 3  # of runs, which long kernels fill with fewer trials
_ROUND_BYTES = 1 << 30  # of packed weights, which workers hold until they are timed
_RESUMED, _BORROWED = 8, 3
_SECONDS_A_TRIAL = 0.08
_LEAST_HEADROOM, _MOST_HEADROOM = 0.08, 0.5
_HOPE = 0.3  # the share of a kernel's headroom that its first second of search is expected to save
_WORTH_RETIMING, _WORTH_KEEPING, _WORST_AT_ANY_SIZE = 0.985, 0.98, 1.03
_FINALISTS = 2


@dataclass(eq=False)
class Effort:
    """The search for one kernel. `share` is its part of the model's time, and `best` its best ratio to the default.

    `floor` is the ratio at which it would multiply as fast as the model's fastest kernel does.
    """

    task: Task
    instances: list[int]
    share: float = 0
    best: float = 1
    floor: float = 0
    trials: int = 0
    seconds: float = 0
    recent_gain: float = 0  # a second
    evolution: Evolution | None = None
    is_exhausted: bool = False
    family: str = field(init=False)

    def __post_init__(self) -> None:
        self.family = family_key(self.task.kernel)

    @property
    def promise(self) -> float:
        """The share of the model's time that one more second is expected to save."""
        headroom = min(max(self.best - self.floor, _LEAST_HEADROOM), _MOST_HEADROOM)
        return self.share * (0.3 * self.recent_gain + 0.7 * headroom * _HOPE / (1 + self.seconds))

    @property
    def rate(self) -> float:
        """Terms of reductions in all its instances, over its share of the time."""
        terms = sum(self.task.value(points(stage)) for stage in self.task.kernel.stages if stage.reducer)
        return terms * len(self.instances) / self.share

    @property
    def extents(self) -> list[float]:
        return [extent for stage in self.task.kernel.stages for extent in self.task.extents(stage)]

    def calls(self, steps: Sequence[Step]) -> list[Call]:
        sizes = size_names(self.task.kernel)
        return [encode(step, sizes) for step in steps]


def ratio_of(record: Record) -> float:
    seconds, default = record.seconds or 0, record.default_seconds or 0
    return seconds / default if record.status == Status.OK and seconds > 0 and default > 0 else math.inf


class TaskScheduler:
    """`records` are the earlier ones for this machine; `save` is given each round's new ones."""

    def __init__(
        self,
        efforts: Sequence[Effort],
        machines: Machines,
        records: Sequence[Record],
        save: Callable[[list[Record]], None],
    ) -> None:
        self.efforts, self.machines, self.save = efforts, machines, save
        self.trials = [record for record in records if record.kind == "trial" and record.steps is not None]
        pretrained = any(not effort.task.target.is_device for effort in efforts)  # the shipped ranker knows only CPUs
        self.model, self.rng = CostModel(pretrained), random.Random(len(records))
        for record in self.trials:
            if (
                record.features
                and record.features[0] == features.VERSION
                and len(record.features) == features.COUNT + 1
            ):
                self.model.add(record.key, record.features[1:], ratio_of(record))
        fastest = max([1, *(effort.rate for effort in efforts)])
        for effort in efforts:
            own, effort.floor = self._own(effort), effort.rate / fastest
            effort.trials, effort.seconds = len(own), len(own) * _SECONDS_A_TRIAL
            effort.best = min([1, *map(ratio_of, own)])

    def run_round(self, descending: bool, seconds: float) -> Effort | None:
        """Search the most promising kernel, whose default takes its share of `seconds`. None if none is left."""
        open_efforts = [effort for effort in self.efforts if not effort.is_exhausted]
        if not open_efforts:
            return None
        effort, start = max(open_efforts, key=lambda effort: effort.promise), time.monotonic()
        task, evolution = effort.task, effort.evolution or self._begin(effort)
        weights = sum(task.value(x.size) * x.dtype.bytes for x in task.kernel.params if x.constant) * len(task.sizes)
        each = 8 * len(task.sizes) * effort.share * seconds / len(effort.instances)
        most = min(
            _TRIALS_A_WORKER * self.machines.width, _ROUND_SECONDS / max(each, 1e-6), _ROUND_BYTES / (weights + 1)
        )
        candidates = (evolution.descend if descending and effort.best < 1 else evolution.propose)(max(int(most), 1))
        evolution.space.forget()
        outcomes = self.machines.try_all(task, [candidate.steps for candidate in candidates])
        self._note(effort, candidates, outcomes)
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            evolution.observe(candidate, outcome.ratio)
        best, spent = min([effort.best, *(outcome.ratio for outcome in outcomes)]), time.monotonic() - start
        effort.recent_gain = (effort.recent_gain + (effort.best - best) / spent) / 2
        effort.best, effort.seconds = best, effort.seconds + spent
        effort.is_exhausted = all(outcome.status is Status.NO_BASELINE for outcome in outcomes)
        return effort

    def finalists(self, effort: Effort, incumbent: list[Call] | None) -> list[list[Call]]:
        """The fastest so far, since the very fastest may only have been lucky, and the one that is in use."""
        own = sorted(self._own(effort), key=ratio_of)
        wrong = [record.steps for record in own if record.status == Status.WRONG]
        fast = [x.steps for x in own[: _FINALISTS + len(wrong)] if x.steps and ratio_of(x) < _WORTH_RETIMING]
        return [x for x in [incumbent] * (incumbent not in fast) + fast if x is not None and x not in wrong]

    def winner(self, effort: Effort, finalists: Sequence[list[Call]]) -> list[Call] | None:
        """The finalist that is right by the interpreter and, timed at length, clearly faster than the default."""
        legal = [(calls, steps) for calls in finalists if (steps := _replayed(effort.task, calls)) is not None]
        outcomes = self.machines.try_all(effort.task, [steps for _, steps in legal], careful=True)
        timed = [(outcome, calls) for outcome, (calls, _) in zip(outcomes, legal, strict=True)]
        self.save([_record(effort, calls, outcome) for outcome, calls in timed if outcome.status is Status.WRONG])
        good = [(x.ratio, calls) for x, calls in timed if x.ratio < _WORTH_KEEPING and x.worst < _WORST_AT_ANY_SIZE]
        return min(good, key=lambda pair: pair[0])[1] if good else None

    def _own(self, effort: Effort) -> list[Record]:
        return [record for record in self.trials if record.key == effort.task.key]

    def _begin(self, effort: Effort) -> Evolution:
        """Resume from the kernel's own trials, and borrow the winners of its family at the nearest extents."""
        task, own = effort.task, sorted(self._own(effort), key=ratio_of)
        evolution = effort.evolution = Evolution(task, self.model, self.rng)
        for record in own[:_RESUMED]:
            if (steps := _replayed(task, record.steps or [])) is not None:
                with suppress(ScheduleError):
                    evolution.observe(evolution.space.candidate(steps), ratio_of(record), learn=False)
        evolution.avoid(record.features[1:] for record in own if record.features)

        def distance(record: Record) -> float:
            return sum(abs(math.log(max(a, 1) / b)) for a, b in zip(record.extents or [], effort.extents, strict=False))

        kin = [x for x in self.trials if x.family == effort.family and x.key != task.key and ratio_of(x) < 1]
        winners = {record.key: record for record in sorted(kin, key=ratio_of, reverse=True)}
        for record in sorted(winners.values(), key=distance)[:_BORROWED]:
            if (steps := _replayed(task, record.steps or [])) is not None:
                evolution.seed(steps)
        return evolution

    def _note(self, effort: Effort, candidates: Sequence[Candidate], outcomes: Sequence[Outcome]) -> None:
        records = [
            _record(effort, effort.calls(candidate.steps), outcome, [features.VERSION, *candidate.features])
            for candidate, outcome in zip(candidates, outcomes, strict=True)
        ]
        self.save(records)
        self.trials += records
        effort.trials += len(records)


def _replayed(task: Task, calls: list[Call]) -> tuple[Step, ...] | None:
    try:
        return stored_steps(task.kernel, calls, task.target)
    except ScheduleError:
        return None


def _record(effort: Effort, calls: list[Call], outcome: Outcome, described: list[float] | None = None) -> Record:
    task = effort.task
    return Record(
        *("trial", task.key, task.target.key, task.threads, calls),
        status=outcome.status,
        detail=outcome.detail or None,
        seconds=round(outcome.seconds, 10) or None,
        default_seconds=round(outcome.default_seconds, 10) or None,
        family=effort.family,
        extents=effort.extents,
        features=described,
    )
