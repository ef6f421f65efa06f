"""The disk cache of compiled modules, and of their kernels one by one.

A module is one file: a checksum, the length of a header, the header and the weights. An entry's name is a digest of all
that it depends on, einfuse's own source included, so no entry is ever read by code other than that which wrote it. The
cache holds native code and pickles, and is trusted like the user's other files. It is only ever an optimisation: an
entry that is damaged, or cannot be written, means compiling again.
"""

import contextlib
import functools
import os
import pickle
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite
import xxhash

from einfuse._base.dtypes import Array
from einfuse._base.files import DRAFT_SUFFIX, cache_folder, replacing
from einfuse._expr.memo import remembered
from einfuse._host.ir import HostProgram
from einfuse._runtime.memory import allocate
from einfuse._target.host import usable_cores

FORMAT_VERSION = 1
LARGEST_CACHE = 8 << 30
_MAGIC = b"einfuse cache %d\n" % FORMAT_VERSION
_DIGEST_BYTES, _LENGTH_BYTES = 16, 8
_ENTRIES, _DRAFTS = "[0-9a-f]" * 32 + ".module", f"*{DRAFT_SUFFIX}"
_KERNEL_FOLDER = "kernels"
KERNELS = f"{_KERNEL_FOLDER}/{'[0-9a-f]' * 32}.kernel"
_KERNELS_SHARE = 32  # kernels may take one part in so many
_RUNTIMES = "[0-9a-f]" * 32 + ".runtime"  # what `_runtime/driver.py` keeps here
_PART_BYTES, _READ_BYTES = 16 << 20, 256 << 10  # of a file, for one thread, and at a time
_COARSEST_TICK_SECONDS = 2  # of any file system's clock
_ABANDONED_SECONDS = 3600  # a draft this old was left by a process that was killed


def file_digest(path: Path) -> str:
    """Within one compile, a file is read again only if its times have changed, or are too recent to show a change."""
    status = path.stat()
    is_settled = max(status.st_ctime, status.st_mtime) < time.time() - _COARSEST_TICK_SECONDS
    version = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns) if is_settled else object()
    return _file_digest(path, status.st_size, version)


@remembered
def _file_digest(path: Path, size: int, version: object) -> str:
    def part(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            for _ in range(_PART_BYTES // _READ_BYTES):
                digest.update(file.read(_READ_BYTES))
        return digest.digest()

    with ThreadPoolExecutor(usable_cores()) as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(part, range(0, size or 1, _PART_BYTES))))


@functools.cache
def _compiler_digest() -> str:
    root = Path(__file__).parents[1]
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py"))))


def entry_for(**parts: object) -> Path:
    """Where the module that depends on these named parts is kept."""
    parts |= {"einfuse": _compiler_digest(), "llvmlite": llvmlite.__version__, "python": sys.version_info[:2]}
    return cache_folder() / f"{xxhash.xxh3_128_hexdigest(repr(sorted(parts.items())).encode())}.module"


def kernel_entry(**parts: object) -> Path:
    """Where the one kernel that depends on these named parts is kept."""
    return cache_folder() / _KERNEL_FOLDER / entry_for(**parts).with_suffix(".kernel").name


def load_kernel(entry: Path) -> Any:
    """What was stored there, or None."""
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    digest, pickled = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != xxhash.xxh3_128_digest(entry.name.encode() + pickled):
        return None
    with contextlib.suppress(OSError):
        entry.touch()
    return pickle.loads(pickled)


def store_kernel(entry: Path, compiled: object) -> None:
    with contextlib.suppress(OSError, RecursionError):
        pickled = pickle.dumps(compiled)
        entry.parent.mkdir(parents=True, exist_ok=True)
        with replacing(entry, durable=False) as file:
            file.writelines([xxhash.xxh3_128_digest(entry.name.encode() + pickled), pickled])
        if entry.name.startswith("00"):  # listing thousands of files takes longer than compiling a kernel
            _evict(KERNELS, LARGEST_CACHE // _KERNELS_SHARE)


def load(entry: Path, beside: Path) -> tuple[list[HostProgram], Array] | None:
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
        if _digest(entry, header, weights) != digest:
            return None
        programs, files = pickle.loads(header)
        if digests(beside, files) != files:
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        entry.touch()
    return programs, weights


def digests(beside: Path, files: Iterable[str]) -> dict[str, str] | None:
    """The digest of each of these files in the folder `beside`; None if one cannot be read."""
    try:
        return {name: file_digest(beside / name) for name in files}
    except OSError:
        return None


def store(entry: Path, programs: list[HostProgram], weights: Array, beside: Path, files: dict[str, str] | None) -> None:
    """`files` has the `digests`, taken before they were read, of what the module depends on beyond its key."""
    if files is None or digests(beside, files) != files:
        return
    with contextlib.suppress(OSError):
        header = pickle.dumps((programs, files))
        entry.parent.mkdir(parents=True, exist_ok=True)
        # After a power cut, the checksum tells.
        with ThreadPoolExecutor(1) as thread, replacing(entry, durable=False) as file:
            digest = thread.submit(_digest, entry, header, weights)
            file.writelines([_MAGIC, bytes(_DIGEST_BYTES), len(header).to_bytes(_LENGTH_BYTES), header])
            file.write(weights.data)
            file.seek(len(_MAGIC))
            file.write(digest.result())
    with contextlib.suppress(OSError):
        _evict(_ENTRIES, LARGEST_CACHE - LARGEST_CACHE // _KERNELS_SHARE)


def _digest(entry: Path, header: bytes, weights: Array) -> bytes:
    digest = xxhash.xxh3_128(
        entry.name.encode() + header, seed=len(header)
    )  # where the header ends is part of the content
    digest.update(weights.data)
    return digest.digest()


def entries(pattern: str = _ENTRIES) -> dict[Path, os.stat_result]:
    """From the one used last to the one used longest ago."""
    return dict(sorted(_files(pattern).items(), key=lambda pair: -pair[1].st_mtime_ns))


def clear() -> list[int]:
    """Remove the cache's own files, and return their sizes. The folder may hold others."""
    found = _files(_ENTRIES) | _files(KERNELS) | _drafts()
    for path in found | _files(_RUNTIMES):
        path.unlink(missing_ok=True)
    return [status.st_size for status in found.values()]


def _files(pattern: str) -> dict[Path, os.stat_result]:
    found = {}
    for path in cache_folder().glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
            found[path] = path.stat()
    return found


def _drafts() -> dict[Path, os.stat_result]:
    return _files(_DRAFTS) | _files(f"{_KERNEL_FOLDER}/{_DRAFTS}")


def _evict(pattern: str, most: int) -> None:
    """Drop the entries that were used longest ago, until the rest fit. The newest always stays."""
    for path, status in _drafts().items():
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    total = 0
    for path, status in entries(pattern).items():
        if total and total + status.st_size > most:
            path.unlink(missing_ok=True)
        total += status.st_size
