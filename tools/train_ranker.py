"""Trains the ranker that the search starts from, `src/einfuse/_search/ranker.txt`.

    python tools/train_ranker.py measure trials.pickle --seconds 200    # on a quiet machine; adds to the file
    python tools/train_ranker.py fit trials.pickle

Kernels are drawn at random from families of operators. The file holds steps and times, not features, so after a change
to `features.py` only `fit` must run again. It first reports how well kernels that were left out are ranked.
"""

import argparse
import contextlib
import functools
import itertools
import math
import pickle
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize

from einfuse import ops
from einfuse._api.compile import settings_for
from einfuse._api.sources import open_source
from einfuse._build.passes import rewrite
from einfuse._build.pipeline import fuse
from einfuse._expr.memo import compiling
from einfuse._schedule.steps import Step
from einfuse._search import cost_model
from einfuse._search.candidates import Space
from einfuse._search.cost_model import Floats, Ranker, Sample
from einfuse._search.evolution import Evolution
from einfuse._search.features import EVENTS
from einfuse._search.machine import LocalMachine
from einfuse._search.task import Task, is_tunable
from einfuse._tensor.patterns import points

Trials = list[tuple[tuple[Step, ...], float]]
_AT_RANDOM, _ROUND, _FOLDS = 14, 10, 5
_TREES = {
    "num_iterations": 250,
    "learning_rate": 0.05,
    "num_leaves": 20,
    "min_data_in_leaf": 12,
    "feature_fraction": 0.3,
}


class Draw(random.Random):
    """Makes one program of each family, of a size that takes a fraction of a millisecond."""

    def extent(self, low: float, high: float) -> int:
        n = math.exp(self.uniform(math.log(low), math.log(max(high, low))))
        unit = self.choice([1, 8, 16, 32])
        return max(round(n / unit) * unit, math.ceil(low))

    def feed(self, *shape: int, dtype: str = "float32") -> Any:
        return ops.input(f"x{self.getrandbits(32)}", shape, dtype)

    def weights(self, *shape: int, dtype: str = "float32") -> Any:
        return self.feed(*shape, dtype=dtype) if self.random() < 0.4 else np.resize(np.arange(7, dtype=dtype), shape)

    def activated(self, y: Any) -> Any:
        return self.choice([lambda: y, lambda: np.maximum(y + 1, 0), lambda: np.tanh(y)])()

    def product(self) -> Any:
        k, n, dtype = self.extent(32, 1024), self.extent(24, 1024), self.choice(["float32"] * 5 + ["float64"])
        m = self.extent(1, 3e7 / (k * n)) if self.random() < 0.3 else self.extent(8e6 / (k * n), 4e7 / (k * n))
        w = self.weights(k, n, dtype=dtype) if self.random() < 0.7 else self.weights(n, k, dtype=dtype).T
        return self.activated(self.feed(m, k, dtype=dtype) @ w)

    def batched_product(self) -> Any:
        m, k, n = (self.extent(8, 160) for _ in range(3))
        batch = self.extent(2, min(3e7 / (m * k * n), 512))
        return self.feed(batch, m, k) @ (self.feed(batch, k, n) if self.random() < 0.5 else self.feed(batch, n, k).mT)

    def windows(self, x: Any, size: int, stride: int, rank: int) -> Any:
        padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + [(size // 2, size // 2)] * rank)
        windows = np.lib.stride_tricks.sliding_window_view(padded, [size] * rank, range(-rank, 0))
        return windows[(..., *[slice(None, None, stride)] * rank, *[slice(None)] * rank)]

    def convolution(self) -> Any:
        c, f, size, stride = self.extent(3, 128), self.extent(16, 192), self.choice([1, 3, 3, 5]), self.choice([1, 2])
        side = min(max(round((self.uniform(1e7, 4e7) / (c * f * size * size)) ** 0.5), 7), 80) * stride
        x = self.windows(self.feed(c, side, side), size, stride, 2)
        return self.activated(np.einsum("chwrs,fcrs->fhw", x, self.weights(f, c, size, size)))

    def convolution_in_time(self) -> Any:
        c, f, size = self.extent(8, 192), self.extent(16, 192), self.choice([3, 5, 7])
        x = self.windows(
            self.feed(2, c, self.extent(32, min(2e7 / (c * f * size), 2048))), size, self.choice([1, 2]), 1
        )
        return np.einsum("nctr,fcr->nft", x, self.weights(f, c, size))

    def depthwise(self) -> Any:
        side, size = self.extent(14, 112), self.choice([3, 3, 5])
        c = self.extent(1e5 / side**2, 4e5 / side**2)
        x = self.windows(self.feed(c, side, side), size, self.choice([1, 1, 2]), 2)
        return x.max((3, 4)) if self.random() < 0.25 else np.einsum("chwrs,crs->chw", x, self.weights(c, size, size))

    def matrix(self) -> Any:
        columns = self.extent(16, 8192)
        return self.feed(self.extent(2e5 / columns, 1e6 / columns), columns)

    def long_reduction(self) -> Any:
        """Of more than the caches hold."""
        rows = self.choice([1, 1, 2, 3, 5, 12])
        x = self.feed(rows, self.extent(2e6 / rows, 6e6 / rows))
        return self.choice([x, abs(x), x * self.feed(*x.shape)]).sum(1) if self.random() < 0.7 else x.max(1)

    def reduction(self) -> Any:
        x, axis = self.matrix(), self.choice([0, 1, None, None])
        return self.choice([lambda: x.sum(axis), lambda: (x * x).sum(axis), lambda: abs(x).max(axis)])()

    def normalization(self) -> Any:
        x, axis = self.matrix(), self.choice([0, 1, 1])
        if self.random() < 0.5:
            return ops.softmax(x, axis)
        return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1)

    def elementwise(self) -> Any:
        x = self.matrix()
        stencil = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
        return self.choice([x.T * 2, np.exp(x) * x[0], stencil, x[:, ::2] + x[0, ::2]])

    def attention(self) -> Any:
        tokens, width = self.extent(32, 200), self.choice([32, 48, 64, 80])
        heads = self.extent(1, min(2e7 / (tokens**2 * width), 32))
        q, k, v = (self.feed(heads, tokens, width) for _ in range(3))
        return ops.softmax(q @ k.mT) @ v

    def distances(self) -> Any:
        depth, m = self.extent(3, 96), self.extent(32, 512)
        return abs(self.feed(self.extent(16, min(1e7 / (m * depth), 1024)), 1, depth) - self.feed(m, depth)).sum(-1)


FAMILIES: list[Callable[[Draw], Any]] = [
    *(Draw.product, Draw.convolution, Draw.reduction, Draw.depthwise, Draw.attention, Draw.normalization),
    *(Draw.product, Draw.convolution, Draw.reduction, Draw.batched_product, Draw.elementwise, Draw.distances),
    *(Draw.convolution_in_time, Draw.long_reduction),
]


def task_of(seed: int) -> Task:
    draw = Draw(seed)
    settings = settings_for("cpu", 1 if draw.random() < 0.15 else None)
    program = open_source(FAMILIES[seed % len(FAMILIES)](draw)).load({}, {})
    kernels = [x.kernel for x in fuse(rewrite(program, settings), settings)[1] if is_tunable(x.kernel)]
    kernel = max(kernels, key=lambda kernel: sum(points(stage).hi for stage in kernel.stages))
    return Task(kernel, settings.target, settings.threads, cold=draw.random() < 0.3)


def search(machine: LocalMachine, task: Task, seed: int) -> Trials:
    """Schedules at random, then as a search picks them; for half of the kernels, without the default to start from."""
    evolution, trials = Evolution(task, cost_model.CostModel(), random.Random(seed), analytic=seed % 2 == 0), Trials()
    for propose in (lambda _: evolution.sample(2 * _AT_RANDOM)[:_AT_RANDOM], evolution.propose, evolution.propose):
        candidates = propose(_ROUND)
        for candidate, outcome in zip(candidates, machine.try_all(task, [x.steps for x in candidates]), strict=True):
            evolution.observe(candidate, outcome.ratio, learn=False)
            trials.append((candidate.steps, outcome.ratio))
    return trials


def stored(path: Path) -> Iterator[tuple[Task, Trials]]:
    with contextlib.suppress(FileNotFoundError, EOFError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def measure(path: Path, seconds: float) -> None:
    seed, deadline = sum(1 for _ in stored(path)), time.monotonic() + seconds
    with contextlib.closing(LocalMachine()) as machine, path.open("ab", buffering=0) as file:
        while time.monotonic() < deadline:
            with compiling():
                task = task_of(seed)
                file.write(pickle.dumps((task, trials := search(machine, task, seed))))
            times = [ratio for _, ratio in trials if ratio < math.inf]
            best = f"{min(times, default=math.inf):.2f}"
            print(seed, FAMILIES[seed % len(FAMILIES)].__name__, len(times), "of", len(trials), "ran; best", best)
            seed += 1


def described(path: Path) -> list[list[Sample]]:
    kernels = []
    for task, trials in stored(path):
        with compiling():
            candidate = Space(task).candidate
            kernels.append([(candidate(steps).features, ratio) for steps, ratio in trials if ratio < math.inf])
    return [samples for samples in kernels if len(samples) > 1]


def costs_of_events(kernels: Sequence[Sequence[Sample]]) -> Floats:
    """Those with which sums of the events best predict the ratios between the times of each kernel's schedules."""
    rows, logarithms, (first, second) = cost_model.paired(kernels)
    counts = np.exp2(rows[:, -len(EVENTS) :]) - 1
    shares = [np.quantile(x[x > 0], 0.8) if x.any() else 1 for x in (counts / np.exp2(rows[:, :1])).T]
    start = np.log(0.05 / np.array(shares))  # at which each is a small part of the rough estimate

    def loss(logarithms_of_costs: Floats) -> tuple[float, Floats]:
        costs, moved = np.exp(logarithms_of_costs), logarithms_of_costs - start
        errors = np.log2(totals := counts @ costs) - logarithms
        gaps = errors[first] - errors[second]
        sizes = np.hypot(gaps, 0.2)  # nearly the absolute error, which an interrupted run cannot pull far
        slopes = np.bincount(first, gaps / sizes, len(rows)) - np.bincount(second, gaps / sizes, len(rows))
        gradient = slopes / len(gaps) / totals / math.log(2) @ counts * costs
        return sizes.mean() + 1e-4 * moved @ moved, gradient + 2e-4 * moved

    return np.exp(scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 100}).x)


def ranker_for(kernels: Sequence[Sequence[Sample]]) -> Ranker:
    return Ranker(costs_of_events(kernels)).corrected(kernels, _TREES)


def fit(path: Path) -> None:
    kernels, shares = described(path), defaultdict[str, list[float]](list)
    for fold in range(_FOLDS):
        ranker = ranker_for([x for place, x in enumerate(kernels) if place % _FOLDS != fold])
        rankers = {"the rough estimate": Ranker(), "costs of events": Ranker(ranker.costs), "and the trees": ranker}
        for samples, (name, each) in itertools.product(kernels[fold::_FOLDS], rankers.items()):
            rows, times = map(np.array, zip(*samples, strict=True))
            shares[name].append(cost_model.share_in_order(each.scores(rows), times))
    print(f"{sum(map(len, kernels))} trials of {len(kernels)} kernels. Pairs in order, in kernels that were left out:")
    for name, found in shares.items():
        print(f"  {name}: {statistics.fmean(found):.1%}")
    ranker_for(kernels).ship()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["measure", "fit"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=200)
    given = parser.parse_args()
    {"measure": functools.partial(measure, seconds=given.seconds), "fit": fit}[given.command](given.file)
