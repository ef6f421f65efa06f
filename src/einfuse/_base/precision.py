"""How much accuracy a user lets the contractions of a float32 program trade for speed."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError


class Precision(enum.IntEnum):
    """Each permits what those before it do. Tuning records store the values."""

    HIGHEST = 0
    HIGH = 1  # three products of bfloat16 parts
    MEDIUM = 2  # operands rounded to bfloat16

    def __str__(self) -> str:
        return self.name.lower()

    @staticmethod
    def of(name: object) -> "Precision":
        for precision in Precision:
            if name == str(precision):
                return precision
        raise InputError(f'precision must be "highest", "high" or "medium", not {name!r}')


def error_between(outputs: Sequence[Array], exact: Sequence[Array]) -> float:
    """The largest difference in any output, as a share of that output's largest finite value."""
    worst = 0.0
    for actual, expected in ((x.astype(np.float64), y.astype(np.float64)) for x, y in zip(outputs, exact, strict=True)):
        finite = np.isfinite(expected)
        if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        if difference := np.abs(actual[finite] - expected[finite]).max(initial=0):
            largest = np.abs(expected[finite]).max()
            worst = max(worst, float(difference / largest) if largest and math.isfinite(difference) else math.inf)
    return worst
