"""Climb a ladder of policies until one keeps the answers, and measure it on cases that did not choose it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from lazyllm_runtime.pruning.policy import Policy
from lazyllm_tools.calibration.budget import Budget
from lazyllm_tools.calibration.cases import Case, Measure
from lazyllm_tools.evaluation.summary import paired_interval

Results = list[tuple[Case, Measure]]

_FEWEST_TO_GIVE_UP = 6


@dataclass(frozen=True)
class Measured:
    kind: str
    prompts: int
    dense_score: float
    score: float
    interval: tuple[float, float] | None
    """95%, of the difference from dense."""
    first_token_speedup: float
    overall_speedup: float


@dataclass(frozen=True)
class Fit:
    policy: Policy
    held_out: list[Measured] = field(default_factory=list)
    """All kinds together, then each."""
    note: str = ""


@dataclass(frozen=True)
class Limit:
    points: float
    margin: float
    """Standard errors to add to a measured loss before it is compared."""
    held_out_margin: float


def search(
    name: str, ladder: Sequence[Policy], fitting: Sequence[Case], held_out: Sequence[Case], limit: Limit, budget: Budget
) -> Fit:
    turned_down = 0
    for rung, policy in enumerate(ladder, 1):
        results = _try(f"{name}: candidate {rung} of {len(ladder)}", policy, fitting, limit, budget)
        if results is None or not _within(results, limit.points, limit.margin):
            continue
        results = _try(f"{name}: held-out prompts", policy, held_out, None, budget)
        assert results is not None
        if _within(results, limit.points, limit.held_out_margin):
            kinds = _by_kind(results)
            parts = {"all": results, **kinds} if len(kinds) > 1 else kinds
            note = f"the held-out prompts turned down {turned_down} faster, so their figures flatter this one a little"
            return Fit(policy, [_measured(kind, part) for kind, part in parts.items()], note if turned_down else "")
        turned_down += 1
    return Fit(Policy(), note=f"no pruning stayed within {limit.points:g} points of dense, so it stays dense")


def _try(
    description: str, policy: Policy, cases: Sequence[Case], limit: Limit | None, budget: Budget
) -> Results | None:
    """None as soon as the policy is plainly over the limit."""
    results: Results = []
    for index, case in enumerate(cases):
        budget.step(description, index, len(cases))
        if case.telling:
            results.append((case, case.measure(policy)))
        if limit and len(results) >= _FEWEST_TO_GIVE_UP and _loss(results, -2) > limit.points:
            return None
    return results


def _within(results: Results, points: float, margin: float) -> bool:
    """Gains on one kind of prompt must not hide a plain loss on another."""
    kinds = [part for part in _by_kind(results).values() if len(part) > 2]
    return (
        bool(results)
        and _loss(results, margin) <= points
        and all(_loss(part, min(margin, 0) - 1) <= points for part in kinds)
    )


def _loss(results: Results, margin: float) -> float:
    losses = [case.dense.score - measure.score for case, measure in results]
    return fmean(losses) + (margin * stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else 0.0)


def _by_kind(results: Results) -> dict[str, Results]:
    kinds: dict[str, Results] = {}
    for case, measure in results:
        kinds.setdefault(case.kind, []).append((case, measure))
    return kinds


def _measured(kind: str, results: Results) -> Measured:
    dense, pruned = [case.dense for case, _ in results], [measure for _, measure in results]
    return Measured(
        kind,
        len(results),
        fmean(each.score for each in dense),
        fmean(each.score for each in pruned),
        paired_interval([after.score - before.score for before, after in zip(dense, pruned, strict=True)]),
        sum(each.ttft_s for each in dense) / sum(each.ttft_s for each in pruned),
        sum(each.total_s for each in dense) / sum(each.total_s for each in pruned),
    )
