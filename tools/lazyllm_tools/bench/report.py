"""The benchmark's tables, and its JSON."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import takewhile
from statistics import median
from typing import TYPE_CHECKING, Any

from lazyllm_tools.bench.race import Entrant
from lazyllm_tools.bench.worker import Run
from lazyllm_tools.bench.workloads import Workload
from lazyllm_tools.command_line import shortened

if TYPE_CHECKING:
    from lazyllm_tools.bench.profile import Profile

FORMAT_NAME = "lazyllm-trt benchmark"


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(median(values), min(values), max(values))

    def text(self, unit: str = "") -> str:
        decimals = 0 if self.median >= 100 else 1 if self.median >= 10 else 2 if self.median >= 0.1 else 4
        return f"{self.median:.{decimals}f}{unit} ({self.low:.{decimals}f}-{self.high:.{decimals}f})"


@dataclass(frozen=True)
class Speedup:
    """Each is of the ratios within a round. Under 1, the peer is faster."""

    first_token: Spread
    decode: Spread
    overall: Spread


@dataclass(frozen=True)
class Row:
    data: str
    prompt_tokens: int
    engine: str
    is_peer: bool
    first_token_s: Spread
    decode_tokens_per_s: Spread
    overall_s: Spread
    load_s: float
    peak_mb: float
    same_as_dense: float
    """The share of `dense`'s tokens, up to its end token, that come before the first difference."""
    speedups: dict[str, Speedup]
    """By peer."""
    rounds: list[Run]
    precision: str
    divergence: float | None

    @property
    def prompt(self) -> str:
        return f"{self.prompt_tokens} {shortened(self.data)}".strip()


def summarise(
    workloads: Sequence[Workload], entrants: Sequence[Entrant], end_tokens: Collection[int] = ()
) -> Iterator[Row]:
    """The first entrant is `dense`."""
    peers = [entrant for entrant in entrants if entrant.policy is None]
    for index, workload in enumerate(workloads):
        for entrant in entrants:
            runs, is_peer = entrant.runs[index], entrant.policy is None
            # onnxruntime-genai goes on past an end token only by never choosing one.
            answers = [
                [*takewhile(lambda token: token not in end_tokens, run.token_ids)] for run in entrants[0].runs[index]
            ]
            same, compared = sum(map(_leading_same, runs, answers)), sum(map(len, answers))
            yield Row(
                workload.name,
                workload.mean_tokens,
                entrant.name,
                is_peer,
                Spread.of([run.first_token_s for run in runs]),
                Spread.of([run.decode_rate for run in runs]),
                Spread.of([run.overall_s for run in runs]),
                entrant.load_s,
                entrant.peak_bytes[index] / 1e6,
                same / compared if compared else 1.0,
                {} if is_peer else {peer.name: _speedup(runs, peer.runs[index]) for peer in peers},
                runs,
                entrant.precision,
                entrant.divergence,
            )


def _leading_same(run: Run, dense: list[int]) -> int:
    return sum(takewhile(bool, (ours == theirs for ours, theirs in zip(run.token_ids, dense, strict=False))))


def _speedup(ours: Sequence[Run], theirs: Sequence[Run]) -> Speedup:
    def ratios(seconds: Callable[[Run], float]) -> Spread:
        return Spread.of([seconds(peer) / seconds(own) for own, peer in zip(ours, theirs, strict=True)])

    return Speedup(
        ratios(lambda run: run.first_token_s),
        ratios(lambda run: 1 / run.decode_rate),
        ratios(lambda run: run.overall_s),
    )


def times_table(rows: Sequence[Row]) -> list[list[str]]:
    times = "first token, s", "decode, tokens/s", "overall, s", "load, s"
    cells = [["prompt", "engine", "precision", "KL", *times, "peak MB", "as dense"]]
    for row in rows:
        spreads = (spread.text() for spread in (row.first_token_s, row.decode_tokens_per_s, row.overall_s))
        others = f"{row.load_s:.1f}", f"{row.peak_mb:.0f}", f"{row.same_as_dense:.0%}"
        divergence = "" if row.divergence is None else f"{row.divergence:.4f}"
        cells.append([row.prompt, shortened(row.engine), row.precision, divergence, *spreads, *others])
    shares = [[run.acceptance for run in row.rounds if run.acceptance is not None] for row in rows]
    if any(shares):
        for line, cell in zip(
            cells, ["drafts accepted", *(f"{median(each):.0%}" if each else "" for each in shares)], strict=True
        ):
            line.append(cell)
    return cells


def speedup_table(rows: Sequence[Row]) -> list[list[str]]:
    cells = [["prompt", "policy", "against", "first token", "decode", "overall"]]
    for row in rows:
        for peer, speedup in row.speedups.items():
            spreads = (spread.text("x") for spread in (speedup.first_token, speedup.decode, speedup.overall))
            cells.append([row.prompt, shortened(row.engine), peer, *spreads])
    return cells


def profile_table(profiled: Sequence[tuple[Row, "Profile"]]) -> list[list[str]]:
    parts = ["matmuls", "attention", "other kernels", "selection", "overhead", "(Python)"]
    cells = [["prompt", "policy", "first token, s", *parts, "matmuls, GFLOP/s"]]
    for row, each in profiled:
        seconds = each.products_s, each.attention_s, each.other_kernels_s, each.selection_s, each.overhead_s
        shares = (f"{part / each.first_token_s:.1%}" for part in (*seconds, each.python_s))
        rate = (
            f"{each.product_gflops:.0f}, {each.product_gflops / each.machine_gflops:.0%} of {each.machine_gflops:.0f}"
        )
        cells.append([row.prompt, shortened(row.engine), f"{each.first_token_s:.3g}", *shares, rate])
    return cells


def bandwidth_table(profiled: Sequence[tuple[Row, "Profile"]]) -> list[list[str]]:
    cells = [["prompt", "policy", "a decode step, ms", "reads, MB", "GB/s"]]
    for row, each in profiled:
        steps_per_s, limit = row.decode_tokens_per_s.median, each.machine_bytes_per_s
        rate = each.decode_bytes * steps_per_s
        figures = f"{1e3 / steps_per_s:.3g}", f"{each.decode_bytes / 1e6:,.1f}"
        cells.append(
            [row.prompt, shortened(row.engine), *figures, f"{rate / 1e9:.1f}, {rate / limit:.0%} of {limit / 1e9:.1f}"]
        )
    return cells


def to_json(setup: Mapping[str, Any], rows: Sequence[Row], profiled: Sequence[tuple[Row, "Profile"]]) -> str:
    profiles = [
        {"data": row.data, "prompt_tokens": row.prompt_tokens, "engine": row.engine, **asdict(each)}
        for row, each in profiled
    ]
    report = {"format": FORMAT_NAME, **setup, "results": list(map(asdict, rows)), "profiles": profiles}
    return json.dumps(report, indent=1) + "\n"
