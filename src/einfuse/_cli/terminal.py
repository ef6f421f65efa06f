"""Printing. Names come from models that anyone may have written, so no text is taken as markup or as escapes."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from einfuse._build.settings import Progress

_PIPE_WIDTH = 160
_LONG_COMPILE = 2  # seconds


def plain(text: str) -> str:
    """`text` on one line, with each character that a terminal would act on spelt as an escape."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.expandtabs().split("\n")))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with `>` is that of a column aligned to the right."""
    columns = [
        Column(heading.removeprefix(">"), justify="right" if heading.startswith(">") else "left", overflow="fold")
        for heading in headings
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def amount(number: float, unit: str) -> str:
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.1f} {prefix}{unit}"
    return f"{number:.0f} {unit}"


def shortened(text: str, most: int = 48) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@contextmanager
def compile_progress() -> Iterator[Progress]:
    """On stderr: a bar that vanishes if that is a terminal, else a line for each activity once a compile is long."""
    console = Console(stderr=True)
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TimeElapsedColumn()
    start, logged = time.monotonic(), set[str]()
    bar = progress.Progress(*columns, console=console, transient=True)
    with bar if console.is_terminal else nullcontext():
        task = bar.add_task("compiling", total=None)

        def report(activity: str, done: int, total: int) -> None:
            bar.update(task, description=activity, completed=done, total=total)
            if not console.is_terminal and activity not in logged and time.monotonic() - start > _LONG_COMPILE:
                logged.add(activity)
                print(f"compiling: {activity}", file=sys.stderr, flush=True)

        yield report
