"""`torch.compile` with einfuse, against Inductor with freezing and against eager mode. Every cache starts empty."""

import functools
import os
import time
import warnings
from collections.abc import Sequence
from unittest import mock

from benchmarks import race, scratch
from benchmarks.engines import checked_error
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, decimal, milliseconds, ratio

# The class in transformers, the checkpoint, its options, and the length of the text if it takes one.
MODELS: dict[str, tuple[str, str, dict[str, bool], int]] = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", {}, 0),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", {}, 128),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", {"use_cache": False}, 32),
}
_BACKENDS = ("einfuse", "inductor", None)


def run(report: Report, names: Sequence[str], threads: int, turns: int) -> None:
    columns = [
        Column("model", "name"),
        Column("einfuse, ms", "einfuse_seconds", milliseconds),
        Column("Inductor, ms", "inductor_seconds", milliseconds),
        Column("eager, ms", "eager_seconds", milliseconds),
        Column("vs Inductor", "speedup", ratio, is_summarised=True),
        Column("einfuse's first call, s", "einfuse_first_seconds", decimal),
        Column("Inductor's, s", "inductor_first_seconds", decimal),
        ERROR_COLUMN,
    ]
    report.table("torch", columns, (_row(name, threads, turns) for name in names))


def _row(name: str, threads: int, turns: int) -> Row:
    contestants = {backend or "eager": functools.partial(_ready, name, backend, threads) for backend in _BACKENDS}
    with (
        scratch.empty_cache(),
        scratch.folder() as folder,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder), TORCHINDUCTOR_FREEZING="1"),
    ):
        results = race.race(name, contestants, turns)
    ours = results["einfuse"]
    row: Row = {"name": name, "speedup": ours.speedup_over(results["inductor"]), "error": ours.error}
    for engine, result in results.items():
        row |= {f"{engine}_seconds": result.seconds, f"{engine}_first_seconds": result.first_seconds}
    return row


def _ready(name: str, backend: str | None, threads: int) -> tuple[race.Turn, float, float]:
    import torch
    import transformers

    import einfuse
    from benchmarks.write_models import image, text

    warnings.simplefilter("error", einfuse.FallbackWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    loader, checkpoint, options, length = MODELS[name]
    model = getattr(transformers, loader).from_pretrained(checkpoint, **options).eval()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # as mapped from a checkpoint it is misaligned, which slows PyTorch
    inputs = text(length) if length else image()
    wanted = model(**inputs)[0].numpy()
    start = time.perf_counter()
    call = functools.partial(torch.compile(model, backend=backend) if backend else model, **inputs)
    found = call()[0].numpy()
    seconds = time.perf_counter() - start
    return race.turn_of(call), checked_error([found], [wanted]), seconds
