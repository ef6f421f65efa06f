"""Memory-bound graphs, each compiled once with symbolic shapes, against the peers and a plain copy."""

from collections.abc import Sequence

import onnx

from benchmarks import race, scratch
from benchmarks.engines import Job, ort
from benchmarks.fusion_cases import CASES
from benchmarks.report import ERROR_COLUMN, RACE_COLUMNS, Column, Report, Row, megabytes, milliseconds, percent


def run(report: Report, names: Sequence[str], threads: int, turns: int) -> None:
    columns = [
        Column("case", "name"),
        Column("MB", "bytes", megabytes),
        *RACE_COLUMNS,
        Column("copy, ms", "yardstick_seconds", milliseconds),
        Column("of a copy's speed", "share", percent, is_summarised=True),
        ERROR_COLUMN,
    ]
    report.table("fusion", columns, (_row(name, threads, turns) for name in names))


def _row(name: str, threads: int, turns: int) -> Row:
    """The copy moves as many bytes as the inputs and outputs hold, so a case that mostly reads can beat it."""
    case = CASES[name]
    with scratch.folder() as folder:
        job = Job(folder / f"{name}.onnx", case.feeds(case.bench), threads, has_second_judge=True)
        onnx.save(case.model, job.path)
        size = sum(array.nbytes for array in (*job.feeds.values(), *ort(job)()))
        figures = race.against_peers(job, turns, race.plain_copy(size, threads), "einfuse_symbolic")
    return {"name": name, "bytes": size} | figures
