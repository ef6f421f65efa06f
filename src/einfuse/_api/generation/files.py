"""Finds a language model's file, and the settings and the tokenizer that go with it."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from einfuse._api import hub
from einfuse._base.errors import InputError

SETTINGS = ("config.json", "generation_config.json", "genai_config.json")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_BEST_GGUF = ("q4_k_m", "q4_0", "q8_0")
_FOLDERS_UP = 2  # repositories keep exports in folders of their own


def locate(model: str | os.PathLike[str]) -> Path:
    """A GGUF or ONNX file, or one of a checkpoint's safetensors files."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a language model is a path or hf:OWNER/REPO, not {type(model).__name__}")
    if isinstance(model, str) and model.startswith(hub.PREFIX):
        return _downloaded(model)
    path = Path(model).absolute()
    if path.is_dir():
        return path / _chosen([x.relative_to(path).as_posix() for x in (*path.glob("*"), *path.glob("onnx/*"))], path)
    if not path.is_file():
        raise InputError(f"there is no file or folder {model}; a model on the Hub is named hf:OWNER/REPO")
    if path.suffix.lower() not in (".gguf", ".onnx", ".safetensors"):
        raise InputError(f"{model} is not a .gguf, .onnx or .safetensors file")
    return path


def beside(path: Path, name: str) -> Path | None:
    """The file of this name in the model's folder, or else in the nearest that has a tokenizer."""
    home = next((x for x in path.parents[: 1 + _FOLDERS_UP] if (x / TOKENIZER[0]).is_file()), path.parent)
    return next((x / name for x in (path.parent, home) if (x / name).is_file()), None)


def _chosen(names: Sequence[str], place: object) -> str:
    def having(suffix: str) -> list[str]:
        return sorted(name for name in names if name.lower().endswith(suffix))

    if checkpoint := [name for name in having(".safetensors") if "/" not in name and "config.json" in names]:
        return checkpoint[0]
    usual = (having(f"{form}.gguf") for form in _BEST_GGUF)
    for found in (*usual, having(".gguf"), having("model.onnx"), having(".onnx")):
        if len(found) == 1:
            return found[0]
    if files := having(".gguf") + having(".onnx"):
        raise InputError(f"{place} has several models; name one of {', '.join(files)}")
    raise InputError(f"{place} has no .gguf or .onnx file, and no config.json with .safetensors files")


def _downloaded(name: str) -> Path:
    repo, inside = hub.parts_of(name)
    if inside.suffix.lower() == ".gguf":
        return hub.fetch(repo, inside)
    files = list(map(PurePosixPath, hub.listing(repo)))
    if inside not in files:
        inside /= _chosen([str(x.relative_to(inside)) for x in files if x.is_relative_to(inside)], name)
    if inside.suffix.lower() != ".gguf":
        for file in (x for x in files if x.parent in inside.parents):
            is_shard = file.parent == inside.parent and file.suffix == inside.suffix == ".safetensors"
            if is_shard or file.name in SETTINGS + TOKENIZER:
                hub.fetch(repo, file)
    return hub.download(f"{hub.PREFIX}{repo}/{inside}")
