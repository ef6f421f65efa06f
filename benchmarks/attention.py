"""Causal attention, written as plain operators, against PyTorch's fused one."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks import graphs, race
from benchmarks.engines import Array
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, milliseconds, ratio

SHAPES = ("8x1024", "4x4096", "1x16384")  # heads by tokens
_WIDTH = 64
_COLUMNS = (
    Column("heads x tokens", "name"),
    Column("einfuse, ms", "einfuse_seconds", milliseconds),
    Column("PyTorch, ms", "torch_seconds", milliseconds),
    Column("vs PyTorch", "speedup", ratio, is_summarised=True),
    ERROR_COLUMN,
)


def run(report: Report, shapes: Sequence[str], threads: int, turns: int) -> None:
    report.table("attention", _COLUMNS, (_row(shape, threads, turns) for shape in shapes))


def _row(shape: str, threads: int, turns: int) -> Row:
    heads, tokens = map(int, shape.split("x"))
    feeds = [graphs.normal(heads, tokens, _WIDTH, seed=seed) for seed in range(3)]
    engines = {"einfuse": _einfuse, "torch": _torch}
    results = race.race(
        shape, {name: functools.partial(_ready, x, feeds, threads) for name, x in engines.items()}, turns
    )
    figures = {"speedup": results["einfuse"].speedup_over(results["torch"]), "error": results["einfuse"].error}
    return {"name": shape} | {f"{name}_seconds": result.seconds for name, result in results.items()} | figures


def _ready(
    engine: Callable[[list[Array], int], Callable[[], Array]], feeds: list[Array], threads: int
) -> tuple[race.Turn, float]:
    """The error is that of the last row, against float64."""
    attend, (q, k, v) = engine(feeds, threads), (x[-1].astype(np.float64) for x in feeds)
    weights = np.exp(k @ q[-1] / _WIDTH**0.5)
    wanted = weights @ v / weights.sum()
    return race.turn_of(attend), float(np.abs(attend()[-1, -1] - wanted).max() / np.abs(wanted).max())


def _einfuse(feeds: list[Array], threads: int) -> Callable[[], Array]:
    import einfuse
    from einfuse import ops

    q, k, v = (ops.input(name, feeds[0].shape) for name in "qkv")
    scores = ops.einstein("s[H, I, J] +=! q[H, I, D] * k[H, J, D]", q=q, k=k) / _WIDTH**0.5
    logits = ops.einstein("m[H, I, J] = s[H, I, J].when([J <= I], -1e30)", s=scores)
    return functools.partial(einfuse.compile(ops.softmax(logits) @ v, threads=threads), *feeds)


def _torch(feeds: list[Array], threads: int) -> Callable[[], Array]:
    import torch

    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(feed)[None] for feed in feeds]
    return lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)[0].numpy()
