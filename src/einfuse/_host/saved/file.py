"""The bytes of a saved module: a head, a description, the code, and weights that are mapped where they lie."""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, ProgramError, UnsupportedError
from einfuse._base.files import replacing
from einfuse._host.ir import HostProgram
from einfuse._host.saved import format_1
from einfuse._host.saved.decode import decode
from einfuse._host.saved.encode import encode
from einfuse._runtime.driver import offer_runtime
from einfuse._runtime.memory import allocate
from einfuse._target.systems import HOST

MAGIC = b"\x89einfuse\r\n\x1a\n"  # as in PNG, it does not survive a transfer as text
VERSION = 2
_FRONT = struct.Struct("<12sI16s")  # magic, version, checksum of all that follows
_LENGTHS = struct.Struct("<3Q")  # of the description, the code and the weights
_HEAD_BYTES = _FRONT.size + _LENGTHS.size
# These belong to the format, whatever the compiler comes to need.
_ALIGNMENT, _SPARE_BYTES = 64, 1024


def parts_of(programs: Sequence[HostProgram], weights: Array) -> list[memoryview]:
    """The file, in pieces, so that the weights are not copied."""
    description, code = encode(programs)
    text = json.dumps(description, separators=(",", ":")).encode()
    padding = bytes(-(_HEAD_BYTES + len(text) + len(code)) % _ALIGNMENT)
    front = _LENGTHS.pack(len(text), len(code), weights.size) + text + code + padding
    parts, checksum = [memoryview(front), weights.data, memoryview(bytes(_SPARE_BYTES))], xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    return [memoryview(_FRONT.pack(MAGIC, VERSION, checksum.digest())), *parts]


def write_module(path: object, programs: Sequence[HostProgram], weights: Array) -> None:
    parts = parts_of(programs, weights)
    try:
        with replacing(_checked(path)) as file:
            file.writelines(parts)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def is_saved(source: str | os.PathLike[str] | bytes) -> bool:
    """By its first bytes, whatever it is called."""
    if isinstance(source, bytes):
        return source.startswith(MAGIC)
    with contextlib.suppress(OSError, ValueError), open(source, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def read_module(source: object) -> tuple[list[HostProgram], Array]:
    """The program for each target, and the weights. `source` is a path, or the bytes of a file."""
    if isinstance(source, bytes):
        path, data = "the module", allocate(len(source)).data  # bytes are not aligned
        data[:] = source
        _check_head(path, source[:_HEAD_BYTES])
    else:
        path, data = str(source), _mapped(source)
    (_, version, checksum), lengths = _FRONT.unpack_from(data), _LENGTHS.unpack_from(data, _FRONT.size)
    text_bytes, code_bytes, weight_bytes = lengths
    code_start = _HEAD_BYTES + text_bytes
    weights_start = -(-(code_start + code_bytes) // _ALIGNMENT) * _ALIGNMENT
    if (length := weights_start + weight_bytes + _SPARE_BYTES) != len(data):
        raise ProgramError(f"{path} is truncated or damaged: it has {len(data):,} bytes, but should have {length:,}")
    if xxhash.xxh3_128_digest(data[_FRONT.size :]) != checksum:
        raise ProgramError(f"{path} is damaged: its checksum does not match")
    try:
        description = json.loads(bytes(data[_HEAD_BYTES:code_start]))
        variants = (format_1.upgraded(description) if version == 1 else description)["variants"]
        if runtime := description.get("runtime"):
            offer_runtime(runtime["key"], bytes(data[code_start:][slice(*runtime["object"])]))
        first, *others = (decode(variant, data[code_start:weights_start]) for variant in variants)
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise ProgramError(f"{path} has a malformed description: {error!r}") from None
    return [format_1.portable(first) if version == 1 else first, *others], np.frombuffer(
        data, np.uint8, weight_bytes, weights_start
    )


def _mapped(path: object) -> memoryview:
    try:
        with _checked(path).open("rb") as file:
            _check_head(path, file.read(_HEAD_BYTES))
            if HOST == "windows":  # where a mapped file cannot be replaced
                data = allocate(file.seek(0, os.SEEK_END)).data
                file.seek(0)
                return data[: file.readinto(data)]
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _checked(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a saved module needs the path of a file, not a {type(path).__name__}")
    return Path(path)


def _check_head(path: object, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ProgramError(f"{path} is a Git LFS pointer, not the module; fetch it with `git lfs pull`")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise ProgramError(f"{path} is not a saved module; to compile a model, use einfuse.compile")
    if len(head) < _HEAD_BYTES:
        raise ProgramError(f"{path} is truncated: it has only {len(head)} bytes")
    if (version := _FRONT.unpack_from(head)[1]) not in range(1, VERSION + 1):
        raise UnsupportedError(f"{path} is in format {version}, and this einfuse reads up to {VERSION}; upgrade it")
