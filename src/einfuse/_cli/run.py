"""`einfuse run`."""

import statistics
from pathlib import Path

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._cli.bench import time_runs
from einfuse._cli.feeds import write_arrays
from einfuse._cli.subject import Report, Subject
from einfuse._cli.terminal import counted, duration, print_table
from einfuse._frontends.boundary import Boundary, Texts

_TIMED_SECONDS = 0.2


def measure(subject: Subject, output: Path | None) -> Report:
    executable = subject.executable
    results = _arrays(dict(zip(executable.result_names, executable.run(subject.arrays), strict=True)), subject.texts)
    if output:
        write_arrays(output, results)
    times = time_runs(subject, _TIMED_SECONDS)  # the first run also loaded the code and touched its memory
    outputs = {name: _summary(array) for name, array in results.items()}
    return {"outputs": outputs, "seconds": statistics.median(times), "runs": len(times)}


def _arrays(results: dict[str, Array], texts: Texts) -> dict[str, Array]:
    """As an .npz file can hold them. Maps of one set of keys are a matrix, and a sequence is `NAME.0`, `NAME.1`..."""
    boundary, arrays = Boundary(results), {}
    for name, value in boundary.decode(results, texts).items():
        if rows := boundary.values[name].get("rows"):
            arrays[name] = results[rows[0]]
        elif isinstance(value, list):
            arrays |= {f"{name}.{place}": item for place, item in enumerate(value)}
        elif value is not None:
            arrays[name] = value.astype(str) if value.dtype == object else value
    return arrays


def _summary(array: Array) -> Report:
    """The figures are over the finite elements, since JSON has no others."""
    if array.dtype.kind == "U":
        return {"dtype": "string", "shape": array.shape, "not_finite": 0} | dict.fromkeys(("min", "mean", "max"))
    finite = array[np.isfinite(array)]
    figures = [None] * 3
    if finite.size:
        figures = [finite.min().item(), (finite / np.float64(finite.size)).sum().item(), finite.max().item()]
    described = {"dtype": str(array.dtype), "shape": array.shape, "not_finite": array.size - finite.size}
    return described | dict(zip(("min", "mean", "max"), figures, strict=True))


def show(report: Report) -> None:
    rows = [
        [
            name,
            f"{summary['dtype']}{list(summary['shape'])}",
            *("-" if summary[figure] is None else f"{summary[figure]:.6g}" for figure in ("min", "mean", "max")),
            str(summary["not_finite"]),
        ]
        for name, summary in report["outputs"].items()
    ]
    print()
    print_table(["output", "type", ">min", ">mean", ">max", ">not finite"], rows)
    print(f"\nRan in {duration(report['seconds'])} (median of {counted(report['runs'], 'run')}).")
