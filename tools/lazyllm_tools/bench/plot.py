"""First token, decode rate and peak memory, a bar an engine."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from lazyllm_tools.bench.report import FORMAT_NAME, Row, Spread
from lazyllm_tools.command_line import shortened

_PANELS: dict[str, Callable[[Row], Spread]] = {
    "first token, s (lower is better)": lambda row: row.first_token_s,
    "decode, tokens/s (higher is better)": lambda row: row.decode_tokens_per_s,
    "peak memory, MB": lambda row: Spread.of([row.peak_mb]),
}


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    engines = list(dict.fromkeys((row.engine, row.is_peer) for row in rows))
    width = 0.85 / len(engines)
    # Names are the user's: dollar signs are not mathematics, and the font may lack their letters.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(12, 4.2), layout="constrained")
        for axes, (label, measure) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
            bars = []
            for index, (_, is_peer) in enumerate(engines):
                own = rows[index :: len(engines)]
                middle, low, high = np.array([[each.median, each.low, each.high] for each in map(measure, own)]).T
                places = np.arange(len(own)) + (index - (len(engines) - 1) / 2) * width
                errors, hatch = [middle - low, high - middle], "//" if is_peer else None
                bars.append(axes.bar(places, middle, width, yerr=errors, hatch=hatch, edgecolor="white", ecolor="0.3"))
            axes.set_xticks(range(len(own)), [row.prompt.replace(" ", "\n", 1) for row in own])
            axes.set(title=label, xlabel="prompt tokens")
        names = [shortened(name) for name, _ in engines]
        figure.legend(bars, names, loc="outside lower center", ncols=6, frameon=False)
        figure.suptitle(f"{title}. Hatched: peers. Lines: the range of the rounds.", fontsize="medium")
        figure.savefig(path, dpi=100, metadata={"Software": FORMAT_NAME})
