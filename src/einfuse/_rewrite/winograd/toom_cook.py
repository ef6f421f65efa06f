"""The transforms of Toom-Cook convolution, as matrices and as scalar expressions."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from einfuse._base.dtypes import Array
from einfuse._expr import build
from einfuse._expr.index import Axis
from einfuse._expr.scalar import Expr

# The finite points, by their number. With five, 5/8 and 3/2 give half the rounding error of the usual 1 and 2.
_POINTS = {2: (0, 1), 3: (0, 1, -1), 4: (0, 1, -1, 0.5), 5: (0, 0.625, -0.625, 1.5, -1.5)}
MOST_POINTS = 6  # with infinity; more would lose too much precision

Position = tuple[int, ...]


def matrices(size: int, taps: int) -> tuple[Array, Array, Array]:
    """`A'`, `G` and `B'`, which take products to outputs, weights to points and inputs to points."""
    return matrices_at(_POINTS[size + taps - 2], size, taps)


def matrices_at(finite: Sequence[float], size: int, taps: int) -> tuple[Array, Array, Array]:
    points = np.array(finite, np.float64)
    others = [polyfromroots(np.delete(points, place)) for place in range(len(points))]
    outputs = np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]).T
    scales = np.array([[polyval(point, other)] for point, other in zip(points, others, strict=True)])
    weights = np.vstack([np.vander(points, taps, increasing=True) / scales, np.eye(taps)[-1]])
    return outputs, weights, np.vstack([*(np.append(other, 0) for other in others), polyfromroots(points)])


def transformed(by: Sequence[Array], axes: Sequence[Axis], element: Callable[[Position], Expr]) -> Expr:
    """The element at `axes` once each has been multiplied by its matrix. Unrolling them shares the partial sums."""

    @functools.cache
    def value(rows: Position, columns: Position) -> Expr:
        if not rows:
            return element(columns)
        line = by[len(rows) - 1][rows[-1]]
        return _combination([(c, value(rows[:-1], (n, *columns))) for n, c in enumerate(line.tolist()) if c])

    def chosen(rows: Position) -> Expr:
        if len(rows) == len(axes):
            return value(rows, ())
        return build.switch(axes[len(rows)].index, [chosen((*rows, row)) for row in range(len(by[len(rows)]))])

    return chosen(())


def _combination(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """Terms of equal weight are summed first. The rows for opposite points then share those sums."""
    groups: dict[float, tuple[float, Expr]] = {}
    for weight, term in terms:
        first, total = groups.get(abs(weight), (weight, None))
        groups[abs(weight)] = (
            first,
            term if total is None else build.apply("add" if weight == first else "sub", total, term),
        )
    (weight, total), *rest = sorted(groups.values(), key=lambda group: group[0] != 1)
    total = build.apply("mul", total, weight)
    for weight, term in rest:
        name, weight = ("sub", 1) if weight == -1 else ("add", weight)
        total = build.apply(name, total, build.apply("mul", term, weight))
    return total
