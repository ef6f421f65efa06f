"""What tuning gains on whole models. The tuned and the default model then race afresh, each in its own process."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path

import einfuse
from benchmarks import race, scratch
from benchmarks.engines import Job
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, milliseconds, ratio


def run(report: Report, paths: Sequence[Path], seconds: float, threads: int, turns: int, keep: Path | None) -> None:
    columns = [Column("model", "name"), Column("took, s", "took", "{:.0f}".format), Column("trials", "trials")]
    columns += [Column("schedules kept", "schedules"), Column("decisions kept", "decisions")]
    columns += [Column("default, ms", "default", milliseconds), Column("tuned, ms", "tuned", milliseconds)]
    columns += [Column("speed-up", "speedup", ratio, is_summarised=True), ERROR_COLUMN]
    with scratch.folder() as folder:
        row = functools.partial(_row, seconds=seconds, turns=turns)
        jobs = (Job.saved(path, threads) for path in paths)
        report.table("tuning", columns, (row(job, (keep or folder) / f"{job.path.stem}.jsonl") for job in jobs))


def _row(job: Job, records: Path, seconds: float, turns: int) -> Row:
    start = time.monotonic()
    result = einfuse.tune(job.path, seconds, records, job.shapes, threads=job.threads, inputs=job.feeds)
    row = {"name": job.path.stem, "took": time.monotonic() - start, "trials": result.trials}
    row |= {"schedules": result.tuned_kernels, "decisions": result.changed_decisions}
    tuned_job = Job(job.path, job.feeds, job.threads, records)
    contestants = {"default": race.engine("einfuse", job), "tuned": race.engine("einfuse", tuned_job)}
    default, tuned = race.race(job.path.stem, contestants, turns).values()
    row |= {"default": default.seconds, "tuned": tuned.seconds, "error": tuned.error}
    return row | {"speedup": tuned.speedup_over(default)}
