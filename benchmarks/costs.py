"""The cost model's cycles for each launch of a model, against the time that a profile measures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.report import Column, Report, Row, decimal, milliseconds, percent
from einfuse._cli.profile import measure
from einfuse._cli.subject import prepare
from einfuse._runtime import peaks

_SECONDS = 0.5
_COLUMNS = (
    Column("model", "model"),
    Column("launches", "launches"),
    Column("predicted, ms", "predicted_seconds", milliseconds),
    Column("measured, ms", "measured_seconds", milliseconds),
    Column("measured over predicted", "ratio", decimal, is_summarised=True),
    Column("time predicted within 1.5x", "close", percent),
    Column("rank correlation", "correlation", decimal),
)


def run(report: Report, paths: Sequence[Path], threads: int) -> None:
    report.table("costs", _COLUMNS, (_row(path, threads) for path in paths))


def _row(path: Path, threads: int) -> Row:
    """Cycles become seconds by the rate at which the host does multiply-adds just then."""
    inputs = path.with_suffix(".npz")
    shapes = [f"{name}={'x'.join(map(str, array.shape))}" for name, array in np.load(inputs).items()]
    subject = prepare(str(path), inputs, shapes, "cpu", threads)
    kernels, target = measure(subject, _SECONDS)["kernels"], subject.settings.target
    cycles_a_second = peaks.fma_probe(threads).rate(_SECONDS / 10) / (2 * target.lanes * target.fma_rate)
    predicted = np.array([kernel["predicted_cycles"] for kernel in kernels]) / cycles_a_second
    measured = np.array([kernel["seconds"] for kernel in kernels])
    is_close = (measured < 1.5 * predicted) & (predicted < 1.5 * measured)
    return {
        "model": path.stem,
        "launches": len(kernels),
        "predicted_seconds": predicted.sum(),
        "measured_seconds": measured.sum(),
        "ratio": measured.sum() / predicted.sum(),
        "close": measured[is_close].sum() / measured.sum(),
        "correlation": np.corrcoef(predicted.argsort().argsort(), measured.argsort().argsort())[0, 1],
    }
