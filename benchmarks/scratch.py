"""Temporary folders."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextmanager
def empty_cache() -> Iterator[None]:
    """For this process and those that it starts."""
    with folder() as cache, mock.patch.dict(os.environ, EINFUSE_CACHE=str(cache)):
        yield
