"""Many clients at once: each sends its next request as soon as it has its last answer."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lazyllm_tools.bench.race import Entrant
from lazyllm_tools.bench.report import FORMAT_NAME, Spread
from lazyllm_tools.bench.worker import LoadRun
from lazyllm_tools.bench.workloads import Workload
from lazyllm_tools.command_line import shortened


@dataclass(frozen=True)
class Latency:
    """In seconds, over all rounds. With fewer than 100 samples, `p99` is the slowest."""

    median: float
    p99: float
    samples: int

    @staticmethod
    def of(seconds: Sequence[float]) -> "Latency":
        return Latency(
            float(np.median(seconds)), float(np.quantile(seconds, 0.99, method="inverted_cdf")), len(seconds)
        )


@dataclass(frozen=True)
class LoadRow:
    data: str
    prompt_tokens: int
    engine: str
    is_peer: bool
    requests_per_s: Spread
    tokens_per_s: Spread
    first_token_s: Latency
    between_tokens_s: Latency
    speedups: dict[str, Spread]
    """By peer: the ratio of requests a second, within each round."""
    rounds: list[LoadRun]


def summarise(workloads: Sequence[Workload], entrants: Sequence[Entrant]) -> Iterator[LoadRow]:
    for index, workload in enumerate(workloads):
        peers = {each.name: each.load_runs[index] for each in entrants if each.policy is None}
        for entrant in entrants:
            rounds = entrant.load_runs[index]
            requests = [times for each in rounds for times in each.token_times_s]
            speedups = {
                name: Spread.of([theirs.seconds / ours.seconds for ours, theirs in zip(rounds, runs, strict=True)])
                for name, runs in peers.items()
                if entrant.policy is not None
            }
            yield LoadRow(
                workload.name,
                workload.mean_tokens,
                entrant.name,
                entrant.policy is None,
                Spread.of([len(each.token_times_s) / each.seconds for each in rounds]),
                Spread.of([sum(map(len, each.token_times_s)) / each.seconds for each in rounds]),
                Latency.of([times[0] for times in requests]),
                Latency.of([gap for times in requests for gap in np.diff(times)]),
                speedups,
                rounds,
            )


def table(rows: Sequence[LoadRow]) -> list[list[str]]:
    peers = [*dict.fromkeys(row.engine for row in rows if row.is_peer)]
    times = "first token, s: median, p99", "between tokens, s: median, p99"
    cells = [["prompt", "engine", "requests/s", "tokens/s", *times, *(f"against {name}" for name in peers)]]
    for row in rows:
        cells.append(
            [
                f"{row.prompt_tokens} {shortened(row.data)}".strip(),
                shortened(row.engine),
                row.requests_per_s.text(),
                row.tokens_per_s.text(),
                *(f"{each.median:.3g}, {each.p99:.3g}" for each in (row.first_token_s, row.between_tokens_s)),
                *("" if row.is_peer else row.speedups[name].text("x") for name in peers),
            ]
        )
    return cells


def to_json(setup: Mapping[str, Any], rows: Sequence[LoadRow]) -> str:
    return json.dumps({"format": FORMAT_NAME, **setup, "load": list(map(asdict, rows))}, indent=1) + "\n"
