"""MiniLM compiled once for all sizes: whether it is right, and what it loses to a compile for each size."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import einfuse
from benchmarks import race
from benchmarks.engines import Feeds, Job, checked_error, ort_session
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, milliseconds, percent

LENGTHS = (16, 77, 128, 384)
# Batch and length: the ends of both ranges, primes, and the neighbours of vector widths.
_CHECKED = (
    *((1, 1), (8, 1), (2, 2), (3, 7), (5, 15), (4, 16), (7, 17), (6, 33)),
    *((8, 64), (1, 127), (3, 129), (2, 257), (1, 511), (8, 512)),
)


def run(report: Report, path: Path, lengths: Sequence[int], threads: int, turns: int) -> None:
    report.table("checks", [Column("batch x length", "name"), ERROR_COLUMN], _checks(path, threads))
    columns = [
        Column("length", "length"),
        Column("symbolic, ms", "symbolic_seconds", milliseconds),
        Column("pinned, ms", "pinned_seconds", milliseconds),
        Column("of pinned speed", "share", percent, is_summarised=True),
    ]
    report.table("symbolic", columns, (_row(path, length, threads, turns) for length in lengths))


def _feeds(batch: int, length: int) -> Feeds:
    rng = np.random.default_rng(0)
    mask = np.arange(length) <= rng.integers(length // 2, length, (batch, 1))
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _checks(path: Path, threads: int) -> Iterator[Row]:
    module, session = einfuse.compile(path, threads=threads), ort_session(Job(path, {}, threads))
    for batch, length in _CHECKED:
        feeds = _feeds(batch, length)
        error = checked_error(list(module.run(feeds).values()), session.run(None, feeds))
        yield {"name": f"{batch} x {length}", "error": error}


def _row(path: Path, length: int, threads: int, turns: int) -> Row:
    job = Job(path, _feeds(1, length), threads)
    contestants = {name: race.engine(name, job) for name in ("einfuse_symbolic", "einfuse")}
    symbolic, pinned = race.race(f"length {length}", contestants, turns).values()
    return {
        "length": length,
        "symbolic_seconds": symbolic.seconds,
        "pinned_seconds": pinned.seconds,
        "share": symbolic.speedup_over(pinned),
    }
