"""What it costs to get going: a cold compile, a start from the cache, and a call of a tiny kernel."""

import multiprocessing
import statistics
import timeit
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import einfuse
from benchmarks import graphs, scratch
from benchmarks.engines import Job, first_run, ort
from benchmarks.report import Column, Report, Row, decimal, megabytes

_CALLS = 2000


def run(report: Report, paths: Sequence[Path], threads: int, turns: int) -> None:
    columns = [
        Column("model", "name"),
        Column("cold compile, s", "cold_open_seconds", decimal),
        Column("cached start, s", "einfuse_open_seconds", decimal),
        Column("first run, s", "einfuse_first_run_seconds", decimal),
        Column("ORT open, s", "ort_open_seconds", decimal),
        Column("ORT first run, s", "ort_first_run_seconds", decimal),
        Column("cached peak, MB", "einfuse_peak_bytes", megabytes),
        Column("ORT peak, MB", "ort_peak_bytes", megabytes),
    ]
    report.table("startup", columns, (_row(path, threads, turns) for path in paths))
    columns = [Column("tiny kernel", "name"), Column("a call, us", "seconds", lambda seconds: decimal(seconds * 1e6))]
    report.table("calls", columns, _calls(threads))


def _row(path: Path, threads: int, turns: int) -> Row:
    """Times include importing the engine."""
    with scratch.empty_cache():
        trials = {"cold": [_in_fresh_process("einfuse", path, threads)], "einfuse": [], "ort": []}
        for engine in ("einfuse", "ort") * turns:
            trials[engine].append(_in_fresh_process(engine, path, threads))
    return {"name": path.stem} | {
        f"{name}_{key}": statistics.median(trial[key] for trial in found)
        for name, found in trials.items()
        for key in found[0]
    }


def _in_fresh_process(engine: str, path: Path, threads: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(first_run, engine, path, threads).result()


def _calls(threads: int) -> Iterator[Row]:
    x = graphs.normal(16)
    with scratch.folder() as folder:
        path = graphs.save(folder / "tiny.onnx", "(float[16] x) => (float[16] y) { y = Add(x, x) }", {})
        module, job = einfuse.compile(path, threads=threads), Job(path, {"x": x}, threads)
        calls = {
            "module(x)": lambda: module(x),
            "module.run(feeds)": lambda: module.run(job.feeds),
            "ONNX Runtime": ort(job),
        }
    for name, call in calls.items():
        yield {"name": name, "seconds": statistics.median(timeit.repeat(call, number=_CALLS, repeat=9)) / _CALLS}
