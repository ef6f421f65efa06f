"""`einfuse bench --profile`: where the time of a run goes.

A kernel's time is what the threads spend in it, over their number. What is left of a phase is lost at its barrier, and
is charged to the phase's kernels in proportion to their times. So times and losses add up to the run.
"""

import statistics
import time
from collections import defaultdict

import numpy as np

from einfuse._cli.bench import TURNS
from einfuse._cli.subject import Report, Subject
from einfuse._cli.terminal import amount, counted, duration, print_table, shortened
from einfuse._runtime import peaks
from einfuse._runtime.timing import account

_TRAFFIC_SIZES = [1 << bits for bits in range(14, 29, 2)]
_PROBE_SECONDS = 0.005


def measure(subject: Subject, seconds: float) -> Report:
    threads, calls = subject.settings.threads, subject.launched
    phases = {number: call.phase for number, call in calls.items()}
    sizes = {number: _size_class(subject.value(call.traffic)) for number, call in calls.items()}
    fma, probed = (None, ()) if subject.is_on_gpu else (peaks.fma_probe(threads), set(sizes.values()))
    memory = {size: (peaks.copy_probe(size, threads), peaks.read_probe(size, threads)) for size in probed}
    runs, fma_rates, memory_rates = [], [], defaultdict(list)
    for _ in range(TURNS):
        subject.executable.run(subject.arrays)
        deadline = time.perf_counter() + seconds / TURNS
        while True:
            runs.append(account(subject.executable.trace(subject.arrays).timings, phases, threads))
            if time.perf_counter() > deadline:
                break
        fma_rates += [fma.rate(_PROBE_SECONDS)] if fma else []
        for size, probes in memory.items():
            memory_rates[size].append(max(probe.rate(_PROBE_SECONDS) for probe in probes))
    bandwidths = {size: statistics.median(rates) for size, rates in sorted(memory_rates.items())}
    peak, kernels = statistics.median(fma_rates) if fma else None, []
    for place, (number, call) in enumerate(calls.items()):
        busy, lost = (np.median([run[number] for run in runs], axis=0) / 1e9).tolist()
        flops, traffic, spent = subject.value(call.flops), subject.value(call.traffic), max(busy, 1e-9)
        kernels.append(
            {
                "kernel": place,
                "nodes": call.origins,
                "seconds": busy,
                "barrier_seconds": lost,
                "predicted_cycles": subject.value(call.cycles),
                "flops": flops,
                "bytes": traffic,
                "share_of_fma_peak": peak and flops / spent / peak,
                "share_of_bandwidth": peak and traffic / spent / bandwidths[sizes[number]],
            }
        )
    return {"kernels": kernels, "bandwidth_by_size": bandwidths}


def _size_class(traffic: int) -> int:
    """Bandwidth depends on which cache the bytes fit in, so a kernel is held against a loop over about as many."""
    return next((size for size in _TRAFFIC_SIZES if traffic <= 2 * size), _TRAFFIC_SIZES[-1])


def show(report: Report, top: int) -> None:
    kernels = sorted(report["kernels"], key=lambda kernel: -kernel["seconds"] - kernel["barrier_seconds"])
    busy, lost = (sum(kernel[key] for kernel in kernels) for key in ("seconds", "barrier_seconds"))
    rows = [
        [
            str(kernel["kernel"]),
            duration(kernel["seconds"]),
            duration(kernel["barrier_seconds"]),
            *(
                "-" if kernel[key] is None else f"{kernel[key]:.0%}"
                for key in ("share_of_fma_peak", "share_of_bandwidth")
            ),
            shortened(", ".join(kernel["nodes"])),
        ]
        for kernel in kernels[:top]
    ]
    print()
    print_table([">kernel", ">time", ">at barrier", ">FMA peak", ">bandwidth", "nodes"], rows)
    if rest := kernels[top:]:
        print(f"and {counted(len(rest), 'more kernel')}, in {duration(sum(kernel['seconds'] for kernel in rest))}")
    print(f"\n{duration(busy)} in kernels, {duration(lost)} lost at barriers.")
    rates = [f"{amount(rate, 'B/s')} over {amount(size, 'B')}" for size, rate in report["bandwidth_by_size"].items()]
    print(f"Bandwidth: {', '.join(rates) or 'not measured'}.")
