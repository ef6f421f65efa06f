"""The search by itself, without the analytic schedule to start from, on kernels of about a millisecond."""

import contextlib
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

from benchmarks import graphs, scratch
from benchmarks.report import Column, Report, Row, decimal, milliseconds, percent, ratio
from einfuse._api.compile import settings_for
from einfuse._api.sources import open_source
from einfuse._build import pipeline
from einfuse._build.passes import rewrite
from einfuse._expr.memo import compiling
from einfuse._search.candidates import Candidate
from einfuse._search.cost_model import CostModel
from einfuse._search.evolution import Evolution
from einfuse._search.machine import LocalMachine
from einfuse._search.task import Outcome, Task
from einfuse._tensor.patterns import points

KERNELS: dict[str, tuple[str, tuple[int, ...] | None]] = {
    "matmul": ("(float[128,768] x) => (float[128,768] y) { y = MatMul(x, w) }", (768, 768)),
    "convolution": (
        "(float[1,96,56,56] x) => (float[1,128,28,28] y) { y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) }",
        (128, 96, 3, 3),
    ),
    "reduction": ("(float[8000000] x) => (float[1] y) { y = ReduceSumSquare(x) }", None),
}
ALONE = tuple(KERNELS)
KERNELS |= {
    "depthwise": (
        "(float[1,96,56,56] x) => (float[1,96,56,56] y) { c = Conv<group=96, pads=[1,1,1,1]>(x, w) y = Relu(c) }",
        (96, 1, 3, 3),
    ),
    "attention": (
        """(float[6,128,64] q, float[6,64,128] k, float[6,128,64] v) => (float[6,128,64] y)
        { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }""",
        None,
    ),
}
_ROUND = 12

Trials = list[tuple[Candidate, float]]


def _task(name: str, threads: int) -> Task:
    (text, shape), settings = KERNELS[name], settings_for("cpu", threads)
    with scratch.folder() as folder:
        path = graphs.save(folder / "kernel.onnx", text, {"w": graphs.normal(*shape)} if shape else {})
        _, instances = pipeline.fuse(rewrite(open_source(path).load({}, {}), settings), settings)
    kernel = max((x.kernel for x in instances), key=lambda x: sum(points(stage).hi for stage in x.stages))
    return Task(kernel, settings.target, threads)


def _search(machine: LocalMachine, task: Task, seed: int, evolve: bool, done: Callable[[int], float]) -> Trials:
    """`done` is the share of the budget that is spent. As in a real search, the last quarter is a descent."""
    evolution, trials = Evolution(task, CostModel(), random.Random(seed), analytic=False), Trials()
    while (spent := done(len(trials))) < 1:
        propose = evolution.propose if spent < 0.75 else evolution.descend
        candidates = propose(_ROUND) if evolve else evolution.sample(4 * _ROUND)[:_ROUND]
        for candidate, outcome in zip(candidates, machine.try_all(task, [x.steps for x in candidates]), strict=True):
            evolution.observe(candidate, outcome.ratio)
            trials.append((candidate, outcome.ratio))
    return trials


def _winner(machine: LocalMachine, task: Task, trials: Trials) -> Outcome:
    """Picked from the three fastest, and then timed afresh, so that luck has no part in the figure."""
    finalists = [candidate.steps for candidate, _ in sorted(trials, key=lambda trial: trial[1])[:3]]
    outcomes = machine.try_all(task, finalists, careful=True)
    best = min(range(len(finalists)), key=lambda place: outcomes[place].ratio)
    return machine.try_all(task, [finalists[best]], careful=True)[0]


def from_scratch(report: Report, names: Sequence[str], seconds: float, threads: int) -> None:
    def row(name: str) -> Row:
        task, start = _task(name, threads), time.monotonic()
        trials = _search(machine, task, 0, True, lambda _: (time.monotonic() - start) / seconds)
        rate, winner = len(trials) / (time.monotonic() - start), _winner(machine, task, trials)
        return {"name": name, "default": winner.default_seconds, "rate": rate, "speedup": 1 / winner.ratio}

    columns = [Column("kernel", "name"), Column("analytic, ms", "default", milliseconds)]
    columns += [Column("trials a second", "rate", decimal, True), Column("vs analytic", "speedup", ratio, True)]
    with compiling(), contextlib.closing(LocalMachine()) as machine:
        report.table("from scratch", columns, map(row, names))


def against_chance(report: Report, names: Sequence[str], trials: int, seeds: int, threads: int) -> None:
    """Evolution against random sampling, and then the cost model on the trials of both."""
    runs: dict[tuple[str, int, bool], Trials] = {}

    def rows() -> Iterator[Row]:
        for name, seed in itertools.product(names, range(seeds)):
            task, speeds = _task(name, threads), {}
            for evolve in (False, True):
                found = runs[name, seed, evolve] = _search(machine, task, seed, evolve, lambda count: count / trials)
                speeds[evolve] = 1 / _winner(machine, task, found).ratio
            gain = speeds[True] / speeds[False]
            yield {"name": f"{name}, seed {seed}", "random": speeds[False], "evolution": speeds[True], "gain": gain}

    columns = [Column("vs analytic", "name"), *(Column(x, x, ratio, True) for x in ("random", "evolution", "gain"))]
    with compiling(), contextlib.closing(LocalMachine()) as machine:
        report.table("evolution", columns, rows())
    headings = {"untrained": "untrained", "others": "from other kernels", "learned": "from other seeds"}
    columns = [Column("pairs in order", "name"), *(Column(text, key, percent, True) for key, text in headings.items())]
    report.table("ranking", columns, (_ranking(runs, name, seeds) for name in names))


def _ranking(runs: dict[tuple[str, int, bool], Trials], name: str, seeds: int) -> Row:
    """Each seed's trials in turn are ranked by a model that has seen none of them."""

    def accuracy(seed: int, learns: Callable[[str, int], bool]) -> float:
        unseen = {x.identity: (x, t) for evolve in (False, True) for x, t in runs[name, seed, evolve] if t < math.inf}
        model = CostModel()
        for (kernel, other, _), trials in runs.items():
            for candidate, measured in trials if learns(kernel, other) else ():
                if candidate.identity not in unseen:
                    model.add(kernel, candidate.features, measured)
        scored = zip(model.scores([x.features for x, _ in unseen.values()]), unseen.values(), strict=True)
        pairs = itertools.combinations([(score, measured) for score, (_, measured) in scored], 2)
        return statistics.fmean((a > b) == (s < t) if a != b else 0.5 for (a, s), (b, t) in pairs)

    def row(seed: int) -> dict[str, float]:
        return {
            "untrained": accuracy(seed, lambda kernel, other: False),
            "others": accuracy(seed, lambda kernel, other: kernel != name),
            "learned": accuracy(seed, lambda kernel, other: other != seed),
        }

    rows = list(map(row, range(seeds)))
    return {"name": name} | {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
