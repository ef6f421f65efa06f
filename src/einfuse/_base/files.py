"""Where the cache is, and how files are written while other processes may read or write them."""

import json
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

import platformdirs

from einfuse._base.errors import InputError

DRAFT_SUFFIX = ".einfuse-draft"
_WAITS = (0.01, 0.05, 0.2, 0.5, 1) if sys.platform == "win32" else ()  # seconds
_LOCKED_BYTE = 2**31 - 2  # far beyond the data, since Windows bars readers from what is locked


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return found


def cache_folder() -> Path:
    return Path(os.environ.get("EINFUSE_CACHE") or platformdirs.user_cache_path("einfuse"))


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole. If `durable`, that holds after a power cut too."""
    draft = path.parent / (secrets.token_hex(8) + DRAFT_SUFFIX)
    try:
        with draft.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(draft, path, _WAITS if durable else ())
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path, waits: tuple[float, ...]) -> None:
    """Windows refuses while anyone has the file open, as a reader or a virus scanner may for a moment."""
    try:
        draft.replace(path)
    except PermissionError:
        if not waits:
            raise
        time.sleep(waits[0])
        _replace(draft, path, waits[1:])


@contextmanager
def locked(file: IO[bytes]) -> Iterator[None]:
    """Keeps out other processes that lock it too, until what is written here has been flushed."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(_LOCKED_BYTE)
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
        try:
            yield
        finally:
            file.seek(_LOCKED_BYTE)
            msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)  # closing the file ends it
        yield
