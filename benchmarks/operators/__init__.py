"""The operator table of the Ansor paper, by default and tuned, against PyTorch and TVM's MetaSchedule."""

import functools
import importlib
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import einfuse
from benchmarks import race
from benchmarks.engines import checked_error
from benchmarks.operators.table import OPERATORS
from benchmarks.report import Column, Report, Row, milliseconds, ratio
from einfuse._schedule.records import read_records


def _metaschedule() -> Any:
    """If it can import PyTorch, TVM compiles an extension for minutes."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm_ffi")
    finally:
        del sys.modules["torch"]
    return importlib.import_module("benchmarks.operators.metaschedule")


def tune(name: str, folder: Path, seconds: float, threads: int, with_tvm: bool) -> None:
    """What `folder` already holds is not tuned again."""
    if not (records := folder / f"{name}.jsonl").exists():
        start, result = time.monotonic(), einfuse.tune(OPERATORS[name].program(), seconds, records, threads=threads)
        kept = f"{result.tuned_kernels} schedules and {result.changed_decisions} decisions"
        print(f"{name}: {result.trials} trials in {time.monotonic() - start:.0f} s kept {kept}", flush=True)
    if with_tvm:
        _metaschedule().tune(OPERATORS[name], folder, seconds, threads)


def _contestant(engine: str, name: str, folder: Path, threads: int) -> tuple[race.Turn, float]:
    operator = OPERATORS[name]
    run: Callable[[], Any]
    if engine == "torch":
        run = operator.in_torch(threads)
        np.save(folder / f"{name}.npy", run())
    elif engine == "tvm":
        run = _metaschedule().best(operator, folder, threads)
    else:
        records = folder / f"{name}.jsonl" if engine == "tuned" else None
        module = einfuse.compile(operator.program(), threads=threads, records=records)
        run = functools.partial(module, *operator.arrays[: 1 if operator.has_constant_weights else None])
    return race.turn_of(run), checked_error([np.from_dlpack(run())], [np.load(folder / f"{name}.npy")])


def run(report: Report, names: Sequence[str], folder: Path, threads: int, turns: int, with_tvm: bool) -> None:
    def row(name: str) -> Row:
        engines = ["torch", "default", "tuned", *["tvm"] * with_tvm]  # PyTorch is the judge, so it starts first
        results = race.race(name, {x: functools.partial(_contestant, x, name, folder, threads) for x in engines}, turns)
        found: Row = {x: results[x].speedup_over(results["torch"]) for x in engines[1:]}
        found["trials"] = sum(record.kind == "trial" for record in read_records(folder / f"{name}.jsonl"))
        if with_tvm:
            found["over_tvm"] = results["tuned"].speedup_over(results["tvm"])
            found["tvm_trials"] = _metaschedule().trials(OPERATORS[name], folder)
        return found | {"name": name, "torch": results["torch"].seconds}

    columns = [Column("vs PyTorch", "name"), Column("PyTorch, ms", "torch", milliseconds)]
    columns += [
        Column("default", "default", ratio, True),
        Column("tuned", "tuned", ratio, True),
        Column("trials", "trials"),
    ]
    if with_tvm:
        columns += [Column("MetaSchedule", "tvm", ratio, True), Column("its trials", "tvm_trials")]
        columns += [Column("tuned vs MetaSchedule", "over_tvm", ratio, True)]
    report.table("operators", columns, map(row, names))
