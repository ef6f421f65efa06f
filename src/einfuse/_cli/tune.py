"""`einfuse tune`: its progress, its table and its plot."""

import importlib.util
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console

from einfuse._base.errors import InputError, UnsupportedError
from einfuse._cli.terminal import counted, duration, plain, print_table, shortened

if TYPE_CHECKING:
    from einfuse._search.tuner import TuningResult, Watcher

_SECONDS_A_LINE = 10
_KERNELS_SHOWN = 20
_PLOT_FORMATS = (".pdf", ".png", ".svg")


@contextmanager
def live_progress(seconds: float) -> Iterator["Watcher"]:
    """On stderr: a bar that vanishes if that is a terminal, else a line now and then."""
    console, start, logged = Console(stderr=True), time.monotonic(), ("", 0.0)
    columns = progress.BarColumn(), progress.TimeElapsedColumn(), progress.TextColumn("{task.description}")
    # Redrawing takes a core from whatever is being timed, so it is done only between timings.
    with progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("reading the program", total=seconds)

        def watch(activity: str, trials: int, speedup: float) -> None:
            nonlocal logged
            elapsed, text = time.monotonic() - start, f"{activity}: {counted(trials, 'trial')}, about {speedup:.2f}x"
            bar.update(task, description=text, completed=min(elapsed, 0.99 * seconds), refresh=True)
            if not console.is_terminal and (activity != logged[0] or elapsed > logged[1] + _SECONDS_A_LINE):
                logged = activity, elapsed
                print(f"{elapsed:4.0f} s  {text}", file=sys.stderr, flush=True)

        with redirect_stdout(sys.stderr):  # Ray prints its warnings there
            yield watch


def show(result: "TuningResult", records: Path) -> None:
    def row(name: str, uses: str, trials: int, before: float, after: float) -> list[str]:
        return [shortened(name), uses, str(trials), duration(before), duration(after), f"{before / after:.2f}x"]

    shown = result.kernels[:_KERNELS_SHOWN]
    rows = [row(", ".join(x.nodes), str(x.uses), x.trials, x.default_seconds, x.tuned_seconds) for x in shown]
    rows.append(row("the whole model", "", result.trials, result.default_seconds, result.tuned_seconds))
    print_table(["kernel for", ">uses", ">trials", ">before", ">after", ">speed-up"], rows)
    kept = f"{counted(result.tuned_kernels, 'schedule')} and {counted(result.changed_decisions, 'decision')}"
    print("\n" + plain(f"{'Interrupted. ' * result.interrupted}Kept {kept} that beat the defaults, in {records}."))
    if result.failures:
        print(f"Failed trials: {', '.join(f'{count} {status}' for status, count in result.failures.items())}.")
    for note in result.notes:
        print(plain(note))


def check_plot(path: Path) -> None:
    """Before the search, so that minutes of it do not end in a refusal."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib, which comes with the extra `plot` of einfuse")
    if path.suffix.lower() not in _PLOT_FORMATS or not path.parent.is_dir():
        raise InputError(
            f"cannot draw {path}: it must be in a folder that exists, and end in {' or '.join(_PLOT_FORMATS)}"
        )


def plot(result: "TuningResult", path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(result.default_seconds * 1e3, color="gray", linestyle="--", label="default")
    elapsed, best = [point[0] for point in result.history], [point[1] * 1e3 for point in result.history]
    axes.step(elapsed[:-1], best[:-1], where="post", label="best so far, from kernels timed alone")
    axes.plot(elapsed[-1:], best[-1:], "o", label="kept, timed in the whole model")
    axes.set(xlabel="Elapsed time, s", ylabel="Time of a run, ms", xlim=(0, None))
    axes.legend(frameon=False)
    figure.savefig(path)
