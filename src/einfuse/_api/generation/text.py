"""The loop from a prompt to text."""

import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from einfuse._api.compile import compile_module, settings_for
from einfuse._api.generation.files import locate
from einfuse._api.generation.sampling import Sampler, check_count
from einfuse._api.generation.steps import Steps
from einfuse._api.generation.vocabulary import Vocabulary, vocabulary_of
from einfuse._api.module import Module
from einfuse._api.sources import Reading
from einfuse._base.errors import InputError
from einfuse._build.settings import Progress

_TOKENS_BEFORE = 8


class Generation(Iterator[str]):
    """Pieces of text, each computed when it is asked for.

    `tokens` are those picked so far, but for an end token. `prompt_seconds` were spent on the first of them, and
    `seconds` on the `steps` that followed.
    """

    def __init__(
        self, steps: Steps, vocabulary: Vocabulary, prompt: list[int], sampler: Sampler, most: int, is_chat: bool
    ) -> None:
        self.prompt_tokens, self.tokens = prompt, list[int]()
        self.prompt_seconds, self.seconds, self.steps = 0.0, 0.0, 0
        self._pieces = self._run(steps, vocabulary, sampler, most, [] if is_chat else prompt[-_TOKENS_BEFORE:])

    def __next__(self) -> str:
        return next(self._pieces)

    def _run(
        self, steps: Steps, vocabulary: Vocabulary, sampler: Sampler, most: int, before: list[int]
    ) -> Iterator[str]:
        """A token's text can depend on those `before` it, and a character can be spread over several."""
        decode, pending = vocabulary.tokenizer.decode, list[int]()
        while len(self.tokens) < most:
            start = time.perf_counter()
            token = sampler.pick(steps.advance(self.tokens[-1:] or self.prompt_tokens))
            if self.tokens:
                self.seconds, self.steps = self.seconds + time.perf_counter() - start, self.steps + 1
            else:
                self.prompt_seconds = time.perf_counter() - start
            if token in vocabulary.ends:
                break
            self.tokens.append(token)
            pending.append(token)
            if (text := decode(before + pending)[len(decode(before)) :]) and not text.endswith("\ufffd"):
                before, pending = pending, []
                yield text
        if text := decode(before + pending)[len(decode(before)) :]:
            yield text


def generate(
    model: str | os.PathLike[str],
    prompt: str | Sequence[Mapping[str, Any]],
    max_new_tokens: int = 256,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    chat: bool = True,
    threads: int | None = None,
    precision: str = "highest",
) -> Generation:
    """Yield a language model's answer as it comes. It ends at an end token, or when the context is full.

    `model` is a GGUF or ONNX file, a folder with one or with a checkpoint, or `hf:OWNER/REPO[/path]` on the Hub.
    `prompt` is text, or messages with a `role` and a `content`. Text goes through the model's chat template, if it has
    one, unless `chat` is false. The likeliest token is picked unless `temperature`, `top_k` or `top_p` is given.
    `threads` and `precision` are those of `compile`. The last model stays loaded for the next call.
    """
    return begin(model, prompt, max_new_tokens, Sampler(temperature, top_k, top_p, seed), chat, threads, precision)


def begin(
    model: str | os.PathLike[str],
    prompt: str | Sequence[Mapping[str, Any]],
    most: int,
    sampler: Sampler,
    chat: bool,
    threads: int | None,
    precision: str,
    progress: Progress | None = None,
) -> Generation:
    check_count("max_new_tokens", most, 0)
    is_messages = isinstance(prompt, list | tuple) and all(isinstance(x, Mapping) and "role" in x for x in prompt)
    if not (isinstance(prompt, str) or (is_messages and prompt)):
        raise InputError("a prompt is text, or a list of messages that each have a role and a content")
    path = locate(model)
    versions = tuple((x.name, x.stat().st_ctime_ns) for x in path.parent.iterdir() if _goes_with(x, path))
    module, vocabulary = _loaded(path, versions, threads, precision, progress)
    is_chat = is_messages or (chat and vocabulary.template is not None)
    tokens = vocabulary.encode(prompt, is_chat)
    if not tokens:
        raise InputError("the prompt has no tokens")
    if (context := vocabulary.context or len(tokens) + most) < len(tokens):
        raise InputError(f"the prompt has {len(tokens):,} tokens, but the model's context holds {context:,}")
    return Generation(Steps(module), vocabulary, tokens, sampler, min(most, context - len(tokens) + 1), is_chat)


def _goes_with(file: Path, model: Path) -> bool:
    return (file.name.startswith(model.name) or file.suffix in (".json", ".jinja", ".safetensors")) and file.exists()


def decoder_module(
    path: Path, threads: int | None, precision: str = "highest", progress: Progress | None = None
) -> Module:
    """For one sequence, with the logits of its last token alone, and caches that grow in place."""
    settings = replace(settings_for("cpu", threads, progress, precision=precision), finds_state=True)
    return compile_module(path, None, settings, Reading(generates=True))


@functools.lru_cache(1)
def _loaded(
    path: Path, versions: object, threads: int | None, precision: str, progress: Progress | None
) -> tuple[Module, Vocabulary]:
    with ThreadPoolExecutor(1) as thread:
        vocabulary = thread.submit(vocabulary_of, path)

        def report(activity: str, done: int, total: int) -> None:
            """A fault in the tokenizer is told before a long compile."""
            vocabulary.result()
            if progress:
                progress(activity, done, total)

        return decoder_module(path, threads, precision, report), vocabulary.result()
