"""`einfuse bench`. A machine's speed drifts, so the model and the yardsticks take turns."""

import functools
import statistics
import time
from dataclasses import replace

from einfuse._api.compile import compile_module
from einfuse._base.precision import Precision, error_between
from einfuse._build.tuning import Tuning
from einfuse._cli.subject import Report, Subject
from einfuse._cli.terminal import amount, counted, duration
from einfuse._runtime.peaks import fma_probe

TURNS = 7


def time_runs(subject: Subject, seconds: float) -> list[float]:
    """The time of each of as many runs as fit, and at least one."""
    run = functools.partial(subject.module, *subject.arrays)
    times, deadline = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def measure(subject: Subject, seconds: float) -> Report:
    probe, times, peaks = None if subject.is_on_gpu else fma_probe(subject.settings.threads), list[float](), []
    for _ in range(TURNS):
        subject.executable.run(subject.arrays)  # wakes the pool and refills the caches
        times += time_runs(subject, seconds / TURNS)
        peaks += [probe.rate(0.02)] if probe else []
    median, peak = statistics.median(times), statistics.median(peaks) if peaks else None
    flops = sum(subject.value(call.flops) for call in subject.launched.values())
    return {
        "seconds": median,
        "fastest_seconds": min(times),
        "slowest_seconds": max(times),
        "runs": len(times),
        "flops": flops,
        "fma_peak": peak,
        "share_of_fma_peak": peak and flops / median / peak,
        "error": _error(subject),
    }


def _error(subject: Subject) -> float | None:
    """Against the highest precision, if the options or the records may have chosen a lower one."""
    settings = subject.settings
    if not settings.precision and not settings.tuning.decisions:
        return None
    exact = compile_module(
        subject.source, subject.shapes, replace(settings, precision=Precision.HIGHEST, tuning=Tuning())
    )
    feeds = dict(zip((feed.name for feed in subject.executable.program.feeds), subject.arrays, strict=True))
    return error_between(subject.executable.run(subject.arrays), list(exact.run(feeds).values()))


def show(report: Report) -> None:
    median, fastest, slowest = (duration(report[key]) for key in ("seconds", "fastest_seconds", "slowest_seconds"))
    print(f"\nMedian {median} of {counted(report['runs'], 'run')}; fastest {fastest}, slowest {slowest}.")
    rate, peak = amount(report["flops"] / report["seconds"], "FLOP/s"), report["fma_peak"]
    share = f": {report['share_of_fma_peak']:.0%} of the FMA peak, {amount(peak, 'FLOP/s')}" if peak else ""
    print(f"{amount(report['flops'], 'FLOP')} at {rate}{share}.")
    if report["error"] is not None:
        print(f"Error against the highest precision: {report['error']:.1e} of the largest output.")
