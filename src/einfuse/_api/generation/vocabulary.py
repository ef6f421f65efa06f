"""A model's tokenizer, chat template, end tokens and length of context."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from einfuse._api.generation.files import SETTINGS, beside
from einfuse._base.errors import InputError, ProgramError, UnsupportedError
from einfuse._base.files import read_json

try:
    import jinja2.sandbox
    import tokenizers
except ImportError:
    raise UnsupportedError("generating text needs the extra `generate` of einfuse") from None

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Vocabulary:
    """`specials` are the texts that a template knows as `bos_token` and so on."""

    tokenizer: tokenizers.Tokenizer
    template: str | None
    specials: Mapping[str, str]
    ends: frozenset[int]
    context: int | None

    def encode(self, prompt: str | Messages, is_chat: bool) -> list[int]:
        """A template writes the special tokens itself."""
        if is_chat or not isinstance(prompt, str):
            prompt, is_chat = (
                self._rendered([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt),
                True,
            )
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        return list(self.tokenizer.encode(prompt, add_special_tokens=not is_chat).ids)

    def _rendered(self, messages: Messages) -> str:
        def refuse(reason: str) -> NoReturn:
            raise InputError(f"the model's chat template refuses these messages: {reason}")

        def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
            return json.dumps(value, ensure_ascii=ensure_ascii, **options)

        if self.template is None:
            raise InputError("the model has no chat template, so its prompt must be plain text")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        # These tags only mark the answers for training.
        source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", self.template)
        try:
            return environment.from_string(source).render(
                messages=messages, add_generation_prompt=True, **self.specials
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ProgramError(f"the model's chat template fails: {error}") from None


def vocabulary_of(path: Path) -> Vocabulary:
    if path.suffix.lower() == ".gguf":
        from einfuse._api.generation.gguf_vocabulary import gguf_vocabulary

        return gguf_vocabulary(path)
    if not (file := beside(path, "tokenizer.json")):
        raise InputError(f"there is no tokenizer.json beside {path}")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise ProgramError(f"cannot read {file}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def read(name: str) -> dict[str, Any]:
        return read_json(found) if (found := beside(path, name)) else {}

    options = read("special_tokens_map.json") | read("tokenizer_config.json")
    texts = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in options.items() if key.endswith("_token")
    }
    specials = {key: text for key, text in texts.items() if isinstance(text, str)}
    template = (
        found.read_text("utf-8-sig") if (found := beside(path, "chat_template.jinja")) else options.get("chat_template")
    )
    if isinstance(template, list):
        template = next((x["template"] for x in template if x["name"] == "default"), None)
    settings = [x.get("model", x) for x in map(read, SETTINGS)]
    ends = [x.get("eos_token_id") for x in settings] + [tokenizer.token_to_id(specials.get("eos_token", ""))]
    numbers = {n for end in ends for n in (end if isinstance(end, list) else [end]) if isinstance(n, int)}
    lengths = (x.get(key) for x in settings for key in ("max_position_embeddings", "n_positions", "context_length"))
    return Vocabulary(tokenizer, template, specials, frozenset(numbers), next(filter(None, lengths), None))
