"""Tunes a whole model within a budget of time: decisions about the graph, then kernels, then the proof of both."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from einfuse._build.settings import Settings
from einfuse._build.tuning import Tuning
from einfuse._schedule.calls import Call
from einfuse._schedule.keys import kernel_key, sizes_in
from einfuse._schedule.records import Record, append_records, for_machine
from einfuse._search import decisions
from einfuse._search.budget import Spent, spend
from einfuse._search.builds import Builder, Built, Graph
from einfuse._search.machine import LocalMachine, Machines
from einfuse._search.race import Feeds, Times, race, sample_feeds
from einfuse._search.task import Sizes, Status, Task, is_tunable
from einfuse._search.tasks import Effort, TaskScheduler
from einfuse._tensor.ir import Program

# Shares of the budget.
_FOR_DECISIONS, _FOR_DESCENT, _FOR_A_RACE = 0.25, 0.25, 0.025
_FOR_PRECISIONS = 0.6
_FEWEST_ROUNDS = 1  # however short the budget
_SECONDS_A_FINAL = 0.6
_WORTH_KEEPING, _WORST_AT_ANY_SIZE = 0.99, 1.03
_COLD_BEYOND = 4  # times the second-level caches, in bytes of weights


@dataclass(frozen=True)
class KernelResult:
    """One distinct kernel. Times are for all its `uses` in a run."""

    nodes: tuple[str, ...]
    uses: int
    trials: int
    default_seconds: float
    tuned_seconds: float


@dataclass(frozen=True)
class TuningResult:
    """Times are of a whole run. `history` has the seconds elapsed and the time expected of a run, round by round.

    With a tolerance, `error` is that on the samples which checked the precisions.
    """

    default_seconds: float
    tuned_seconds: float
    trials: int
    failures: dict[str, int]
    tuned_kernels: int
    changed_decisions: int
    kernels: list[KernelResult]
    history: list[tuple[float, float]]
    notes: list[str]
    interrupted: bool
    error: float | None = None


Watcher = Callable[[str, int, float], None]  # what is being done, the trials so far, and the expected speed-up


class Tuner:
    """`start` is when the budget of `seconds` began, by `time.monotonic`."""

    def __init__(
        self,
        program: Program,
        settings: Settings,
        path: Path,
        records: Sequence[Record],
        places: tuple[LocalMachine, Machines],
        budget: tuple[float, float],
        watch: Watcher,
    ) -> None:
        self.settings, self.path, self._watch = settings, path, watch
        self.builder, self.machines = Builder(program, settings, places[0]), places[1]
        self.start, self.seconds = budget
        self.records = for_machine(records, settings.target, settings.threads)
        self.earlier = Tuning.of(records, settings.target, settings.threads)
        self.statuses, self.history, self.notes = Counter[str](), list[tuple[float, float]](), list[str]()
        self.speedup, self.interrupted, self.has_decided = 1.0, False, False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def run(self, given: Sequence[Feeds], tolerance: float | None = None) -> TuningResult:
        """The first interrupt ends the search, and what it has found is still checked and kept."""
        self._say("compiling")
        self.default_graph, feeds = self.builder.fuse({}), given[0] if given else None
        spent = self._settle_precisions(given, tolerance)
        before = self.elapsed if spent else 0
        self.default = self.builder.link(self.default_graph)
        self.build_seconds = self.elapsed - before
        self.samples, self.sizes = zip(
            *self.machines.alone(functools.partial(sample_feeds, self.default, feeds)), strict=True
        )
        self.decisions = {
            key: value
            for key, value in self.earlier.decisions.items()
            if value is not None and key not in self.builder.precisions
        }
        with self._interruptible():
            self._decide()
        self._say("profiling")
        graph = self.builder.fuse({**self.decisions}) if self.decisions else self.default_graph
        decided = self.builder.link(graph) if self.decisions else self.default
        before = self.elapsed
        (profile,) = self._race([decided], 0)
        self.race_seconds = self.elapsed - before
        scheduler = TaskScheduler(self._efforts(graph, decided, profile), self.machines, self.records, self._save)
        with self._interruptible():
            self._search(scheduler, profile.seconds)
        result = self._conclude(scheduler, graph, decided)
        if spent is None:
            return result
        return replace(result, default_seconds=result.default_seconds * spent.speedup, error=spent.error)

    def _settle_precisions(self, given: Sequence[Feeds], tolerance: float | None) -> Spent | None:
        """Those of an earlier search stay, unless there is a new tolerance. All that follows builds with them."""
        asked, spent = self.default_graph.precisions, None
        if tolerance is None:
            choice = {x.key: value for x in asked if (value := self.earlier.decisions.get(x.key)) is not None}
        else:
            deadline = self.start + _FOR_PRECISIONS * self.seconds
            spent = spend(tolerance, given, self.builder, asked, self.machines, deadline, self._say)
            choice, machine = spent.choice, (self.settings.target.key, self.settings.threads)
            self._save([Record("decision", key, *machine, value=value) for key, value in choice.items()])
            self.notes.append(
                f"Narrowed {sum(bool(choice[x.key]) for x in asked)} of the {len(asked)} contractions that could gain:"
                f" {spent.speedup:.2f}x, with an error of {spent.error:.1e} on {spent.samples} other samples."
            )
        self.builder.precisions, self.is_rounded = choice, any(choice.get(x.key, x.default) for x in asked)
        if any(choice.get(x.key, x.default) != x.default for x in asked):
            self.default_graph = self.builder.fuse({})
        return spent

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True
            self.builder.machine.close()  # a terminal interrupts the workers too; new ones start when needed

    def _say(self, activity: str) -> None:
        self._watch(activity, self.statuses.total(), self.speedup)

    def _save(self, records: list[Record]) -> None:
        append_records(self.path, records)
        self.statuses.update(record.status for record in records if record.status)

    def _race(self, builds: Sequence[Built], share: float) -> list[Times]:
        return self.machines.alone(functools.partial(race, builds, self.samples, share * self.seconds, self.is_rounded))

    def _decide(self) -> None:
        """An earlier search that answered all the questions is not repeated."""
        questions, changes = self.default_graph.questions, list[decisions.Change]()
        if all(question.key in self.earlier.decisions for question in questions):
            return
        cost, deadline = self.build_seconds / 2, self.elapsed + _FOR_DECISIONS * self.seconds
        for choice in decisions.alternatives(questions):
            if (before := self.elapsed) + cost > deadline:
                return
            self._say("trying other algorithms and fusions")
            graph = self.builder.fuse(choice)
            if found := decisions.changes_between(self.default_graph, graph, choice):
                changes += decisions.gainful(found, *self._race([self.default, self.builder.link(graph)], 0.008))
                self.decisions = {key: x for key, x in decisions.best_decisions(changes).items() if x is not None}
                cost = self.elapsed - before
            self.has_decided = True

    def _efforts(self, graph: Graph, built: Built, profile: Times) -> list[Effort]:
        target, threads = self.settings.target, self.settings.threads
        cold = not target.is_device and built[1].size > _COLD_BEYOND * threads * target.l2_bytes
        efforts: dict[str, Effort] = {}
        pieces = [piece for piece, (_, instances) in enumerate(graph.pieces) for _ in instances]
        for number, (piece, instance) in enumerate(zip(pieces, graph.instances, strict=True)):
            if number in profile.instances and is_tunable(kernel := instance.kernel):
                if (key := kernel_key(kernel)) not in efforts:
                    own: list[Sizes] = [
                        {x: sizes[piece][x] for x in sizes_in(kernel)} for sizes in self.sizes if piece in sizes
                    ]
                    distinct = tuple(sizes for place, sizes in enumerate(own) if sizes not in own[:place])
                    efforts[key] = Effort(Task(kernel, target, threads, distinct, cold), [])
                efforts[key].instances.append(number)
        total = profile.spent_in(profile.instances)
        for effort in efforts.values():
            effort.share = float(np.mean(profile.spent_in(effort.instances) / total))
        return list(efforts.values())

    def _search(self, scheduler: TaskScheduler, usual: float) -> None:
        begun, rounds = self.elapsed, 0
        while not self.interrupted:
            self.speedup = 1 / (1 - sum(effort.share * (1 - effort.best) for effort in scheduler.efforts))
            self.history.append((self.elapsed, 1 / self.speedup))
            finals = sum(effort.best < 0.985 for effort in scheduler.efforts) * _SECONDS_A_FINAL
            races = 2 * max(_FOR_A_RACE * self.seconds, (2 + bool(self.decisions)) * self.race_seconds)
            end = (
                self.seconds - finals - races - 2 * self.builder.link_seconds - (self.elapsed - begun) / max(rounds, 1)
            )
            if rounds >= _FEWEST_ROUNDS and self.elapsed > end:
                return
            descending = self.elapsed > end - _FOR_DESCENT * (end - begun) and rounds > 0
            self._say("refining the best" if descending else "searching")
            if scheduler.run_round(descending, usual) is None:
                return
            rounds += 1

    def _conclude(self, scheduler: TaskScheduler, graph: Graph, decided: Built) -> TuningResult:
        """A schedule is kept if it wins alone, and in the model; and nothing is unless the whole model is faster."""
        self._say("checking the winners")
        choices: dict[str, list[Call] | None] = {}
        for effort in scheduler.efforts:
            finalists = scheduler.finalists(effort, self.earlier.choices.get(effort.task.key))
            if finalists and (winner := scheduler.winner(effort, finalists)):
                choices[effort.task.key] = winner
        self._say("timing the whole model")
        tuned = self.builder.link(graph, Tuning(choices)) if choices else decided
        contestants = [self.default, *[decided] * bool(self.decisions), *[tuned] * bool(choices)]
        times = self._race(contestants, _FOR_A_RACE)
        default, plain, final = times[0], times[bool(self.decisions)], times[-1]
        kernels, kept = [], dict[str, list[Call] | None]()
        for effort in scheduler.efforts:
            before, after = plain.spent_in(effort.instances), final.spent_in(effort.instances)
            ratio = float(np.exp(np.mean(np.log(after / before))))
            wins = effort.task.key in choices and ratio < _WORTH_KEEPING and max(after / before) < _WORST_AT_ANY_SIZE
            kept |= {effort.task.key: choices[effort.task.key]} if wins else {}
            seconds, nodes = float(np.exp(np.mean(np.log(before)))), graph.instances[effort.instances[0]].origins
            kernels.append(
                KernelResult(nodes, len(effort.instances), effort.trials, seconds, seconds * (ratio if wins else 1))
            )
        if self.decisions and not (plain.is_right and plain.ratio_to(default) < 1):
            self.decisions, graph = {}, self.default_graph
        del tuned, decided, contestants
        if kept or self.decisions:
            # A second race gives a figure that the choice of winners has not biased.
            default, final = self._race([self.default, self.builder.link(graph, Tuning(kept))], _FOR_A_RACE)
            if not final.is_right or final.ratio_to(default) >= 1:
                fault = "was no faster" if final.is_right else "gave other outputs"
                self.notes.append(f"The tuned model {fault}, so the defaults stay.")
                kept, self.decisions, graph = {}, {}, self.default_graph
                kernels = [
                    KernelResult(x.nodes, x.uses, x.trials, x.default_seconds, x.default_seconds) for x in kernels
                ]
        seconds = default.seconds * (final.ratio_to(default) if kept or self.decisions else 1)
        history = [(at, share * plain.seconds * default.seconds / times[0].seconds) for at, share in self.history]
        count = self._keep(graph, kept)
        failures = {status: n for status, n in self.statuses.items() if status != Status.OK}
        return TuningResult(
            *(default.seconds, seconds, self.statuses.total(), failures, count, len(self.decisions)),
            sorted(kernels, key=lambda kernel: -kernel.default_seconds),
            *([*history, (self.elapsed, seconds)], self.notes, self.interrupted),
        )

    def _keep(self, graph: Graph, choices: dict[str, list[Call] | None]) -> int:
        """Every kernel gets a verdict, which replaces any earlier one. Returns how many have steps of their own."""
        machine = self.settings.target.key, self.settings.threads
        keys = dict.fromkeys(map(kernel_key, {instance.kernel: None for instance in graph.instances}))
        asked = dict.fromkeys(question.key for question in self.default_graph.questions)
        answered = [key for key in asked if self.has_decided or key in self.earlier.decisions]
        self._save(
            [Record("choice", key, *machine, steps=choices.get(key)) for key in keys]
            + [Record("decision", key, *machine, value=self.decisions.get(key)) for key in answered]
        )
        return len(keys.keys() & choices.keys())
