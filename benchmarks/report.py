"""Prints rows of figures as they come, as a Markdown table, and saves them as JSON."""

import json
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]  # a figure that could not be measured is None


class Column(NamedTuple):
    """If it `is_summarised`, its geometric mean and its minimum follow the table, and a missing figure is a failure."""

    heading: str
    key: str
    spell: Callable[[Any], str] = str
    is_summarised: bool = False


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-2 else 1}f}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f}"


decimal, ratio, percent, scientific = "{:.2f}".format, "{:.2f}x".format, "{:.0%}".format, "{:.0e}".format

RACE_COLUMNS = (
    Column("einfuse, ms", "einfuse_seconds", milliseconds),
    Column("ONNX Runtime, ms", "ort_seconds", milliseconds),
    Column("OpenVINO, ms", "openvino_seconds", milliseconds),
    Column("vs faster peer", "speedup", ratio, is_summarised=True),
)
ERROR_COLUMN = Column("error", "error", scientific)


class Report:
    """Leaving its `with` block saves it, and ends the process with a failure if a summarised figure is missing."""

    def __init__(self, threads: int, path: Path | None) -> None:
        wanted = ("einfuse", "llama-cpp-python", "onnxruntime", "openvino", "torch")
        versions = {found.name: found.version for name in wanted for found in metadata.distributions(name=name)}
        self.data: Row = {"command": sys.argv[1:], "processor": processor(), "threads": threads, "versions": versions}
        self._path, self._has_failed = path, False
        print(f"{processor()}, threads: {threads}; {', '.join(f'{name} {v}' for name, v in versions.items())}")

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._path:
            self._path.write_text(json.dumps(self.data, indent=2) + "\n")
        if self._has_failed and kind is None:
            sys.exit("Some figures could not be measured, so the summary leaves them out.")

    def table(self, title: str, columns: Sequence[Column], rows: Iterable[Row]) -> list[Row]:
        widths = [max(len(column.heading), 6 if place else 20) for place, column in enumerate(columns)]

        def line(first: str, *cells: str) -> None:
            print(f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |", flush=True)

        print()
        line(*(column.heading for column in columns))
        line("-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:]))
        done: list[Row] = []
        table: Row = {"rows": done}
        self.data[title] = table
        for row in rows:
            done.append(row)
            line(*("failed" if row[column.key] is None else column.spell(row[column.key]) for column in columns))
        figures = {c.key: [row[c.key] for row in done if row[c.key] is not None] for c in columns if c.is_summarised}
        self._has_failed |= any(len(values) < len(done) for values in figures.values())
        summaries: dict[str, Callable[[list[float]], float]] = {
            "geometric mean": statistics.geometric_mean,
            "minimum": min,
        }
        for label, summarise in summaries.items():
            if summary := {key: summarise(values) for key, values in figures.items() if values}:
                table[label] = summary
                line(label, *(c.spell(summary[c.key]) if c.key in summary else "" for c in columns[1:]))
        return done


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()
