"""The search by itself, without the analytic schedule to start from, on kernels of about a millisecond."""

import contextlib
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from benchmarks import graphs, scratch
from benchmarks.report import Column, Report, Row, decimal, milliseconds, ratio
from einfuse._api.compile import settings_for
from einfuse._api.sources import open_source
from einfuse._build import pipeline
from einfuse._build.passes import rewrite
from einfuse._expr.memo import compiling
from einfuse._search.candidates import Candidate
from einfuse._search.cost_model import CostModel, Ranker, share_in_order, shipped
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
    evolution, trials = Evolution(task, CostModel(pretrained=True), random.Random(seed), analytic=False), Trials()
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
    """Evolution against random sampling, and then the ranker on the trials of both. It has seen none of the kernels."""
    found = defaultdict[str, Trials](list)

    def rows() -> Iterator[Row]:
        for name, seed in itertools.product(names, range(seeds)):
            task, speeds = _task(name, threads), {}
            for evolve in (False, True):
                run = _search(machine, task, seed, evolve, lambda count: count / trials)
                speeds[evolve] = 1 / _winner(machine, task, run).ratio
                found[name] += run
            gain = speeds[True] / speeds[False]
            yield {"name": f"{name}, seed {seed}", "random": speeds[False], "evolution": speeds[True], "gain": gain}

    def ranking(name: str) -> Row:
        distinct = {x.identity: (x.features, measured) for x, measured in found[name] if measured < math.inf}
        features, times = map(np.array, zip(*distinct.values(), strict=True))
        return {"name": name} | {key: share_in_order(x.scores(features), times) for key, x in rankers.items()}

    columns = [Column("vs analytic", "name"), *(Column(x, x, ratio, True) for x in ("random", "evolution", "gain"))]
    with compiling(), contextlib.closing(LocalMachine()) as machine:
        report.table("evolution", columns, rows())
    rankers = {"rough estimate": Ranker(), "shipped ranker": shipped()}
    columns = [Column("pairs in order", "name"), *(Column(key, key, "{:.1%}".format, True) for key in rankers)]
    report.table("ranking", columns, map(ranking, names))
