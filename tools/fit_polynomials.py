"""Prints `einfuse/_lower/maths/coefficients.py`. It needs mpmath.

The functions that models use most have minimax fits, by iteratively reweighted least squares. The others have the
shortest Chebyshev fit that is within a bound.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import mpmath as mp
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


def show(name: str, coefficients: Iterable[Any], kind: type = np.float32) -> None:
    numbers = ", ".join(str(kind(float(c))) for c in coefficients)
    if len(line := f"{name} = ({numbers})") > 120:
        lines = textwrap.wrap(numbers + ",", 120, initial_indent="    ", subsequent_indent="    ")
        line = "\n".join([f"{name} = (", *lines, ")  # fmt: skip"])
    print(line)


def chebyshev(name: str, function: Callable[[Any], Any], low: Any, high: Any, bound: float, kind: type = float) -> None:
    for length in itertools.count(2):
        coefficients, error = mp.chebyfit(function, [low, high], length, error=True)
        if error < bound:
            break
    show(name, coefficients[::-1], kind)


def odd(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The `P` of `function(x) = x + x**3 * P(x**2)`."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def parts_of_pi(name: str, count: int, bits: int) -> None:
    parts = []
    for _ in range(count - 1):
        with mp.workprec(300):
            rest = mp.pi - mp.fsum(parts)
        with mp.workprec(bits):
            parts.append(+rest)
    show(name, [*parts, mp.pi - mp.fsum(parts)], float)


def chebyshev_fits() -> None:
    mp.mp.prec, tiny, edge, widest = 300, mp.mpf(2) ** -60, math.log(2) / 2 + 1e-4, (3 - 2 * math.sqrt(2)) ** 2

    def expm1(r: Any) -> Any:
        return (mp.expm1(r) - r) / r**2 if abs(r) > tiny else mp.mpf(0.5)

    for bits, unit, kind in ((32, 2.0**-24, np.float32), (64, 2.0**-53, float)):
        chebyshev(f"EXPM1_{bits}", expm1, -edge, edge, unit / 2, kind)
        chebyshev(f"COS_{bits}", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, tiny, 0.62, unit / 2, kind)
        chebyshev(f"ATAN_{bits}", odd(mp.atan), tiny, 1, unit / 2, kind)
        chebyshev(f"ASIN_{bits}", odd(mp.asin), tiny, 0.25, unit, kind)
    chebyshev("SIN_64", odd(mp.sin), tiny, (math.pi / 2) ** 2 + 1e-6, 2.0**-57)
    chebyshev("POWER_32", expm1, -edge, edge, 2.0**-28)
    for bits, bound in ((32, 2.0**-32), (64, 2.0**-55)):
        chebyshev(f"ATANH_{bits}", lambda z: 2 * odd(mp.atanh)(z), tiny, widest, bound)
    chebyshev("ERF_64", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, tiny, 1, 2.0**-55)
    chebyshev("ERFC_64", lambda u: mp.erfc(x := 3 * (1 + u) / (1 - u)) * mp.exp(x * x), -0.5, 1 / 3, 2.0**-54)
    parts_of_pi("PI_32", 2, 26)
    parts_of_pi("PI_64", 4, 29)


def main() -> None:
    print('"""Written by `tools/fit_polynomials.py`. The lowest power comes first, and a suffix names the format."""\n')
    r = nodes(-math.log(2) / 2, math.log(2) / 2)
    show("EXP_32", fit(r, (np.expm1(r) - r) / r**2, r**2 / np.exp(r), 4)[0])
    f = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    show("LOG_32", fit(f, (np.log1p(f) - f) / f**2, np.abs(f**2 / np.log1p(f)), 7)[0])
    r = nodes(1e-3, math.pi / 2)
    show("SIN_32", fit(r**2, (np.sin(r) - r) / r**3, r**3 / np.sin(r), 3)[0])
    for name, function, limit, above, below in (
        ("TANH", np.tanh, 9.5, 4, 4),
        ("ERF", np.vectorize(math.erf), 4.2, 5, 5),
    ):
        x = nodes(1e-4, limit)
        # Overshooting by a few roundings at the limit makes the clamped result exactly 1 there.
        y = function(x) * (1 + 4e-7 * (x / limit) ** 8) / x
        p, q = fit(x**2, y, 1 / y, above, below)
        show(f"{name}_ABOVE_32", p)
        show(f"{name}_BELOW_32", q)
    chebyshev_fits()


if __name__ == "__main__":
    main()
