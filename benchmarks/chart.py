"""Draws the race of the models. The background is transparent, and every colour reads on both white and near-black."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.engines import PEERS
from benchmarks.report import Row

_INK = "#767d86"
_COLOURS = {"einfuse": "#e8590c", "ort": "#4c8bd9", "openvino": "#8f98a3"}
_BAR = 0.26


def draw(rows: Sequence[Row], caption: str, path: Path) -> None:
    """The format follows the suffix of `path`."""
    rows = [row for row in rows if row["speedup"] is not None]
    style = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK)
    with matplotlib.rc_context(style | {"svg.hashsalt": "einfuse"}):
        figure = Figure((8, 1.3 + 0.62 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for place, (engine, label) in enumerate(({"einfuse": "einfuse"} | PEERS).items()):
            ran = {y: row for y, row in enumerate(rows) if row[f"{engine}_seconds"] is not None}
            # From the ratios taken turn by turn, so that the bars agree with the table.
            speeds = [row["speedup"] / row.get(f"speedup_over_{engine}", 1) for row in ran.values()]
            bars = axes.barh(
                [y + (place - 1) * _BAR for y in ran], speeds, _BAR * 0.9, color=_COLOURS[engine], label=label
            )
            labels = [f"{row[f'{engine}_seconds'] * 1e3:.1f} ms" for row in ran.values()]
            if engine == "einfuse":
                labels = [f"{speed:.2f}x, {time}" for speed, time in zip(speeds, labels, strict=True)]
                axes.bar_label(bars, labels, padding=4, fontsize=9, color=_COLOURS[engine], fontweight="bold")
            else:
                axes.bar_label(bars, labels, padding=4, fontsize=8)
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.margins(x=0.22)
        axes.set_xlabel(f"Speed relative to the faster peer (longer is better)\n{caption}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)
