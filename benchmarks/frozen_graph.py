"""A frozen TensorFlow graph, against the same model as an ONNX file."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks import race
from benchmarks.engines import Job
from benchmarks.report import ERROR_COLUMN, Column, Report, milliseconds, ratio


def run(report: Report, graph: Path, threads: int, turns: int) -> None:
    model, arrays = graph.with_suffix(".onnx"), np.load(graph.with_suffix(".npz"))
    names = [value.name for value in onnx.load(model).graph.input]
    job = Job(model, {name: arrays[name.removesuffix(":0")] for name in names}, threads)
    contestants = {name: race.engine(name, job) for name in ("einfuse_tensorflow", "einfuse")}
    frozen, converted = race.race(graph.stem, contestants, turns).values()
    columns = [
        Column("model", "name"),
        Column("frozen graph, ms", "tensorflow_seconds", milliseconds),
        Column("ONNX file, ms", "onnx_seconds", milliseconds),
        Column("vs ONNX file", "speedup", ratio, is_summarised=True),
        ERROR_COLUMN,
    ]
    row = {"name": graph.stem, "tensorflow_seconds": frozen.seconds, "onnx_seconds": converted.seconds}
    report.table("tensorflow", columns, [row | {"speedup": frozen.speedup_over(converted), "error": frozen.error}])
