"""One model under load: its throughput with too many threads and with many callers, and its memory over time."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import einfuse
from benchmarks import graphs, scratch
from benchmarks.engines import Job
from benchmarks.report import Column, Report, Row, decimal, megabytes, ratio

_SECONDS = 3
_PRODUCT = "(float[64,256] x) => (float[64,64] y) { y = MatMul(x, w) }"


def run(report: Report, path: Path, threads: int) -> None:
    columns = [Column("case", "name"), Column("runs a second", "rate", decimal), Column("of the first", "share", ratio)]
    report.table("throughput", columns, _throughput(Job.saved(path, threads)))
    columns = [Column("case", "name"), Column("resident before, MB", "before", megabytes)]
    report.table("memory", [*columns, Column("after, MB", "after", megabytes)], _memory(threads))


def _throughput(job: Job) -> Iterator[Row]:
    first = None
    for threads, callers in [(1, 1), (4, 1), (16, 1), (1, 2), (1, 8), (4, 8)]:
        module = einfuse.compile(job.path, job.shapes, threads=threads * job.threads)
        module.run(job.feeds)
        start = time.perf_counter()

        def call(_: int, module: einfuse.Module = module, start: float = start) -> int:
            runs = 0
            while time.perf_counter() < start + _SECONDS:
                module.run(job.feeds)
                runs += 1
            return runs

        with ThreadPoolExecutor(callers) as executor:
            rate = sum(executor.map(call, range(callers))) / (time.perf_counter() - start)
        first = first or rate
        yield {"name": f"{threads * job.threads} threads, {callers} calling", "rate": rate, "share": rate / first}


def _memory(threads: int) -> Iterator[Row]:
    x = graphs.normal(64, 256)

    def compiled(step: int) -> einfuse.Module:
        path = graphs.save(folder / "model.onnx", _PRODUCT, {"w": graphs.normal(256, 64, seed=step)})
        return einfuse.compile(path, threads=threads)

    with scratch.empty_cache(), scratch.folder() as folder:
        module = compiled(1)
        yield _growth("100,000 runs", lambda _: module(x), 100_000)
        yield _growth("1,000 compiles, dropped", lambda step: compiled(step)(x), 1000)


def _growth(name: str, work: Callable[[int], object], count: int) -> Row:
    for step in range(count, count + count // 20):
        work(step)
    before = _resident_bytes()
    for step in range(count):
        work(step)
    return {"name": name, "before": before, "after": _resident_bytes()}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
