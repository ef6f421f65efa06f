"""Where the cache is, and how to write a file so that no reader ever sees a part of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

DRAFT_SUFFIX = ".einfuse-draft"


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
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
