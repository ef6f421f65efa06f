"""The bytes of a saved module: a head, a description, the code, and weights that are mapped where they lie."""

import json
import mmap
import os
import struct
from pathlib import Path

import numpy as np
import xxhash

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError, ProgramError, UnsupportedError
from einfuse._base.files import replacing
from einfuse._runtime.plan import Plan
from einfuse._runtime.saved.decode import decode
from einfuse._runtime.saved.encode import encode
from einfuse._runtime.steps import HostPlan

MAGIC = b"\x89einfuse\r\n\x1a\n"  # as in PNG, it does not survive a transfer as text
VERSION = 1
_FRONT = struct.Struct("<12sI16s")  # magic, version, checksum of all that follows
_LENGTHS = struct.Struct("<3Q")  # of the description, the code and the weights
_HEAD_BYTES = _FRONT.size + _LENGTHS.size
# These belong to the format, whatever the compiler comes to need.
_ALIGNMENT, _SPARE_BYTES = 64, 1024


def write_module(path: object, plan: Plan | HostPlan, weights: Array) -> None:
    description, code = encode(plan)
    text = json.dumps(description, separators=(",", ":")).encode()
    padding = bytes(-(_HEAD_BYTES + len(text) + len(code)) % _ALIGNMENT)
    front = _LENGTHS.pack(len(text), len(code), weights.size) + text + code + padding
    parts = memoryview(front), weights.data, memoryview(bytes(_SPARE_BYTES))
    checksum = xxhash.xxh3_128()
    for part in parts:
        checksum.update(part)
    try:
        with replacing(_checked(path)) as file:
            file.writelines([_FRONT.pack(MAGIC, VERSION, checksum.digest()), *parts])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def read_module(path: object, threads: int) -> tuple[Plan | HostPlan, Array]:
    """The plan, for at most so many threads, and its weights."""
    try:
        with _checked(path).open("rb") as file:
            _check_head(path, file.read(_HEAD_BYTES))
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    text_bytes, code_bytes, weight_bytes = _LENGTHS.unpack_from(data, _FRONT.size)
    code_start = _HEAD_BYTES + text_bytes
    weights_start = -(-(code_start + code_bytes) // _ALIGNMENT) * _ALIGNMENT
    if (length := weights_start + weight_bytes + _SPARE_BYTES) != len(data):
        raise ProgramError(f"{path} is truncated or damaged: it has {len(data):,} bytes, but should have {length:,}")
    if xxhash.xxh3_128_digest(data[_FRONT.size :]) != _FRONT.unpack_from(data)[2]:
        raise ProgramError(f"{path} is damaged: its checksum does not match")
    try:
        plan = decode(json.loads(bytes(data[_HEAD_BYTES:code_start])), data[code_start:weights_start], threads)
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise ProgramError(f"{path} has a malformed description: {error!r}") from None
    return plan, np.frombuffer(data, np.uint8, weight_bytes, weights_start)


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
    if (version := _FRONT.unpack_from(head)[1]) != VERSION:
        raise UnsupportedError(f"{path} is in format {version}, and this einfuse reads format {VERSION}; upgrade it")
