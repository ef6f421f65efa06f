"""Keeps a command from writing over what it reads, or twice to one file."""

import os
from collections.abc import Iterable
from pathlib import Path

from einfuse._api.sources import open_source
from einfuse._base.errors import InputError
from einfuse._host.saved.file import is_saved


def check_outputs(model: str | Path, inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Before any work is done. Other spellings of a path, and links of either kind, name the same file."""
    read, written = list(filter(None, inputs)), list(filter(None, outputs))
    if os.path.isfile(model) and any(map(os.path.exists, written)):
        read.append(Path(model))
        if not is_saved(model):
            source = open_source(Path(model))
            read += [source.folder / name for name in source.files()]
    for place, output in enumerate(written):
        for others, role in ((read, "reads"), (written[:place], "also writes")):
            if other := next((path for path in others if _are_same(path, output)), None):
                raise InputError(f"writing {output} would destroy {other}, which this command {role}")


def _are_same(a: Path, b: Path) -> bool:
    return os.path.samefile(a, b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)
