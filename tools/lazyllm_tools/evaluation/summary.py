"""Scores with paired intervals, and speed-ups, for each data set and contender."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from lazyllm_runtime.pruning.policy_names import DENSE
from lazyllm_tools.evaluation.journal import Outcomes
from lazyllm_tools.evaluation.records import Data, Record
from lazyllm_tools.evaluation.superposed import holds_answer

_RESAMPLES = 4000
_FEWEST_RECORDS, _FEWEST_CHANGES = 20, 5
"""For an interval. With fewer, the bootstrap's is far too narrow."""


@dataclass(frozen=True)
class Row:
    dataset: str
    policy: str
    metric: str
    records: int
    too_long: int
    score: float
    difference: float
    """From dense, in points."""
    interval: tuple[float, float] | None
    """95%, of the difference. None for dense itself, and if the sample is too small."""
    first_token_speedup: float
    overall_speedup: float
    prefill_computed: float
    prompt_computed: float
    mean_ttft_s: float
    mean_total_s: float
    mean_new_tokens: float
    answer_in_documents: float | None = None
    """For Superposition Prompting, the share of records in which a chosen document holds an answer."""
    evidence_kept: float | None = None
    """Of the records with evidence, the share in which nine tenths of it passed two thirds of the layers in prefill."""
    divergence: float | None = None
    routes: dict[str, int] = field(default_factory=dict)
    """How many records took each."""
    shape: str = ""
    """Empty for the whole data set."""
    acceptance: float | None = None
    """The share of drafted tokens that were right."""


def summarise(data: Data, outcomes: Sequence[Outcomes], names: Sequence[str]) -> list[Row]:
    by_dataset: dict[str, list[tuple[Record, Outcomes]]] = {}
    for record, own in zip(data.records, outcomes, strict=True):
        by_dataset.setdefault(record.dataset, []).append((record, own))
    return [
        _row(name, results, len(data.too_long.get(dataset, [])))
        for dataset, results in by_dataset.items()
        for name in names
    ]


def summarise_shapes(data: Data, outcomes: Sequence[Outcomes], names: Sequence[str]) -> list[Row]:
    by_shape: dict[tuple[str, str], list[tuple[Record, Outcomes]]] = {}
    for record, own in zip(data.records, outcomes, strict=True):
        if record.shape:
            by_shape.setdefault((record.dataset, record.shape), []).append((record, own))
    return [replace(_row(name, results, 0), shape=shape) for (_, shape), results in by_shape.items() for name in names]


def paired_interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """A percentile bootstrap over records. Scores are mostly all or nothing, so they are far from normal."""
    if len(differences) < _FEWEST_RECORDS or np.count_nonzero(differences) < _FEWEST_CHANGES:
        return None
    generator, values = np.random.default_rng(0), np.array(differences)
    low, high = np.percentile([generator.choice(values, len(values)).mean() for _ in range(_RESAMPLES)], [2.5, 97.5])
    return float(low), float(high)


def _row(name: str, results: Sequence[tuple[Record, Outcomes]], too_long: int) -> Row:
    def mean(measure: str, of: str = name) -> float:
        return fmean(getattr(own[of], measure) for _, own in results)

    def mean_where_known(measure: str) -> float | None:
        known = [value for _, own in results if (value := getattr(own[name], measure)) is not None]
        return fmean(known) if known else None

    scores, dense_scores = ([record.score(own[each].text) for record, own in results] for each in (name, DENSE))
    differences = [score - dense for score, dense in zip(scores, dense_scores, strict=True)]
    first, _ = results[0]
    found = [holds_answer(record, chosen) for record, own in results if (chosen := own[name].documents)]
    return Row(
        dataset=first.dataset,
        policy=name,
        metric=first.task.metric,
        records=len(results),
        too_long=too_long,
        score=fmean(scores),
        difference=fmean(differences),
        interval=None if name == DENSE else paired_interval(differences),
        first_token_speedup=mean("ttft_s", DENSE) / mean("ttft_s"),
        overall_speedup=mean("total_s", DENSE) / mean("total_s"),
        prefill_computed=mean("prefill_computed"),
        prompt_computed=mean("prompt_computed"),
        mean_ttft_s=mean("ttft_s"),
        mean_total_s=mean("total_s"),
        mean_new_tokens=mean("new_tokens"),
        answer_in_documents=fmean(found) if found else None,
        evidence_kept=mean_where_known("evidence_kept"),
        divergence=mean_where_known("divergence"),
        routes=dict(Counter(own[name].route for _, own in results).most_common()),
        acceptance=mean("accepted_tokens") / drafted if (drafted := mean("drafted_tokens")) else None,
    )
