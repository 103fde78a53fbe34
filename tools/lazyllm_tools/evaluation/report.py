"""The evaluation's three files, and its table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lazyllm_runtime.pruning.plan import PASSAGES_ROUTE
from lazyllm_runtime.pruning.policy import policy_to_json
from lazyllm_runtime.pruning.policy_names import DENSE
from lazyllm_runtime.writing import replace_text
from lazyllm_tools.command_line import require_report_path, shortened
from lazyllm_tools.evaluation.contenders import Contender
from lazyllm_tools.evaluation.journal import Outcomes
from lazyllm_tools.evaluation.records import Data
from lazyllm_tools.evaluation.summary import Row

FORMAT_NAME = "lazyllm-trt evaluation"


@dataclass(frozen=True)
class ReportFiles:
    report: Path

    def __post_init__(self) -> None:
        require_report_path(self.report, FORMAT_NAME)

    @property
    def plot(self) -> Path:
        return self.report.with_suffix(".png")

    @property
    def journal(self) -> Path:
        return self.report.with_suffix(".journal")


def write_report(
    path: Path,
    setup: Mapping[str, Any],
    contenders: Sequence[Contender],
    data: Data,
    outcomes: Sequence[Outcomes],
    rows: Sequence[Row],
    shape_rows: Sequence[Row],
) -> None:
    report = {
        "format": FORMAT_NAME,
        **setup,
        "policies": {each.name: policy_to_json(each.policy) for each in contenders},
        "tasks": {record.dataset: asdict(record.task) for record in data.records},
        "results": [asdict(row) for row in rows],
        "by_shape": [asdict(row) for row in shape_rows],
        "too_long": data.too_long,
        "records": [
            {
                "where": record.where,
                "dataset": record.dataset,
                "shape": record.shape,
                "prompt_tokens": len(record.prompt),
                "outcomes": {name: {"score": record.score(each.text), **asdict(each)} for name, each in own.items()},
            }
            for record, own in zip(data.records, outcomes, strict=True)
        ],
    }
    replace_text(path, json.dumps(report, indent=1) + "\n")


def difference_text(difference: float, interval: tuple[float, float] | None) -> str:
    return f"{difference:+z.1f}" + (f" ({interval[0]:+z.1f} to {interval[1]:+z.1f})" if interval else "")


def table(rows: Sequence[Row]) -> list[list[str]]:
    cells = [["set", "records", "policy", "score", "against dense (95%)", "first token", "overall", "computed"]]
    for row in rows:
        if row.policy == DENSE:
            records = f"{row.records}, and {row.too_long} too long" if row.too_long else str(row.records)
            against = ["", f"{row.mean_ttft_s:.2f} s", f"{row.mean_total_s:.2f} s"]
            cells.append(
                [f"{row.dataset} {row.shape}".strip(), records, row.policy, f"{row.score:.1f}", *against, "100%"]
            )
        else:
            against = [
                difference_text(row.difference, row.interval),
                f"{row.first_token_speedup:.2f}x",
                f"{row.overall_speedup:.2f}x",
            ]
            cells.append(["", "", shortened(row.policy), f"{row.score:.1f}", *against, f"{row.prompt_computed:.0%}"])
    optional = {
        "KL": ["" if row.divergence is None else f"{row.divergence:.3f}" for row in rows],
        "evidence kept": [_share_text(row.evidence_kept) for row in rows],
        "answer in documents": [_share_text(row.answer_in_documents) for row in rows],
        "drafts accepted": [_share_text(row.acceptance) for row in rows],
        "routes": [_routes_text(row.routes) for row in rows],
    }
    columns = [[heading, *column] for heading, column in optional.items() if any(column)]
    return [[*line, *more] for line, *more in zip(cells, *columns, strict=True)]


def _share_text(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _routes_text(routes: Mapping[str, int]) -> str:
    """Only where there was a choice."""
    chose = len(routes) > 1 or PASSAGES_ROUTE in routes
    return ", ".join(f"{route} {count}" for route, count in routes.items()) if chose else ""
