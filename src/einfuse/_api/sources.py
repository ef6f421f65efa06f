"""The kinds of source that `compile` takes. Each front end is imported only when a program must be compiled."""

from __future__ import annotations

import abc
import importlib.util
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from einfuse._api.module import Module
from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, UnsupportedError
from einfuse._build.cache import file_digest
from einfuse._build.settings import Settings
from einfuse._frontends.python.functions import recording_of
from einfuse._frontends.python.replay import Recording
from einfuse._frontends.python.tensor import Tensor
from einfuse._target.gpu import AnyTarget
from einfuse._target.host import host_target
from einfuse._tensor.ir import Program

if TYPE_CHECKING:
    import onnx

_LONGEST_TEXT = 1 << 24
_OTHER_FILES = "the name of an ONNX model must end in .onnx, and a function is given as FILE.py:FUNCTION"

Shapes = Mapping[str, tuple[int, ...]]
Values = Mapping[str, Array]


class Reading(NamedTuple):
    """Of an ONNX model: which inputs with defaults are `fed`, and whether the names of its dimensions are hints.

    A language model that `generates` takes one sequence, and gives the logits of its last token.
    """

    fed: tuple[str, ...] = ()
    takes_hints: bool = True
    generates: bool = False


AS_IT_IS = Reading()


@dataclass(frozen=True)
class Source:
    """`digest` names the content, if it can be cached. `files` lists those in `folder` that it also depends on.

    `overridable` lists the inputs that have defaults. They are constants, but for those that are fed or given a shape.
    """

    digest: str | None
    load: Callable[[Shapes, Values], Program]
    folder: Path = Path()
    files: Callable[[], list[str]] = list
    overridable: Callable[[], list[str]] = list
    reading: Reading | None = None
    file_bytes: int = 0


class Scheduled(abc.ABC):
    """A program that comes with its schedule."""

    @abc.abstractmethod
    def _compile(self, settings: Settings, is_asked: bool) -> Module:
        """`is_asked` says that the caller chose the settings."""


def open_source(source: object, target: AnyTarget | None = None, reading: Reading = AS_IT_IS) -> Source:
    """With no `target`, for this host."""
    if isinstance(source, Source):
        return source
    if isinstance(source, Program):
        return Source(None, lambda shapes, _: source)
    if isinstance(source, str) and "einstein_v2" in source and "(" in source and not os.path.isfile(source):
        return _einstein(source)
    if isinstance(source, str | os.PathLike):
        return _file(Path(source), target, reading)
    if isinstance(source, Recording | Tensor | Mapping | list | tuple):
        recording = source if isinstance(source, Recording) else recording_of(source)
        return Source(recording.digest, lambda shapes, _: recording.program(shapes))
    import onnx

    if isinstance(source, onnx.ModelProto):
        return _onnx(source, xxhash.xxh3_128_hexdigest(source.SerializeToString()), target, reading)
    raise InputError(f"cannot compile a {type(source).__name__}; pass einstein_v2 text, a path or an onnx.ModelProto")


def _file(path: Path, target: AnyTarget | None, reading: Reading) -> Source:
    try:
        if path.suffix.lower() in (".onnx", ".ort"):
            return _onnx(path.absolute(), file_digest(path), target, reading)
        if path.suffix.lower() in (".gguf", ".safetensors"):
            return _language(path.absolute(), reading)
        if path.suffix.lower() == ".pb":
            return _tensorflow(path.absolute(), file_digest(path))
        if path.suffix.lower() == ".efm":
            raise InputError(f"{path} is a saved module, which is already compiled; open it with einfuse.load")
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_TEXT + 1)
        if "einstein_v2" not in text and "input(" not in text:
            raise InputError(f"{path} holds no einstein_v2 text; {_OTHER_FILES}")
        return _einstein(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, and the name of an ONNX model must end in .onnx") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        hint = "; einstein_v2 text must have the form `- einstein_v2(...)`" * ("[" in str(path))
        raise InputError(f"cannot read {path}: {reason}{hint}") from None


def _einstein(text: str) -> Source:
    if len(text) > _LONGEST_TEXT:
        raise InputError(f"einstein_v2 text may have at most {_LONGEST_TEXT:,} characters")

    def load(shapes: Shapes, values: Values) -> Program:
        from einfuse._frontends.einstein import parse

        return parse(text, shapes)

    return Source(xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass")), load)


def _onnx(model: Path | onnx.ModelProto, digest: str, target: AnyTarget | None, reading: Reading) -> Source:
    def load(shapes: Shapes, values: Values) -> Program:
        from einfuse._backends.registry import backend_for
        from einfuse._frontends.onnx import load

        backend = backend_for(target or host_target())
        program = load(
            model,
            shapes,
            values,
            widens_halves=not backend.reads_halves,
            grows_state=backend.grows_state,
            fed=reading.fed,
            takes_hints=reading.takes_hints,
            batch=1 if reading.generates else None,
        )
        return _as_read(program, reading)

    def files() -> list[str]:
        from einfuse._frontends.onnx.external import external_files

        return external_files(model) if isinstance(model, Path) else []

    def overridable() -> list[str]:
        from einfuse._frontends.onnx.files import read_model
        from einfuse._frontends.onnx.inputs import with_defaults

        return with_defaults((read_model(model) if isinstance(model, Path) else model).graph)

    folder, size = (model.parent, model.stat().st_size) if isinstance(model, Path) else (Path(), 0)
    return Source(digest, load, folder, files, overridable, reading, size)


def _language(path: Path, reading: Reading) -> Source:
    """A checkpoint is all the safetensors files in the folder, and its settings."""
    is_gguf = path.suffix.lower() == ".gguf"
    shards = [] if is_gguf else sorted(x.name for x in path.parent.iterdir() if x.suffix == path.suffix)

    def load(shapes: Shapes, values: Values) -> Program:
        from einfuse._frontends.language.checkpoint import read_checkpoint
        from einfuse._frontends.language.decoder import program_of
        from einfuse._frontends.language.gguf_file import GgufFile

        decoder = GgufFile(path).decoder() if is_gguf else read_checkpoint(path.parent, shards)
        return _as_read(program_of(decoder, shapes), reading)

    others = [] if is_gguf else ["config.json", *(name for name in shards if name != path.name)]
    return Source(f"language {file_digest(path)} {others}", load, path.parent, others.copy, reading=reading)


def _as_read(program: Program, reading: Reading) -> Program:
    from einfuse._rewrite.last_row import with_last_row

    names = [output.name for output in program.outputs]
    place = names.index("logits") if "logits" in names else 0
    return with_last_row(program, place, 1) if reading.generates and len(program.outputs[place].shape) == 3 else program


def _tensorflow(path: Path, digest: str) -> Source:
    def load(shapes: Shapes, values: Values) -> Program:
        if importlib.util.find_spec("tensorboard") is None:
            raise UnsupportedError(f"{path}: reading TensorFlow graphs needs the extra `tensorflow` of einfuse")
        from einfuse._frontends.tensorflow.importer import load

        return load(path, shapes, values)

    return Source(f"tensorflow {digest}", load, path.parent)
