"""Reads the shapes and arrays that a command is given, and writes arrays."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from einfuse._base.dtypes import Array
from einfuse._base.errors import InputError


def parse_shapes(options: Sequence[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for option in options:
        found = re.fullmatch(r"(.+)=([0-9]{1,18}(?:x[0-9]{1,18})*)?", option, re.DOTALL)
        if not found:
            raise InputError(f"--shape takes the form NAME=1x3x224x224, not {option!r}")
        shapes[found[1]] = tuple(map(int, found[2].split("x"))) if found[2] else ()
    return shapes


def parse_state(options: Sequence[str]) -> dict[str, str]:
    for option in options:
        if "=" not in option:
            raise InputError(f"--state takes the form INPUT=OUTPUT, not {option!r}")
    return {before: after for before, _, after in (option.partition("=") for option in options)}


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz file of numeric arrays: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which would take an array named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
