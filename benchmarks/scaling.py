"""How the compiler scales: with the size of a graph, in memory, and to more cores than this machine has."""

import heapq
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import einfuse
from benchmarks import graphs, scratch
from benchmarks.engines import Feeds, Job
from benchmarks.models import traced
from benchmarks.report import Column, Report, Row, decimal, megabytes, percent, ratio
from einfuse._runtime.plan import Plan
from einfuse._runtime.sizing import Sized

NODES = (1000, 10_000)
CORES = (16, 64)
_WIDTH = 32
_NODES_A_LAYER = 8


def run(report: Report, paths: Sequence[Path], nodes: Sequence[int], threads: int) -> None:
    columns = [
        Column("nodes", "nodes"),
        Column("kernels", "kernels"),
        Column("cold compile, s", "seconds", decimal),
        Column("vs first", "growth", ratio),
    ]
    report.table("compile time", columns, _compile_times(nodes, threads))
    columns = [
        Column("model", "name"),
        Column("arena, MB", "arena_bytes", megabytes),
        Column("live peak, MB", "live_bytes", megabytes),
        Column("arena / live", "overhead", ratio),
        *(Column(f"{n} threads busy", f"busy_{n}", percent, is_summarised=True) for n in CORES),
    ]
    report.table("plans", columns, (_row(path, threads) for path in paths))


def _compile_times(counts: Sequence[int], threads: int) -> Iterator[Row]:
    _compile_chain(_NODES_A_LAYER, threads)  # imports the compiler
    first = None
    for count in counts:
        seconds, kernels = _compile_chain(count, threads)
        first = first or seconds
        yield {"nodes": count, "kernels": kernels, "seconds": seconds, "growth": seconds / first}


def _compile_chain(nodes: int, threads: int) -> tuple[float, int]:
    """Residual layers, each with weights of its own, over a symbolic number of rows."""
    layers, weights = max(1, nodes // _NODES_A_LAYER), Feeds()
    lines = []
    for i in range(layers):
        weights |= {f"w{i}": graphs.normal(_WIDTH, _WIDTH, seed=i), f"b{i}": graphs.normal(_WIDTH, seed=i)}
        lines.append(
            f"p{i} = MatMul(x{i}, w{i}) q{i} = Add(p{i}, b{i}) g{i} = Sigmoid(q{i}) h{i} = Mul(q{i}, g{i}) "
            f"r{i} = Add(h{i}, x{i}) s{i} = Softmax(r{i}) t{i} = Sub(r{i}, s{i}) x{i + 1} = Tanh(t{i})"
        )
    text = f"(float[n,{_WIDTH}] x0) => (float[n,{_WIDTH}] x{layers}) {{ {' '.join(lines)} }}"
    with scratch.folder() as folder, scratch.empty_cache():
        path = graphs.save(folder / "chain.onnx", text, weights)
        start = time.perf_counter()
        module = einfuse.compile(path, threads=threads)
        return time.perf_counter() - start, len(module.kernels)


def _row(path: Path, threads: int) -> Row:
    plan, sized = _planned(Job.saved(path, threads))
    live = Counter[int]()
    for temporary, size in zip(plan.temporaries, sized.temporary_bytes, strict=True):
        live.update(dict.fromkeys(range(temporary.first, temporary.last + 1), size))
    peak = max(live.values(), default=0)
    row = {"name": path.stem, "arena_bytes": sized.arena_bytes, "live_bytes": peak}
    row["overhead"] = sized.arena_bytes / peak if peak else 1.0
    return row | {f"busy_{n}": busy_share(_planned(Job.saved(path, n))[1], n) for n in CORES}


def _planned(job: Job) -> tuple[Plan, Sized]:
    with scratch.empty_cache():
        executable = einfuse.compile(job.path, job.shapes, threads=job.threads)._compiled()
        plans = executable.program.plans
        if executable.program.is_one_launch:
            return plans[0], executable.sized([job.shapes[feed.name] for feed in executable.program.feeds])
        number, sizes = max(traced(job).launches, key=lambda launch: len(plans[launch[0]].calls))
    return plans[number], executable.sized_plan(number, sizes)  # the plan with the most kernels stands for it


def busy_share(sized: Sized, threads: int) -> float:
    """The share of the threads' time that is spent working, if the estimates are right and barriers are free.

    As in the pool, a thread runs its own chunks and then takes those that others have not started.
    """
    span = 0.0
    for _, group in itertools.groupby(sized.works, lambda work: work.phase):
        phase, used = list(group), sized.threads
        queues = [
            deque(work.cycles * len(chunk) / work.tasks for work in phase for chunk in work.chunks(thread, threads))
            for thread in range(threads)
        ]
        queues = queues if used > 1 else [deque(itertools.chain(*queues))]
        free = [(0.0, not queue, thread) for thread, queue in enumerate(queues)]  # in a tie, owners go first
        heapq.heapify(free)
        while any(queues):
            clock, _, thread = free[0]
            cycles = next(filter(None, queues[thread:] + queues[:thread])).popleft()
            heapq.heapreplace(free, (clock + cycles, not queues[thread], thread))
        span += max(free)[0]
    return sum(work.cycles for work in sized.works) / (threads * span) if span else 1.0
