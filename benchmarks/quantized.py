"""Quantised files, against the peers on the same file.

Engines round such a model differently, and one step of one activation spreads. So each is held to the float32 model.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import race
from benchmarks.engines import ENGINES, PEERS, Job, ort
from benchmarks.report import RACE_COLUMNS, Column, Report, Row

NAMES = ("minilm_int8", "resnet50_int8")
_SAMPLES = 8


def run(report: Report, paths: Sequence[Path], threads: int, turns: int) -> None:
    errors = [
        Column(f"{name}'s error", f"{key}_error", "{:.2%}".format)
        for key, name in {"einfuse": "einfuse", **PEERS}.items()
    ]
    rows = (_row(Job.saved(path, threads), turns) for path in paths)
    report.table("quantized", [Column("model", "name"), *RACE_COLUMNS, *errors], rows)


def _row(job: Job, turns: int) -> Row:
    results = race.race(
        job.path.stem, {name: functools.partial(_engine, name, job) for name in ("einfuse", *PEERS)}, turns
    )
    figures = {
        f"{name}_{key}": getattr(result, key) for name, result in results.items() for key in ("seconds", "error")
    }
    return {"name": job.path.stem, "speedup": results["einfuse"].speedup_over(*(results[x] for x in PEERS))} | figures


def _engine(name: str, job: Job) -> tuple[race.Turn, float]:
    """The error is the root mean square, relative to that of the float32 model's output, over shuffled inputs."""
    run, exact = ENGINES[name](job), ort(replace(job, path=job.path.with_stem(job.path.stem.removesuffix("_int8"))))
    rng, squares = np.random.default_rng(0), np.zeros(2)
    for _ in range(_SAMPLES):
        rng.shuffle(next(iter(job.feeds.values())).reshape(-1))
        got, wanted = run()[0], exact()[0]
        squares += np.square(got - wanted).sum(), np.square(wanted).sum()
    return race.turn_of(run), float(np.sqrt(squares[0] / squares[1]))
