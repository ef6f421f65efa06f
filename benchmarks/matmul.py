"""Warm matrix products with constant weights, against the FMA peak and the peers."""

from collections.abc import Sequence

from benchmarks import graphs, race, scratch
from benchmarks.engines import Job
from benchmarks.report import RACE_COLUMNS, Column, Report, Row, percent

# Rows x depth x columns.
SHAPES = (
    *("128x384x384", "128x384x1536", "128x1536x384", "128x768x768"),
    *("197x768x3072", "512x512x512", "1500x384x384", "1024x1024x1024"),
)


def run(report: Report, shapes: Sequence[str], threads: int, turns: int) -> None:
    columns = [
        Column("M x K x N", "name"),
        *RACE_COLUMNS,
        Column("peak, GFLOP/s", "peak", lambda rate: f"{rate / 1e9:.0f}"),
        Column("of FMA peak", "share", percent, is_summarised=True),
    ]
    report.table("matmul", columns, (_row(shape, threads, turns) for shape in shapes))


def _row(shape: str, threads: int, turns: int) -> Row:
    m, k, n = map(int, shape.split("x"))
    text, flops = f"(float[{m},{k}] x) => (float[{m},{n}] y) {{ y = MatMul(x, w) }}", 2 * m * k * n
    with scratch.folder() as folder:
        path = graphs.save(folder / f"{shape}.onnx", text, {"w": graphs.normal(k, n, seed=1)})
        figures = race.against_peers(
            Job(path, {"x": graphs.normal(m, k)}, threads), turns, race.fma_peak(flops, threads)
        )
    at_peak = figures["yardstick_seconds"]
    return {"name": shape, "peak": at_peak and flops / at_peak} | figures
