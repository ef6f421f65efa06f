"""Greedy decoding, token by token. Every engine feeds its cache back, and must pick ONNX Runtime's tokens."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import race
from benchmarks.dynamic_engines import Model, open_model
from benchmarks.engines import PEERS, Feeds, Job, WrongOutput
from benchmarks.report import Column, Report, Row, percent, ratio

NAMES = ("distilgpt2_cache", "distilgpt2_cache_int4")
CONTEXTS = (32, 900)
_TOKENS_A_TURN, _TOKENS_CHECKED = 8, 24


def run(report: Report, paths: Sequence[Path], threads: int, turns: int) -> None:
    rates = {"einfuse": "einfuse", **PEERS}.items()
    columns = [
        Column("model", "name"),
        Column("context", "context"),
        *(Column(f"{name}, tokens/s", key, lambda seconds: f"{1 / seconds:.0f}") for key, name in rates),
        Column("vs faster peer", "speedup", ratio, is_summarised=True),
        Column("of bandwidth", "share", percent),
    ]
    report.table("decoding", columns, (_row(Job.saved(x, threads), n, turns) for x in paths for n in CONTEXTS))


def _state(job: Job) -> dict[str, str]:
    return {name: name.replace("past", "present") for name in job.feeds if name.startswith("past")}


def _row(job: Job, context: int, turns: int) -> Row:
    """A token must read the cache, and all the weights but the embeddings, of which it takes one row."""
    import onnx

    graph = onnx.load(job.path).graph
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    size = sum(len(tensor.raw_data) for tensor in graph.initializer if tensor.name not in tables)
    size += sum(job.feeds[name][:, :, :1].nbytes * context for name in _state(job))
    contestants: dict[str, race.Contestant] = {
        x: functools.partial(_engine, x, job, context) for x in ("einfuse", *PEERS)
    }
    results = race.race(job.path.stem, contestants | {"read": race.plain_read(size, job.threads)}, turns)
    ours = results["einfuse"]
    figures = {"speedup": ours.speedup_over(*(results[x] for x in PEERS)), "share": ours.speedup_over(results["read"])}
    return {"name": job.path.stem, "context": context} | {x: result.seconds for x, result in results.items()} | figures


def _steps(model: Model, feeds: Feeds) -> Iterator[Feeds]:
    while True:
        logits, *present = model(feeds)
        feeds = dict(zip(feeds, (logits.argmax(-1)[:, None], *present), strict=True))
        yield feeds


def _engine(name: str, job: Job, context: int) -> tuple[race.Turn, float]:
    prompt = {"input_ids": np.random.default_rng(0).integers(1000, 20000, (1, context))}
    prompt |= {key: job.feeds[key][:, :, :0] for key in _state(job)}
    model, judge = (open_model(engine, job.path, job.threads, _state(job)) for engine in (name, "ort"))
    ours, theirs = (
        [x["input_ids"].item() for x in itertools.islice(_steps(m, prompt), _TOKENS_CHECKED)] for m in (model, judge)
    )
    if ours != theirs and name == "einfuse":  # a peer may round differently
        raise WrongOutput(f"the tokens are {ours}, not {theirs}")
    primed = next(_steps(model, prompt))

    def turn() -> float:
        steps = _steps(model, primed)
        next(steps)  # wakes the pool, and copies the cache that every turn starts from
        start = time.perf_counter()
        for _ in range(_TOKENS_A_TURN):
            next(steps)
        return (time.perf_counter() - start) / _TOKENS_A_TURN

    return turn, 0.0
