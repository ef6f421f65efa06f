"""Plain NumPy functions under `einfuse.jit`, against NumPy itself and `jax.jit`."""

import functools
import importlib
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import einfuse
from benchmarks import race
from benchmarks.engines import checked_error
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, milliseconds, ratio

Function = Callable[..., Any]
CASES: dict[str, tuple[Function, tuple[tuple[int, ...], ...], type]] = {}


def case(*shapes: tuple[int, ...], dtype: type = np.float32) -> Callable[[Function], Function]:
    return lambda function: CASES.setdefault(function.__name__, (function, shapes, dtype))[0]


@case((256, 64), (20000, 64))
def nearest_ten(x: Any, points: Any) -> Any:
    distances = (x**2).sum(1)[:, None] - 2 * x @ points.T + (points**2).sum(1)
    return np.sort(distances, axis=1)[:, :10]


@case((1024, 1024), dtype=np.float64)
def heat_step(u: Any) -> Any:
    new = u.copy()
    new[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return new


@case((1 << 20,), (1 << 20,), dtype=np.float64)
def great_circle(latitude: Any, longitude: Any) -> Any:
    a = np.sin((latitude - 0.7) / 2) ** 2 + np.abs(np.cos(latitude)) * 0.76 * np.sin(longitude / 2) ** 2
    return 12742 * np.arctan2(np.sqrt(a), np.sqrt(np.clip(1 - a, 1e-3, None)))


@case((512, 2520), dtype=np.float64)
def worst_drawdown(returns: Any) -> Any:
    wealth = np.exp(np.cumsum(returns * 0.01, axis=1))
    return (1 - wealth / np.maximum.accumulate(wealth, axis=1)).max(axis=1)


@case((256, 4096), (2049, 80))
def log_filter_bank(frames: Any, filters: Any) -> Any:
    power = np.abs(np.fft.rfft(frames * np.hanning(4096).astype(np.float32))) ** 2
    return np.log10(power @ np.abs(filters) + 1e-6)


@case((24, 24, 24, 24), (24, 24), dtype=np.float64)
def change_of_basis(g: Any, c: Any) -> Any:
    return np.einsum("ijkl,ip,jq,kr,ls->pqrs", g, c, c, c, c, optimize=True)


@case((20000, 64))
def clipped_scores(x: Any) -> Any:
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    return np.where(np.abs(z) > 3, 0, z)


@case((20000, 32), (64, 32))
def kmeans_step(x: Any, centres: Any) -> Any:
    nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
    members = (nearest == np.arange(len(centres))[:, None]).astype(x.dtype)
    return members @ x / np.maximum(members.sum(1, keepdims=True), 1)


def _heat_step_in_jax(u: Any) -> Any:
    return u.at[1:-1, 1:-1].add(0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]))


def _in_jax(function: Function, arrays: Sequence[Any]) -> Callable[[], Any]:
    """With `jax.numpy` for `np`, and with its arguments already on the device."""
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    code = (_heat_step_in_jax if function is heat_step else function).__code__
    compiled, placed = jax.jit(types.FunctionType(code, {"np": jax.numpy})), jax.device_put(arrays)
    return lambda: compiled(*placed).block_until_ready()


def _contestant(engine: str, name: str, threads: int) -> tuple[race.Turn, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # JAX has no other limit on its threads
    (function, shapes, dtype), rng = CASES[name], np.random.default_rng(0)
    arrays: list[Any] = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    own = einfuse.jit(function, threads=threads) if engine == "einfuse" else function
    run = _in_jax(function, arrays) if engine == "jax" else functools.partial(own, *arrays)
    return race.turn_of(run), checked_error([np.asarray(run())], [function(*arrays)])


def run(report: Report, names: Sequence[str], threads: int, turns: int) -> None:
    def row(name: str) -> Row:
        contestants = {x: functools.partial(_contestant, x, name, threads) for x in ("einfuse", "numpy", "jax")}
        results = race.race(name, contestants, turns)
        ours = results["einfuse"]
        ratios = {f"over_{peer}": ours.speedup_over(results[peer]) for peer in ("numpy", "jax")}
        return {"name": name, "error": ours.error} | {x: result.seconds for x, result in results.items()} | ratios

    peers = {"numpy": "NumPy", "jax": "jax.jit"}
    columns = [Column("function", "name"), Column("einfuse, ms", "einfuse", milliseconds)]
    columns += [Column(f"{title}, ms", peer, milliseconds) for peer, title in peers.items()]
    columns += [Column(f"vs {title}", f"over_{peer}", ratio, True) for peer, title in peers.items()]
    report.table("numpy", [*columns, ERROR_COLUMN], map(row, names))
