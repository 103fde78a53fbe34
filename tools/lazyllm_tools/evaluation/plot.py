"""Accuracy against speed, a panel a data set."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lazyllm_tools.evaluation.report import FORMAT_NAME
from lazyllm_tools.evaluation.summary import Row

_COLUMNS = 3
_MAX_PANELS = 24


def plot(rows: Sequence[Row], path: Path) -> None:
    datasets = list(dict.fromkeys(row.dataset for row in rows))
    shown = datasets[:_MAX_PANELS]
    columns, lines = min(_COLUMNS, len(shown)), math.ceil(len(shown) / _COLUMNS)
    # Names are the user's: dollar signs are not mathematics, and the font may lack their letters.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(max(7, 4 * columns), 3.2 * lines + 1), layout="constrained")
        for index, dataset in enumerate(shown, 1):
            axes = figure.add_subplot(lines, columns, index)
            _panel(axes, [row for row in rows if row.dataset == dataset])
        names = [_short(row.policy) for row in rows if row.dataset == shown[0]]
        marks = [Line2D([], [], marker="o", linestyle="", color=f"C{index}") for index in range(len(names))]
        figure.legend(marks, names, loc="outside lower center", ncols=4, frameon=False)
        title = "Filled: first token. Hollow: overall. Bars: 95% interval of the difference from dense."
        figure.suptitle(title if shown == datasets else f"{title}\nThe first {len(shown)} sets.", fontsize="medium")
        figure.savefig(path, dpi=110, metadata={"Software": FORMAT_NAME})


def _panel(axes: Axes, rows: Sequence[Row]) -> None:
    dense = rows[0]
    axes.axhline(dense.score, color="0.75", linewidth=1, linestyle="--")
    for index, row in enumerate(rows):
        colour = f"C{index}"
        low, high = row.interval or (row.difference, row.difference)
        spread = [[max(0.0, row.difference - low)], [max(0.0, high - row.difference)]]
        axes.plot([row.overall_speedup, row.first_token_speedup], [row.score] * 2, "o:", color=colour, mfc="white")
        axes.errorbar(row.first_token_speedup, row.score, spread, fmt="o", color=colour, capsize=3)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, dense.score - 5), max(high, dense.score + 5))  # Or a tenth of a point would look large.
    axes.set(title=f"{_short(dense.dataset)} ({dense.records})", xlabel="speed-up over dense", ylabel=dense.metric)


def _short(name: str) -> str:
    return textwrap.fill(name, 36, max_lines=2, placeholder="...")
