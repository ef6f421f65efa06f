"""An encoder that is opened once, under requests of mixed lengths: in batches, and from concurrent callers."""

import functools
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import race
from benchmarks.dynamic_engines import open_model
from benchmarks.engines import PEERS, Feeds, checked_error
from benchmarks.report import ERROR_COLUMN, RACE_COLUMNS, Column, Report, Row, milliseconds

_BATCH, _LONGEST = 32, (19, 48, 77, 128)
_CALLERS, _REQUESTS = 4, 600


def run(report: Report, path: Path, threads: int, turns: int) -> None:
    names = {"einfuse": "einfuse", **PEERS}
    results = race.race("batches", {x: functools.partial(_engine, x, path, threads) for x in names}, turns)
    row = {f"{name}_seconds": result.seconds for name, result in results.items()} | {
        "name": f"{len(_LONGEST)} batches of {_BATCH}",
        "speedup": results["einfuse"].speedup_over(*(results[peer] for peer in PEERS)),
        "error": results["einfuse"].error,
    }
    report.table("batches", [Column("requests", "name"), *RACE_COLUMNS, ERROR_COLUMN], [row])
    columns = [
        Column(f"{_CALLERS} callers", "name"),
        *(Column(f"{x}, ms", x, milliseconds) for x in ("median", "99th percentile")),
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = ({"name": name} | pool.apply(_latencies, (key, path, threads)) for key, name in names.items())
        report.table("callers", [*columns, Column("requests a second", "rate", "{:.0f}".format)], rows)


def _request(rng: np.random.Generator, batch: int, longest: int) -> Feeds:
    mask = np.arange(longest) < np.append(rng.integers(4, longest + 1, batch - 1), longest)[:, None]
    ids = rng.integers(1000, 20000, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _engine(name: str, path: Path, threads: int) -> tuple[race.Turn, float]:
    model, judge, rng = open_model(name, path, threads), open_model("ort", path, threads), np.random.default_rng(0)
    batches = [_request(rng, _BATCH, longest) for longest in _LONGEST]
    error = max(checked_error(model(batch), judge(batch)) for batch in batches)

    def turn() -> float:
        model(batches[0])  # wakes the pool
        start = time.perf_counter()
        for batch in batches:
            model(batch)
        return time.perf_counter() - start

    return turn, error


def _latencies(name: str, path: Path, threads: int) -> Row:
    """Each caller sends one text at a time, of 4 to 128 tokens, as soon as it has its last answer."""
    model, rng = open_model(name, path, threads), np.random.default_rng(0)
    requests = [_request(rng, 1, int(length)) for length in rng.integers(4, 129, _REQUESTS)]

    def latency(request: Feeds) -> float:
        start = time.perf_counter()
        model(request)
        return time.perf_counter() - start

    with ThreadPoolExecutor(_CALLERS) as pool:
        list(pool.map(latency, requests[: 4 * _CALLERS]))
        start = time.perf_counter()
        median, tail = np.percentile(list(pool.map(latency, requests)), [50, 99])
    return {"median": median, "99th percentile": tail, "rate": _REQUESTS / (time.perf_counter() - start)}
