"""Ranks the schedules of a kernel by speed.

A sum of events at learnt costs gives a first time, which carries over to kernels of any kind. Gradient-boosted trees
correct it: first those that ship, made by `tools/train_ranker.py`, and then those that learn from this search.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einfuse._search.features import EVENTS

Floats = NDArray[np.float64]
Sample = tuple[Sequence[float], float]  # features, and a time over that of the kernel's default

_SHIPPED = Path(__file__).with_name("ranker.txt")
_FEWEST_SAMPLES = 24
_MOST_SAMPLES = 3000
_GROWTH_TO_REFIT = 1.15
_PARTNERS = 32  # with which each sample is compared
_SLOWEST = 2.0**10  # the time that a failure counts as
_SHARPNESS = 3  # of the odds that one schedule is the faster, for each doubling between their scores
_NOISE = 1 / 8  # of a measured time, in doublings
_PARAMETERS = {
    "extra_trees": True, "min_data_in_bin": 1, "max_bin": 63, "feature_pre_filter": False,
    "num_threads": 1, "deterministic": True, "force_col_wise": True, "verbose": -1,
}  # fmt: skip
_TREES = {"num_iterations": 60, "learning_rate": 0.15, "num_leaves": 12, "min_data_in_leaf": 4, "feature_fraction": 0.6}


@dataclass(frozen=True, eq=False)
class Ranker:
    """Without `costs` for the events, it starts from the rough estimate in the first feature."""

    costs: Floats | None = None
    forests: tuple[Any, ...] = ()

    def scores(self, rows: Floats) -> Floats:
        """Higher means faster, by about one for each halving. Only those of one kernel compare."""
        inputs = self._inputs(rows)
        return -sum((trees.predict(inputs, num_threads=1) for trees in self.forests), inputs[:, 0])

    def _inputs(self, rows: Floats) -> Floats:
        """The logarithm of the time comes first. Events are given as shares of it, which kernels have in common."""
        if self.costs is None:
            return rows
        others, events = rows[:, 1 : -len(EVENTS)], rows[:, -len(EVENTS) :]
        time = np.log2((np.exp2(events) - 1) @ self.costs)[:, None]
        return np.hstack([time, rows[:, :1] - time, others, np.where(events > 0, events - time, -64)])

    def corrected(self, kernels: Sequence[Sequence[Sample]], shape: Mapping[str, float] = _TREES) -> Ranker:
        """With more trees, fitted to which of two schedules of a kernel is the faster."""
        import lightgbm

        rows, logarithms, (first, second) = paired(kernels)
        before, slower = -self.scores(rows), (np.tanh((logarithms[first] - logarithms[second]) / _NOISE) + 1) / 2

        def objective(corrections: Floats, _: object) -> tuple[Any, Any]:
            times = before + corrections
            expected = (np.tanh(_SHARPNESS / 2 * (times[first] - times[second])) + 1) / 2
            slopes, curvatures = (expected - slower) / _PARTNERS, _SHARPNESS * expected * (1 - expected) / _PARTNERS
            gradient = np.bincount(first, slopes, len(rows)) - np.bincount(second, slopes, len(rows))
            return gradient, np.bincount(first, curvatures, len(rows)) + np.bincount(
                second, curvatures, len(rows)
            ) + 0.02

        data = lightgbm.Dataset(self._inputs(rows), logarithms, params=_PARAMETERS)
        return Ranker(
            self.costs, (*self.forests, lightgbm.train({**_PARAMETERS, **shape, "objective": objective}, data))
        )

    def ship(self) -> None:
        """A line of JSON, and LightGBM's text without the statistics of training, which are most of it."""
        assert self.costs is not None
        costs = {name: float(f"{cost:.4g}") for name, cost in zip(EVENTS, self.costs, strict=True)}
        lines = self.forests[0].model_to_string().partition("end of trees")[0].splitlines()
        kept = [
            x for x in lines if not x.startswith(("split_gain", "leaf_weight", "leaf_count", "internal_", "tree_si"))
        ]
        _SHIPPED.write_text("\n".join([json.dumps(costs), *kept, "end of trees\n"]))


@functools.cache
def shipped() -> Ranker:
    import lightgbm

    costs, _, trees = _SHIPPED.read_text().partition("\n")
    return Ranker(np.array(list(map(json.loads(costs).__getitem__, EVENTS))), (lightgbm.Booster(model_str=trees),))


def paired(kernels: Sequence[Sequence[Sample]]) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """All the features, the logarithms of the times, and two rows of places that pair samples of one kernel."""
    rng, pairs, start = np.random.default_rng(0), [], 0
    for samples in kernels:
        order = start + rng.permutation(len(samples))
        pairs += [np.stack([order, np.roll(order, step)]) for step in range(1 + min(len(order), _PARTNERS) // 2)]
        start += len(samples)
    features, ratios = zip(*(sample for samples in kernels for sample in samples), strict=True)
    places = np.hstack(pairs)
    return np.array(features, np.float64), np.log2(np.minimum(ratios, _SLOWEST)), places[:, places[0] != places[1]]


def share_in_order(scores: Floats, times: Floats) -> float:
    """Of all pairs; a tie counts as half."""
    agreement = np.sign(scores[:, None] - scores) * np.sign(times - times[:, None])
    return float(agreement[np.triu_indices(len(times), 1)].mean() + 1) / 2


class CostModel:
    """The shipped ranker knows only the features of a CPU's schedules, so for a GPU it is not `pretrained`."""

    def __init__(self, pretrained: bool = False) -> None:
        self._samples: list[tuple[str, Sample]] = []
        self._prior = self._ranker = shipped() if pretrained else Ranker()
        self._fitted = 0

    @property
    def is_trained(self) -> bool:
        return bool(self._ranker.forests)

    def add(self, kernel: str, features: Sequence[float], ratio: float) -> None:
        """`ratio` is a schedule's time over that of the kernel's default; a failure's is infinite."""
        self._samples.append((kernel, (features, ratio)))

    def scores(self, features: Sequence[Sequence[float]]) -> Floats:
        if len(self._samples) >= max(_FEWEST_SAMPLES, self._fitted * _GROWTH_TO_REFIT):
            by_kernel = defaultdict(list)
            for kernel, sample in self._samples[-_MOST_SAMPLES:]:
                by_kernel[kernel].append(sample)
            self._ranker, self._fitted = self._prior.corrected(list(by_kernel.values())), len(self._samples)
        return self._ranker.scores(np.array(features, np.float64))
