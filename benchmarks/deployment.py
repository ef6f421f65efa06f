"""Deployed models: a saved module from the start of its process, and an export to C against Python."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import einfuse
from benchmarks import scratch
from benchmarks.engines import Feeds, Job, checked_error, ort
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, decimal, megabytes, milliseconds, ratio
from einfuse._runtime.sizing import bind_sizes

LENGTHS = (32, 128)
_TURN_SECONDS = 0.3
_STARTS = 5
_FLEET = ["cpu:x86-64-v3", "cpu", "cpu:neoverse-v1"]
_FIRST_RESULT = """
import sys, time, numpy, einfuse
einfuse.load(sys.argv[1]).run(dict(numpy.load(sys.argv[2])))
print(time.monotonic())
"""


def saved(report: Report, paths: Sequence[Path], threads: int, turns: int) -> None:
    columns = [
        Column("model", "name"),
        Column("file, MB", "bytes", megabytes),
        Column("first result, s", "first_result_seconds", decimal),
        Column("compiled, ms", "ours_seconds", milliseconds),
        Column("loaded, ms", "theirs_seconds", milliseconds),
        Column("loaded / compiled", "ratio", ratio),
    ]
    report.table("saved", columns, (_saved_row(Job.saved(path, threads), turns) for path in paths))


def _saved_row(job: Job, turns: int) -> Row:
    """The first result is timed from before its process is started, with the file in the page cache."""
    module = einfuse.compile(job.path, job.shapes, threads=job.threads)
    with scratch.folder() as folder:
        module.save(file := folder / "model.efm")
        loaded, starts = einfuse.load(file), []
        checked_error(list(loaded.run(job.feeds).values()), list(module.run(job.feeds).values()))
        for _ in range(_STARTS):
            start = time.monotonic()
            command = [sys.executable, "-c", _FIRST_RESULT, str(file), str(job.path.with_suffix(".npz"))]
            starts.append(float(subprocess.check_output(command)) - start)
        row = {"name": job.path.stem, "bytes": file.stat().st_size, "first_result_seconds": statistics.median(starts)}
        return row | _in_turns(module, job.feeds, lambda runs: _mean_seconds(loaded, job.feeds, runs), turns)


def fleet(report: Report, paths: Sequence[Path], threads: int, turns: int) -> None:
    columns = [
        Column("model", "name"),
        Column("file, MB", "bytes", megabytes),
        Column("three targets / one", "growth", ratio),
        Column("load, ms", "load_seconds", milliseconds),
        Column("native, ms", "ours_seconds", milliseconds),
        Column("time / native", "ratio", ratio),
    ]
    report.table("fleet", columns, (_fleet_row(Job.saved(path, threads), turns) for path in paths))


def _fleet_row(job: Job, turns: int) -> Row:
    native = einfuse.compile(job.path, threads=job.threads)
    with scratch.folder() as folder:
        native.save(one := folder / "one.efm")
        einfuse.compile(job.path, target=_FLEET, threads=job.threads).save(three := folder / "three.efm")
        start, loaded = time.perf_counter(), einfuse.load(three)
        row = {"name": job.path.stem, "load_seconds": time.perf_counter() - start, "bytes": three.stat().st_size}
        checked_error(list(loaded.run(job.feeds).values()), list(native.run(job.feeds).values()))
        row |= {"growth": three.stat().st_size / one.stat().st_size}
        return row | _in_turns(native, job.feeds, lambda runs: _mean_seconds(loaded, job.feeds, runs), turns)


def exported(report: Report, path: Path, lengths: Sequence[int], threads: int, turns: int) -> None:
    columns = [
        Column("length", "name"),
        Column("Python, ms", "ours_seconds", milliseconds),
        Column("C, ms", "theirs_seconds", milliseconds),
        Column("C / Python", "ratio", ratio),
        ERROR_COLUMN,
    ]
    report.table("exported", columns, _exported_rows(Job.saved(path, threads), lengths, turns))


def _exported_rows(job: Job, lengths: Sequence[int], turns: int) -> Iterator[Row]:
    """One export, with symbolic sizes, serves every length. The C program is its own `example.c`."""
    module = einfuse.compile(job.path, threads=job.threads)
    ports = module._compiled().program.feeds
    with scratch.folder() as folder:
        options = ["--output", str(folder), "--threads", str(job.threads)]
        subprocess.check_output([sys.executable, "-m", "einfuse", "export", str(job.path), *options])
        subprocess.check_call(["cc", "-O2", "example.c", "model.o", "-lm", "-pthread", "-o", "example"], cwd=folder)
        for length in lengths:
            feeds = {port.name: np.resize(job.feeds[port.name], (1, length)) for port in ports}
            for number, array in enumerate(feeds.values()):
                array.tofile(folder / f"input{number}.bin")
            sizes = list(map(str, bind_sizes(ports, [array.shape for array in feeds.values()]).values()))

            def in_c(runs: int, sizes: list[str] = sizes) -> float:
                printed = subprocess.check_output(["./example", "-d", ".", "-r", str(runs), *sizes], cwd=folder)
                return float(printed.splitlines()[-1].split()[0]) / 1e3

            row, wanted = _in_turns(module, feeds, in_c, turns), ort(Job(job.path, feeds, job.threads))()
            got = [np.fromfile(folder / f"output{k}.bin", x.dtype).reshape(x.shape) for k, x in enumerate(wanted)]
            yield row | {"name": str(length), "error": checked_error(got, wanted)}


def _in_turns(module: einfuse.Module, feeds: Feeds, rival: Callable[[int], float], turns: int) -> Row:
    """`rival` gives the mean time of so many runs."""
    runs = max(1, round(_TURN_SECONDS / _mean_seconds(module, feeds, 3)))
    pairs = [(_mean_seconds(module, feeds, runs), rival(runs)) for _ in range(turns)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    return {"ours_seconds": ours, "theirs_seconds": theirs, "ratio": statistics.median(b / a for a, b in pairs)}


def _mean_seconds(module: einfuse.Module, feeds: Feeds, runs: int) -> float:
    module.run(feeds)
    start = time.perf_counter()
    for _ in range(runs):
        module.run(feeds)
    return (time.perf_counter() - start) / runs
