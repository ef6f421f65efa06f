"""Language models: against llama.cpp on the same GGUF file, and against ONNX Runtime on the same ONNX file.

Each engine takes a prompt afresh in some turns, and in the later ones goes on from there a few tokens at a time.
"""

import functools
import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Protocol

import numpy as np

from benchmarks import race
from benchmarks.engines import Job, WrongOutput, ort_session
from benchmarks.report import Column, Report, Row, decimal, megabytes, percent, ratio
from einfuse._base.dtypes import Array

CONTEXTS = {"smollm2": (128, 900, 4096), "llama_1b": (128, 900)}
FORMS = ("Q4_0", "Q8_0", "int4")
_TOKENS_A_TURN, _TOKENS_CHECKED, _TOKENS_OF_TEXT, _SPARE_TOKENS = 6, 16, 512, 256
_LEAST_CORRELATION = 0.99  # of logits, between engines that round activations in their own ways
_FIRST_TOKEN = """
import re, sys, einfuse
text = einfuse.generate(sys.argv[1], sys.argv[3], 8, threads=int(sys.argv[2]), chat=False)
next(text, None)
print(flush=True)
list(text)
print(len(text.prompt_tokens), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class _Engine(Protocol):
    def reset(self) -> None: ...

    def feed(self, tokens: list[int]) -> Array:
        """Rows of logits: for every token if it was opened to give them all, and else at least for the last."""


class _Einfuse:
    def __init__(self, path: Path, threads: int, context: int, gives_all: bool) -> None:
        import einfuse
        from einfuse._api.generation.text import decoder_module

        self._module = einfuse.compile(path, threads=threads) if gives_all else decoder_module(path, threads)
        self._gives_all = gives_all

    def reset(self) -> None:
        from einfuse._api.generation.steps import Steps

        self._steps = Steps(self._module)

    def feed(self, tokens: list[int]) -> Array:
        return self._steps.feed(tokens) if self._gives_all else self._steps.advance(tokens)[None]


class _LlamaCpp:
    def __init__(self, path: Path, threads: int, context: int, gives_all: bool) -> None:
        from llama_cpp import Llama

        options: dict[str, Any] = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
        self._model = Llama(str(path), n_ctx=context, logits_all=gives_all, verbose=False, **options)
        self._gives_all = gives_all

    def reset(self) -> None:
        self._model.reset()

    def feed(self, tokens: list[int]) -> Array:
        model = self._model
        model.eval(tokens)
        if self._gives_all:
            return np.asarray(model.scores[: len(tokens)])
        return np.ctypeslib.as_array(model._ctx.get_logits_ith(-1), (1, model.n_vocab()))


class _OnnxRuntime:
    """The past and the present share one buffer, as they do under onnxruntime-genai."""

    def __init__(self, path: Path, threads: int, context: int, gives_all: bool) -> None:
        from onnxruntime import OrtValue

        self._session = ort_session(Job(path, {}, threads))
        self._binding, sizes = self._session.io_binding(), json.loads((path.parent / "genai_config.json").read_text())
        shape = (1, sizes["model"]["decoder"]["num_key_value_heads"], context, sizes["model"]["decoder"]["head_size"])
        pasts = [x.name for x in self._session.get_inputs() if x.name.startswith("past")]
        self._caches = {name: OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32)) for name in pasts}
        self._binding.bind_output("logits")
        for name, cache in self._caches.items():
            self._binding.bind_ortvalue_input(name, cache)
            self._binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)

    def reset(self) -> None:
        self._length = 0

    def feed(self, tokens: list[int]) -> Array:
        self._length += len(tokens)
        self._binding.bind_cpu_input("input_ids", np.array([tokens]))
        self._binding.bind_cpu_input("attention_mask", np.ones((1, self._length), np.int64))
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return np.asarray(self._binding.get_outputs()[0].numpy()[0])


def _path(folder: Path, name: str, form: str) -> Path:
    return folder / (f"{name}-int4/model.onnx" if form == "int4" else f"{name}-{form}.gguf")


def _peer(path: Path) -> type[_OnnxRuntime | _LlamaCpp]:
    return _OnnxRuntime if path.suffix == ".onnx" else _LlamaCpp


def _text(checkpoint: Path) -> list[int]:
    """Some of Python's manual, as tokens."""
    from tokenizers import Tokenizer

    text = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "compound")).split())
    return list(Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids)


def _bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(path.name + "*"))


def _cache_elements(checkpoint: Path, tokens: int) -> int:
    config = json.loads((checkpoint / "config.json").read_text())
    features = config["hidden_size"] * config["num_key_value_heads"] // config["num_attention_heads"]
    return int(2 * config["num_hidden_layers"] * features * tokens)


def speed(
    report: Report,
    folder: Path,
    cases: Sequence[tuple[str, str, Sequence[int]]],
    threads: int,
    prompts: int,
    turns: int,
) -> None:
    def rate(seconds: float) -> str:
        return f"{1 / seconds:.{0 if seconds < 0.01 else 1}f}"

    columns = [Column("model", "name"), Column("context", "context")]
    for kind in ("prompt", "decoding"):
        columns += [Column(f"{kind}, tokens/s", kind, rate), Column("peer", f"peer_{kind}", rate)]
        columns += [Column("vs peer", f"{kind}_speedup", ratio, is_summarised=True)]
    rows = (row for case in cases for row in _speeds(folder, *case, threads, prompts, turns))
    report.table("generation", [*columns, Column("of bandwidth", "share", percent)], rows)


def _speeds(
    folder: Path, name: str, form: str, contexts: Sequence[int], threads: int, prompts: int, turns: int
) -> Iterator[Row]:
    """A token must read the file, whose embeddings are also its last product, and a cache of 16-bit numbers."""
    path, text = _path(folder, name, form), _text(folder / name)
    script = [(context, turn < prompts) for context in contexts for turn in range(prompts + turns)]
    logits = path.with_name("peer-logits.npy")
    contestants: dict[str, race.Contestant] = {
        label: functools.partial(_contestant, engine, path, threads, text, script, logits)
        for label, engine in (("peer", _peer(path)), ("einfuse", _Einfuse))
    }
    results = race.race(path.name, contestants | {"read": race.plain_read(_bytes(path), threads)}, len(script))
    logits.unlink(missing_ok=True)
    for context in contexts:
        row: Row = {"name": f"{name} {form}", "context": context}
        for kind in ("prompt", "decoding"):
            places = [place for place, step in enumerate(script) if step == (context, kind == "prompt")]
            peer, ours, read = (race.Result([x.turns[n] for n in places if x.turns]) for x in results.values())
            row |= {kind: ours.seconds, f"peer_{kind}": peer.seconds, f"{kind}_speedup": ours.speedup_over(peer)}
        share = ours.speedup_over(read)
        yield row | {"share": share and share * (1 + 2 * _cache_elements(folder / name, context) / _bytes(path))}


def _contestant(
    kind: type[_Einfuse | _LlamaCpp | _OnnxRuntime],
    path: Path,
    threads: int,
    text: list[int],
    script: Sequence[tuple[int, bool]],
    judged: Path,
) -> tuple[race.Turn, float]:
    """The peer gets ready first, and leaves its logits to judge by."""
    engine: _Engine = kind(path, threads, max(script)[0] + _SPARE_TOKENS, False)
    engine.reset()
    logits = np.array([engine.feed(x)[-1].copy() for x in (text[:_TOKENS_CHECKED], [text[_TOKENS_CHECKED]])])
    if kind is not _Einfuse:
        np.save(judged, logits)
    elif not (correlation := np.corrcoef(logits.ravel(), np.load(judged).ravel())[0, 1]) > _LEAST_CORRELATION:
        raise WrongOutput(f"its logits have a correlation of {correlation} with the peer's")

    def turns() -> Iterator[float]:
        for context, is_prompt in script:
            if is_prompt:
                engine.reset()
            else:
                engine.feed(text[:1])  # wakes the pool and refills the caches
            times = []
            for tokens in [text[:context]] if is_prompt else [[token] for token in text[:_TOKENS_A_TURN]]:
                start = time.perf_counter()
                engine.feed(tokens)[-1].argmax()
                times.append((time.perf_counter() - start) / len(tokens))
            yield float(np.median(times))

    return turns().__next__, 0.0


def quality(report: Report, folder: Path, cases: Sequence[tuple[str, str]], threads: int) -> None:
    columns = [Column("model", "name"), Column("perplexity", "ours", decimal), Column("peer", "peer", decimal)]
    rows = (_perplexities(folder, *case, threads) for case in cases)
    report.table("perplexity", [*columns, Column("difference", "difference", "{:+.2%}".format)], rows)


def _perplexities(folder: Path, name: str, form: str, threads: int) -> Row:
    path, text = _path(folder, name, form), _text(folder / name)[: _TOKENS_OF_TEXT + 1]

    def perplexity(engine: _Engine) -> float:
        engine.reset()
        rows = zip(engine.feed(text[:-1]), text[1:], strict=True)
        return math.exp(np.mean([np.log(np.exp(x - x.max()).sum()) + x.max() - x[token] for x, token in rows]))

    ours, peer = (perplexity(kind(path, threads, _TOKENS_OF_TEXT, True)) for kind in (_Einfuse, _peer(path)))
    return {"name": f"{name} {form}", "ours": ours, "peer": peer, "difference": ours / peer - 1}


def start(report: Report, folder: Path, cases: Sequence[tuple[str, str]], threads: int) -> None:
    columns = [
        Column("model", "name"),
        Column("first token, s", "seconds", decimal),
        Column("file, MB", "file", megabytes),
    ]
    columns += [
        Column("peak after 900 tokens, MB", "peak", megabytes),
        Column("1.3 x file + cache + 200", "limit", megabytes),
    ]
    report.table("start", columns, (_start(folder, *case, threads) for case in cases))


def _start(folder: Path, name: str, form: str, threads: int) -> Row:
    """In new processes, once the compile is cached."""
    path, figures = _path(folder, name, form), []
    for prompt in ("Once", "Once upon a time", " a" * 900):
        begun = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", _FIRST_TOKEN, path, str(threads), prompt], stdout=subprocess.PIPE
        ) as child:
            assert child.stdout is not None
            child.stdout.readline()
            figures.append((time.perf_counter() - begun, *map(int, child.stdout.read().split())))
    (_, tokens, peak), size = figures[2], _bytes(path)
    limit = 1.3 * size + (2 if "Q" in form else 4) * _cache_elements(folder / name, int(tokens)) + 200e6
    return {"name": f"{name} {form}", "seconds": figures[1][0], "file": size, "peak": 1024 * peak, "limit": limit}
