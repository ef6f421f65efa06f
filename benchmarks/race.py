"""The method of every comparison.

A machine's speed drifts by tens of percent within seconds, so contestants take short turns, many times over, and are
compared turn by turn. Each has its own process, stopped while another runs, since spinning thread pools disturb one
another. An engine's outputs are checked against ONNX Runtime's first; one that fails or is wrong gets no time.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Literal

from benchmarks.engines import ENGINES, PEERS, Job, judged_error

Turn = Callable[[], float]  # the seconds that the work takes just now
# Gets ready, in its own process, and gives its turn, its error and perhaps the seconds of its first call.
Contestant = Callable[[], tuple[Turn, float] | tuple[Turn, float, float]]

TURN_SECONDS = 0.1


@dataclass
class Result:
    """The seconds in each turn, and the error against ONNX Runtime. A contestant that failed has neither."""

    turns: list[float] = field(default_factory=list)
    error: float | None = None
    first_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.turns) if self.turns else None

    def speedup_over(self, *others: "Result") -> float | None:
        """Over the fastest of those that did not fail."""
        ratios = [
            statistics.median(theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True))
            for other in others
            if self.turns and other.turns
        ]
        return min(ratios, default=None)


def engine(name: str, job: Job) -> Contestant:
    return functools.partial(_engine, name, job)


def fma_peak(flops: int, threads: int) -> Contestant:
    """Takes as long as that many operations do at the peak."""
    return functools.partial(_yardstick, flops, threads, "fma")


def plain_copy(size: int, threads: int) -> Contestant:
    """Reads and writes that many bytes in all."""
    return functools.partial(_yardstick, size, threads, "copy")


def plain_read(size: int, threads: int) -> Contestant:
    return functools.partial(_yardstick, size, threads, "read")


def _engine(name: str, job: Job) -> tuple[Turn, float]:
    run = ENGINES[name](job)
    return turn_of(run), judged_error(run(), job)


def turn_of(run: Callable[[], object]) -> Turn:
    def turn() -> float:
        run()  # wakes the pool and refills the caches
        times, deadline = list[float](), time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < deadline or not times:
            run()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return turn


def _yardstick(units: int, threads: int, work: Literal["fma", "copy", "read"]) -> tuple[Turn, float]:
    from einfuse._runtime import peaks

    memory = {"copy": peaks.copy_probe, "read": peaks.read_probe}
    probe = peaks.fma_probe(threads) if work == "fma" else memory[work](units, threads)
    # A median of short bursts, as the engines get a median of their runs.
    return lambda: units / statistics.median(probe.rate(TURN_SECONDS / 5) for _ in range(5)), 0.0


def _serve(label: str, contestant: Contestant, pipe: Connection) -> None:
    try:
        turn, *figures = contestant()
    except Exception as failure:
        sys.exit(f"{label} failed: {type(failure).__name__}: {' '.join(str(failure).split())[:300]}")
    pipe.send(figures)
    while pipe.recv():
        pipe.send(turn())


def race(title: str, contestants: Mapping[str, Contestant], turns: int) -> dict[str, Result]:
    context = multiprocessing.get_context("spawn")
    results, runners = {name: Result() for name in contestants}, {}
    with contextlib.ExitStack() as stack:
        for name, contestant in contestants.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(f"{name} on {title}", contestant, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            assert process.pid is not None
            with contextlib.suppress(EOFError):  # it failed, and has printed why
                results[name] = Result([], *ours.recv())
                os.kill(process.pid, signal.SIGSTOP)
                runners[name] = process.pid, ours
        for _ in range(turns):
            for name, (pid, pipe) in list(runners.items()):
                try:
                    os.kill(pid, signal.SIGCONT)
                    pipe.send(True)
                    results[name].turns.append(pipe.recv())
                    os.kill(pid, signal.SIGSTOP)
                except (EOFError, OSError):
                    print(f"{name} on {title} died during its turn", file=sys.stderr)
                    results[name] = Result()
                    del runners[name]
    return results


def against_peers(job: Job, turns: int, yardstick: Contestant, ours: str = "einfuse") -> dict[str, float | None]:
    """The figures of one race. `share` is the yardstick's time over einfuse's."""
    contestants = {"einfuse": engine(ours, job)} | {peer: engine(peer, job) for peer in PEERS}
    results = race(job.path.stem, contestants | {"yardstick": yardstick}, turns)
    return {f"{name}_seconds": result.seconds for name, result in results.items()} | {
        "speedup": results["einfuse"].speedup_over(*(results[peer] for peer in PEERS)),
        **{f"speedup_over_{peer}": results["einfuse"].speedup_over(results[peer]) for peer in PEERS},
        "share": results["einfuse"].speedup_over(results["yardstick"]),
        "error": results["einfuse"].error,
    }
