"""Checks that each library gives ONNX Runtime's results on einfuse, and races the calls that it made."""

import functools
import importlib
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import race
from benchmarks.engines import Array, Feeds, WrongOutput, checked_error
from benchmarks.libraries.trial import Trial
from benchmarks.report import Column, Report, Row, ratio

_FLOOR = 0.01  # of a magnitude: about 90 dB below a full-scale tone
_STRETCH = 0.03  # by which two lengths may differ
_SPREAD = 2  # how many times as far from ONNX Runtime as its own unoptimised run


def _trial(name: str, folder: Path, engine: str, is_kept: bool = True) -> Trial:
    """ONNX Runtime's results are kept from one time to the next, like the files that it exported."""
    if not ((path := folder / f"{name}.{engine}.pickle").exists() and is_kept):
        command = [sys.executable, "-m", "benchmarks.libraries.trial", name, str(folder), engine]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise WrongOutput(f"{name} failed on {engine}:\n{done.stderr[-3000:]}")
    return Trial(**pickle.loads(path.read_bytes()))


def _distance(a: Array, b: Array) -> float:
    """Between spectrograms: the mean, in decibels, after dynamic time warping, since durations are rounded."""
    if abs(len(a) - len(b)) > _STRETCH * len(b):
        return np.inf
    totals = np.append(0, np.full(len(b), np.inf))
    for frame in a:
        costs, earlier = np.abs(20 * np.log10((frame + _FLOOR) / (b + _FLOOR))).mean(1), totals
        totals = np.full(len(b) + 1, np.inf)
        for place, cost in enumerate(costs):
            totals[place + 1] = cost + np.min([earlier[place], earlier[place + 1], totals[place]])
    return float(totals[-1] / max(len(a), len(b)))


def _verdict(name: str, folder: Path) -> str:
    wanted, found = _trial(name, folder, "ort").results, _trial(name, folder, "einfuse", is_kept=False).results
    if "spectrogram" in wanted:
        # ONNX Runtime finds nothing to optimise in the quantised file, so the float file gives the yardstick.
        own = (_trial("kokoro", folder, engine).results["spectrogram"] for engine in ("unoptimised", "ort"))
        ours, theirs = _distance(found["spectrogram"], wanted["spectrogram"]), _distance(*own)
        text = f"spectrograms {ours:.1f} dB apart, and ONNX Runtime's own {theirs:.1f} dB"
        if not ours <= _SPREAD * theirs < np.inf:
            raise WrongOutput(text)
        return text
    numbers = [key for key, value in wanted.items() if value.dtype.kind == "f"]
    for key in wanted.keys() - numbers:
        if not np.array_equal(found[key], wanted[key]):
            raise WrongOutput(f"{key} is {found[key]}, not {wanted[key]}")
    return (
        f"within {checked_error(*([x[key] for key in numbers] for x in (found, wanted))):.0e}" if numbers else "equal"
    )


def check(names: Sequence[str], folder: Path) -> bool:
    is_right = True
    for name in names:
        try:
            print(f"{name}: {_verdict(name, folder)}", flush=True)
        except WrongOutput as error:
            print(f"{name} is WRONG: {error}", flush=True)
            is_right = False
    return is_right


def _session(engine: str, path: str, threads: int, feeds: Feeds) -> tuple[race.Turn, float]:
    runtime: Any = importlib.import_module(engine)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return race.turn_of(functools.partial(runtime.InferenceSession(path, options).run, None, feeds)), 0.0


def _races(name: str, folder: Path, threads: int, turns: int) -> Iterator[Row]:
    for (path, asked), calls in _trial(name, folder, "ort").calls.items():
        for feeds in calls:
            count = asked if asked > 0 else threads
            entries = {x: functools.partial(_session, x, path, count, feeds) for x in ("einfuse", "onnxruntime")}
            ours, theirs = race.race(name, entries, turns).values()
            shape = "x".join(map(str, next(iter(feeds.values())).shape))
            row = {"name": name, "model": Path(path).stem, "shape": shape, "threads": count}
            yield row | {"ours": ours.seconds, "theirs": theirs.seconds, "speedup": ours.speedup_over(theirs)}


def run(report: Report, names: Sequence[str], folder: Path, threads: int, turns: int) -> None:
    """A library that asks for a number of threads gets it."""
    columns = [Column("library", "name"), Column("model", "model"), Column("first input", "shape")]
    columns += [Column("threads", "threads", str)]
    columns += [
        Column(f"{x}, ms", key, lambda s: f"{1e3 * s:.4g}")
        for x, key in (("einfuse", "ours"), ("ONNX Runtime", "theirs"))
    ]
    columns += [Column("speed-up", "speedup", ratio, is_summarised=True)]
    report.table("libraries", columns, (row for name in names for row in _races(name, folder, threads, turns)))
