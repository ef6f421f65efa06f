"""Jobs that lean on the driver: loops that grow, sizes from data, and the fixed cost of a call."""

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import einfuse
from benchmarks import graphs, race, scratch
from benchmarks.engines import Feeds, Job
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, milliseconds, ratio

Case = tuple[str, Feeds]  # the text of a graph, and its feeds
_TOKENS = 50


def growing_loop(trips: int) -> Case:
    graph = """(float[1,16] x, int64 trips) => (float[?,16] y) {
        y = Loop(trips, , x) <body = step (int64 i, bool c, float[?,16] s) => (bool d, float[?,16] t) {
            d = Identity(c) count = Cast<to=1>(i) new = Mul(x, count) t = Concat<axis=0>(s, new) }> }"""
    return graph, {"x": graphs.normal(1, 16), "trips": np.array(trips)}


def suppression(boxes: int, is_sparse: bool = False) -> Case:
    """Uniform scores in 80 classes; or, as a detector gives them, a few good ones in five."""
    rng = np.random.default_rng(0)
    corners = rng.random((1, boxes, 2), np.float32) * 600
    scores = rng.random((1, 80, boxes), np.float32)
    if is_sparse:
        scores *= np.where((np.arange(80) < 5)[:, None] & (rng.random((80, boxes)) < 0.01), 1, 0.1).astype(np.float32)
    graph = """(float[1,n,4] boxes, float[1,80,n] scores) => (int64[?,3] y)
        <int64 most = {100}, float overlap = {0.5}, float least = {0.25}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    sides = 10 + 100 * rng.random((1, boxes, 2), np.float32)
    return graph, {"boxes": np.concatenate([corners, corners + sides], -1), "scores": scores}


def top_five(length: int, kind: str) -> Case:
    graph = f"({kind}[n] x) => ({kind}[5] y, int64[5] i) <int64[1] k = {{5}}> {{ y, i = TopK(x, k) }}"
    return graph, {"x": (np.random.default_rng(0).standard_normal(length) * 1e9).astype(kind)}


CASES: dict[str, tuple[Callable[[int], Case], int]] = {
    "Loop that appends, trips": (growing_loop, 10_000),
    "NonMaxSuppression, boxes": (suppression, 8400),
    "the same with few good boxes": (lambda n: suppression(n, is_sparse=True), 8400),
    "top 5 of float64": (lambda n: top_five(n, "double"), 4_000_000),
    "top 5 of int64": (lambda n: top_five(n, "int64"), 4_000_000),
}


def run(report: Report, decoder: Path | None, threads: int, turns: int) -> None:
    columns = [
        Column("job", "name"),
        Column("einfuse, ms", "ours", milliseconds),
        Column("ONNX Runtime, ms", "theirs", milliseconds),
        Column("speed-up", "speedup", ratio),
        Column("time at ten times the size", "growth", ratio),
    ]
    report.table("driver", [*columns, ERROR_COLUMN], _races(threads, turns))
    report.table(
        "calls",
        [Column("call", "name"), Column("microseconds", "seconds", lambda x: f"{1e6 * x:.1f}")],
        _calls(decoder, threads),
    )


def _races(threads: int, turns: int) -> Iterator[Row]:
    for name, (make, size) in CASES.items():
        with scratch.folder() as folder:
            (graph, feeds), larger = make(size), make(10 * size)[1]
            path = graphs.save(folder / "job.onnx", graph, {})
            module = einfuse.compile(path, threads=threads)
            growth = _seconds(module, larger, 5) / _seconds(module, feeds, 5)
            job = Job(path, feeds, threads)
            results = race.race(name, {engine: race.engine(engine, job) for engine in ("einfuse", "ort")}, turns)
            ours, theirs = results["einfuse"], results["ort"]
            times = {"ours": ours.seconds, "theirs": theirs.seconds, "speedup": ours.speedup_over(theirs)}
            yield {"name": f"{name}: {size:,}", "growth": growth, "error": ours.error} | times


def _seconds(module: einfuse.Module, feeds: Feeds, runs: int) -> float:
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        module.run(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _calls(decoder: Path | None, threads: int) -> Iterator[Row]:
    tiny = einfuse.compile(einfuse.ops.input("x", ["n"]) * 2, threads=threads)
    yield {"name": "a tiny kernel", "seconds": _seconds(tiny, {"x": graphs.normal(4)}, 10_000)}
    if decoder:
        yield {
            "name": f"{decoder.stem}: a new shape, over a repeated one",
            "seconds": new_shape_seconds(decoder, threads),
        }


def new_shape_seconds(decoder: Path, threads: int) -> float:
    """Kernels vary by more than this, so the timed calls are cancelled: they do all but run kernels.

    Each follows a real token, and so finds the caches as cold as a token would.
    """
    sample, stop = Job.saved(decoder, threads).feeds, ctypes.c_int64(1)
    state = {name: name.replace("past", "present") for name in sample if name.startswith("past")}
    module, extra = einfuse.compile(decoder, threads=threads, state=state), []

    def feeds_after(outputs: Feeds) -> Feeds:
        return {"input_ids": outputs["logits"].argmax(-1)[:, None]} | {x: outputs[y] for x, y in state.items()}

    def cancelled(feeds: Feeds) -> float:
        start = time.perf_counter()
        with contextlib.suppress(einfuse.Error):
            module._run(feeds, cancel=stop)
        return time.perf_counter() - start

    feeds = feeds_after(module.run(sample))
    for _ in range(_TOKENS):
        twins = [{name: x.copy() for name, x in feeds.items()} for _ in range(2)]
        following = feeds_after(module.run(twins[0]))
        repeated = cancelled(twins[1])
        longer = {name: x.copy() for name, x in following.items()}
        module.run(twins[0])
        extra.append(cancelled(longer) - repeated)
        feeds = following
    return statistics.median(extra)
