"""The file of tuning records: JSON Lines that are only ever appended, and whose order does not matter."""

import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from einfuse._base.errors import InputError
from einfuse._base.files import locked
from einfuse._target.gpu import AnyTarget

VERSION = 1
_MARK = "einfuse_record"
_START = f'{{"{_MARK}"'


@dataclass(frozen=True)
class Record:
    """`kind` is one of the following. A reader skips kinds and fields that it does not know.

    trial      `steps` for the kernel `key` took `seconds`, or failed as `status` says
    choice     the `steps` that a compile uses for the kernel `key`; None means the default schedule
    decision   the `value` that a compile takes at the decision `key`; None means the default
    schedule   the `steps` of a `Schedule` for the whole program `key`
    """

    kind: str
    key: str
    target: str | None = None
    threads: int | None = None
    steps: list[list[Any]] | None = None
    value: int | None = None
    status: str | None = None
    detail: str | None = None
    seconds: float | None = None
    default_seconds: float | None = None
    family: str | None = None
    extents: list[float] | None = None
    features: list[float] | None = None
    time: float = field(default_factory=time.time)

    @property
    def line(self) -> str:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({_MARK: VERSION} | given, separators=(",", ":"))


_TYPES: dict[str, Any] = dict.fromkeys(("kind", "key", "target", "status", "detail", "family"), str)
_TYPES |= {"threads": int, "value": int, "steps": list, "extents": list, "features": list}


def parse_record(line: str) -> Record | None:
    """None unless the line is a whole record of this version."""
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(data, dict) or data.get(_MARK) != VERSION:
        return None
    given = {known.name: data[known.name] for known in fields(Record) if data.get(known.name) is not None}
    numbers = [value for name, value in given.items() if name not in _TYPES]
    typed = all(isinstance(value, _TYPES.get(name, object)) for name, value in given.items())
    if not typed or not {"kind", "key", "time"} <= given.keys():
        return None
    numbers += given.get("extents", []) + given.get("features", [])
    finite = all(isinstance(number, int | float) and abs(number) < math.ldexp(1, 100) for number in numbers)
    return Record(**given) if finite else None


def read_records(path: Path, trials: bool = True) -> list[Record]:
    """Lines that are torn, damaged or of another version are left out. Most are `trials`, which a compile skips."""
    try:
        text = path.read_bytes().decode("utf-8-sig", "replace")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the records {path}: {getattr(error, 'strerror', error)}") from None
    if _MARK not in text and not _START.startswith(text.strip()):
        hint = "; Schedule.from_ansor reads Ansor's logs" * ('"i":' in text)
        raise InputError(f"{path} is not a file of einfuse's tuning records{hint}")
    wanted = (line for line in _lines(text) if trials or '"kind":"trial"' not in line)
    return [record for line in wanted if (record := parse_record(line))]


def for_machine(records: Iterable[Record], target: AnyTarget, threads: int) -> list[Record]:
    return [record for record in records if (record.target, record.threads) == (target.key, threads)]


def _lines(text: str) -> Iterator[str]:
    """A file that was torn and then joined to another has a record in the middle of a line."""
    for line in re.split(f"\n|(?={re.escape(_START)})", text):
        if line := line.strip("\ufeff \t\r"):
            yield line


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Creates the file if need be. Any number of processes may do this at once."""
    try:
        with path.open("ab+") as file, locked(file):
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            torn = file.read(1) not in (b"", b"\n")
            file.write(("\n" * torn + "".join(record.line + "\n" for record in records)).encode())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the records {path}: {getattr(error, 'strerror', error)}") from None
