"""Prints the coefficients in `einfuse/_lower/maths.py`: near-minimax fits by iteratively reweighted least squares."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]


def nodes(low: float, high: float) -> Floats:
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)


def fit(x: Floats, y: Floats, weight: Floats, above: int, below: int = 0) -> tuple[Floats, Floats]:
    """`P` and `Q` of these degrees, with `Q(0) = 1`, that minimise the largest `weight * |P / Q - y|`."""
    top, bottom = np.vander(x, above + 1, increasing=True), np.vander(x, below + 1, increasing=True)
    system = np.hstack([top, -y[:, None] * bottom[:, 1:]])
    scale = np.abs(system).max(axis=0)
    emphasis, denominator = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        rows = weight * np.sqrt(emphasis) / denominator
        solution = np.linalg.lstsq(system / scale * rows[:, None], y * rows)[0] / scale
        p, q = solution[: above + 1], np.concatenate([[1], solution[above + 1 :]])
        denominator = bottom @ q
        error = np.abs(top @ p / denominator - y) * weight
        emphasis = emphasis * error / (emphasis * error).sum() + 1e-15
    return p, q


def show(name: str, coefficients: Floats) -> None:
    print(f"_{name} = ({', '.join(str(np.float32(c)) for c in coefficients)})")


def main() -> None:
    r = nodes(-math.log(2) / 2, math.log(2) / 2)
    show("EXP", fit(r, (np.expm1(r) - r) / r**2, r**2 / np.exp(r), 4)[0])
    f = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    show("LOG", fit(f, (np.log1p(f) - f) / f**2, np.abs(f**2 / np.log1p(f)), 7)[0])
    r = nodes(1e-3, math.pi / 2)
    show("SIN", fit(r**2, (np.sin(r) - r) / r**3, r**3 / np.sin(r), 3)[0])
    for name, function, limit, above, below in (
        ("TANH", np.tanh, 9.5, 4, 4),
        ("ERF", np.vectorize(math.erf), 4.2, 5, 5),
    ):
        x = nodes(1e-4, limit)
        # Overshooting by a few roundings at the limit makes the clamped result exactly 1 there.
        y = function(x) * (1 + 4e-7 * (x / limit) ** 8) / x
        p, q = fit(x**2, y, 1 / y, above, below)
        show(f"{name}_ABOVE", p)
        show(f"{name}_BELOW", q)


if __name__ == "__main__":
    main()
