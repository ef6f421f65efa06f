"""Learns to rank the schedules of a kernel by speed, from the trials of all kernels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEWEST_SAMPLES = 24
_MOST_SAMPLES = 3000
_LARGEST_GROUP = 128  # the cost of a fit grows with the square of a group
_GROWTH_TO_REFIT = 1.15
_GRADES_A_HALVING = 16
_WORST_GRADE = 63
_TREES = 80
_PARAMETERS = {
    "objective": "lambdarank",
    "label_gain": list(range(_WORST_GRADE + 1)),
    "lambdarank_truncation_level": _LARGEST_GROUP,
    "learning_rate": 0.2,
    "num_leaves": 15,
    "min_data_in_leaf": 4,
    "min_data_in_bin": 1,
    "max_bin": 63,
    "feature_fraction": 0.6,
    "lambda_l2": 0.1,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


class CostModel:
    """Gradient-boosted trees that correct the estimate in the first feature."""

    def __init__(self) -> None:
        self._samples: list[tuple[str, Sequence[float], float]] = []
        self._trees: Any = None
        self._fitted = 0

    @property
    def is_trained(self) -> bool:
        return self._trees is not None

    def add(self, kernel: str, features: Sequence[float], ratio: float) -> None:
        """`ratio` is a schedule's time over that of the kernel's default; a failure's is infinite."""
        self._samples.append((kernel, features, ratio))

    def scores(self, features: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        """Higher means faster. Only those of one kernel compare."""
        if len(self._samples) >= max(_FEWEST_SAMPLES, self._fitted * _GROWTH_TO_REFIT):
            self._fit()
        rows = np.array(features, np.float64)
        return -rows[:, 0] + (self._trees.predict(rows, num_threads=1) if self._trees else 0)

    def _fit(self) -> None:
        import lightgbm

        by_kernel = defaultdict(list)
        for kernel, features, ratio in self._samples[-_MOST_SAMPLES:]:
            by_kernel[kernel].append([np.log2(ratio), *features])
        groups = []
        for samples in map(np.array, by_kernel.values()):
            samples[:, 0] = np.nan_to_num(samples[:, 0])
            count = -(-len(samples) // _LARGEST_GROUP)
            groups += [samples[first::count] for first in range(count)]
        slower = np.concatenate([np.minimum(group[:, 0] - group[:, 0].min(), _WORST_GRADE) for group in groups])
        grades = _WORST_GRADE - np.minimum(slower * _GRADES_A_HALVING, _WORST_GRADE).round()
        rows = np.concatenate(groups)[:, 1:]
        data = lightgbm.Dataset(rows, grades, group=list(map(len, groups)), init_score=-rows[:, 0])
        self._trees, self._fitted = lightgbm.train(_PARAMETERS, data, _TREES), len(self._samples)
