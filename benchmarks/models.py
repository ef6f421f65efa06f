"""Whole models, against the peers and the FMA peak."""

from collections.abc import Sequence
from pathlib import Path

import einfuse
from benchmarks import race
from benchmarks.engines import Job
from benchmarks.report import ERROR_COLUMN, RACE_COLUMNS, Column, Report, Row, decimal, percent
from einfuse._api.sources import open_source
from einfuse._base.errors import Error
from einfuse._expr.scalar import Op, Read
from einfuse._host.executable import Trace
from einfuse._tensor.ir import Reducer, Stage
from einfuse._tensor.patterns import points

NAMES = (
    *("nasnet_cifar", "mobilenetv2", "resnet50", "minilm", "bert_base", "vit_base", "distilgpt2", "whisper_encoder"),
    *("piper", "detr"),
)


def run(report: Report, paths: Sequence[Path], threads: int, turns: int) -> list[Row]:
    columns = [
        Column("model", "name"),
        Column("GFLOP", "flops", lambda flops: decimal(flops / 1e9)),
        *RACE_COLUMNS,
        Column("of FMA peak", "share", percent, is_summarised=True),
        ERROR_COLUMN,
    ]
    return report.table("models", columns, (_row(Job.saved(path, threads), turns) for path in paths))


def _row(job: Job, turns: int) -> Row:
    try:
        flops = contraction_flops(job)
    except Error:  # the race reports it
        flops = 0
    figures = race.against_peers(job, turns, race.fma_peak(flops, job.threads))
    return {"name": job.path.stem, "flops": flops} | figures | ({} if flops else {"share": None})


def traced(job: Job) -> Trace:
    executable = einfuse.compile(job.path, job.shapes, threads=job.threads)._compiled()
    return executable.trace([job.feeds[feed.name] for feed in executable.program.feeds])


def contraction_flops(job: Job) -> int:
    """Those of the model as it is written, so that they do not depend on the algorithms that an engine picks."""
    program = open_source(job.path).load(job.shapes, {})
    sizes = traced(job).sizes if program.measures else {}
    return sum(
        2 * points(stage).evaluate(sizes.__getitem__)
        for stage in program.tensors
        if isinstance(stage, Stage) and stage.reducer is Reducer.SUM
        if isinstance(stage.body, Op) and stage.body.name == "mul"
        if len({arg for arg in stage.body.args if isinstance(arg, Read)}) == 2
    )
