"""The disk cache of compiled modules.

An entry is one file: a checksum, the length of a header, the header and the weights. Its name is a digest of all
that it depends on, einfuse's own source included, so no entry is ever read by code other than that which wrote it. The
cache holds native code and pickles, and is trusted like the user's other files. It is only ever an optimisation: an
entry that is damaged, or cannot be written, means compiling again.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import llvmlite
import platformdirs
import xxhash

from einfuse._base.dtypes import Array
from einfuse._runtime.memory import allocate
from einfuse._runtime.plan import Plan
from einfuse._runtime.steps import HostPlan

FORMAT_VERSION = 1
LARGEST_CACHE = 8 << 30
_MAGIC = b"einfuse cache %d\n" % FORMAT_VERSION
_DIGEST_BYTES, _LENGTH_BYTES = 16, 8


def folder() -> Path:
    return Path(os.environ.get("EINFUSE_CACHE") or platformdirs.user_cache_path("einfuse"))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def _compiler_digest() -> str:
    root = Path(__file__).parents[1]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py"))))


def entry_for(**parts: object) -> Path:
    """Where the module that depends on these named parts is kept."""
    parts |= {"einfuse": _compiler_digest(), "llvmlite": llvmlite.__version__, "python": sys.version_info[:2]}
    return folder() / f"{xxhash.xxh3_128_hexdigest(repr(sorted(parts.items())).encode())}.module"


def load(entry: Path, beside: Path) -> tuple[Plan | HostPlan, Array] | None:
    try:
        with entry.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                return None
            digest, length = file.read(_DIGEST_BYTES), int.from_bytes(file.read(_LENGTH_BYTES))
            rest = os.fstat(file.fileno()).st_size - file.tell() - length
            if rest < 0:
                return None
            header, weights = file.read(length), allocate(rest)
            file.readinto(weights.data)
        if _digest(header, weights) != digest:
            return None
        plan, files = pickle.loads(header)
        if digests(beside, files) != files:
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        entry.touch()
    return plan, weights


def digests(beside: Path, files: Iterable[str]) -> dict[str, str] | None:
    """The digest of each of these files in the folder `beside`; None if one cannot be read."""
    try:
        return {name: file_digest(beside / name) for name in files}
    except OSError:
        return None


def store(entry: Path, plan: Plan | HostPlan, weights: Array, beside: Path, files: dict[str, str] | None) -> None:
    """`files` has the `digests`, taken before they were read, of what the module depends on beyond its key."""
    if files is None or digests(beside, files) != files:
        return
    with contextlib.suppress(OSError):
        header = pickle.dumps((plan, files))
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            with (draft := Path(scratch, entry.name)).open("wb") as file:
                file.writelines([_MAGIC, _digest(header, weights), len(header).to_bytes(_LENGTH_BYTES), header])
                file.write(weights.data)
            draft.replace(entry)
        _evict(entry.parent)


def _digest(header: bytes, weights: Array) -> bytes:
    digest = xxhash.xxh3_128(header, seed=len(header))  # where the header ends is part of the content
    digest.update(weights.data)
    return digest.digest()


def _evict(cache: Path) -> None:
    """Drop the entries that were used longest ago, until the rest fit. The newest always stays."""
    entries = sorted(((path.stat(), path) for path in cache.glob("*.module")), key=lambda pair: -pair[0].st_mtime)
    total = 0
    for status, path in entries:
        if total and total + status.st_size > LARGEST_CACHE:
            path.unlink()
        total += status.st_size
