"""Climb a ladder of policies until one keeps the answers, and measure it on cases that did not choose it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from lazyllm_runtime.pruning.policy import Policy
from lazyllm_tools.calibration.budget import Budget
from lazyllm_tools.calibration.cases import Case, Measure
from lazyllm_tools.evaluation.summary import paired_interval

Results = list[tuple[Case, Measure]]

_FEWEST_TO_GIVE_UP = 6
_MOST_TO_DOUBT = 4
_MOST_LOSS = 10
"""In points, on any kind or shape of prompt."""
_SWING = 20
"""How far one prompt's score moves, either way, when only its distractors change."""


@dataclass(frozen=True)
class Measured:
    kind: str
    prompts: int
    dense_score: float
    score: float
    interval: tuple[float, float] | None
    """95%, of the difference from dense. None if the sample is too small."""
    prefill_work: float | None = None
    """As a share of dense's tokens x layers. It is counted, not timed, so a busy machine reports the same."""
    route: str = ""


@dataclass(frozen=True)
class Fit:
    policy: Policy
    held_out: list[Measured] = field(default_factory=list)
    """For each kind of prompt."""
    note: str = ""
    warnings: list[str] = field(default_factory=list)
    """Each rests on a few prompts, so they are stored, and the report gives one line of advice in their place."""


@dataclass(frozen=True)
class Limit:
    points: float
    margin: float = 0
    """Standard errors to add to the loss on the fitting cases before it is compared."""
    held_out_margin: float = 0
    drops_distractors: bool = False

    def errors_allowed(self, prompts: int) -> int:
        """Standard errors. Among several small groups whose scores swing, one is usually past the first by chance."""
        return 2 if self.drops_distractors and prompts < _FEWEST_TO_GIVE_UP else 1

    def for_a_group(self, prompts: int) -> float:
        """Two standard errors of the swing are allowed where it is expected, and for a single prompt."""
        noise = 2 * _SWING / prompts**0.5 if self.drops_distractors or prompts == 1 else 0
        return max(self.points, _MOST_LOSS, noise)


@dataclass(frozen=True)
class Search:
    name: str
    fitting: Sequence[Case]
    held_out: Sequence[Case]
    limit: Limit
    budget: Budget
    passes: float
    """Dense passes' worth of time that a case takes. The budget already expects one candidate's cases."""
    more_like: Callable[[Case], Sequence[Case]] | None = None
    """Unseen cases of the same kind and shape, for a second look at a loss that may be noise."""

    def climb(self, ladder: Sequence[Policy]) -> Fit:
        points, turned_down = self.limit.points, 0
        notes: list[str] = []
        self.budget.expect(-len(self.fitting) - len(self.held_out), self.passes)
        for rung, policy in enumerate(ladder, 1):
            description = f"Trying {self.name}, candidate {rung}"
            self.budget.expect(len(self.fitting) + len(self.held_out), self.passes)
            results = self._try(description, policy, self.fitting, may_give_up=True)
            results += self._second_look(description, policy, results)
            if not _within(results, self.limit, self.limit.margin):
                self.budget.expect(-len(self.held_out), self.passes)
            else:
                results += (held := self._try(description, policy, self.held_out, may_give_up=False))
                results += self._second_look(description, policy, results)
                # Together too, as a kind has too few held-out cases to be judged alone.
                if held and _loss(held, self.limit.held_out_margin) <= points and _within(results, self.limit, 0):
                    flattered = f"held-out prompts turned down {turned_down} of the candidates, so are not unseen"
                    rows = [_measured(kind, part, policy) for kind, part in _grouped(held, _kind).items()]
                    return Fit(policy, rows, flattered if turned_down else "", self._warnings(results))
                turned_down += 1
            if results:
                group, part = max(_groups(results).items(), key=lambda item: _loss(item[1], 0))
                notes.append(f"for {self.name}, candidate {rung} {_lost(group, part)}")
        notes.append(f"no candidate for {self.name} stayed within {points:g} points of dense")
        return Fit(Policy(), note="; ".join(notes[-2:]))

    def _try(self, description: str, policy: Policy, cases: Sequence[Case], may_give_up: bool) -> Results:
        results: Results = []
        for done, case in enumerate(cases, 1):
            self.budget.step(description, self.passes)
            if case.telling:
                results.append((case, case.measure(policy)))
            if may_give_up and len(results) >= _FEWEST_TO_GIVE_UP and _loss(results, -2) > self.limit.points:
                self.budget.expect(done - len(cases), self.passes)
                break
        return results

    def _second_look(self, description: str, policy: Policy, results: Results) -> Results:
        """A few cases may lose on noise alone, so more like them are added before a rung is turned down."""
        is_hopeless = len(results) >= _FEWEST_TO_GIVE_UP and _loss(results, -2) > self.limit.points
        if not self.more_like or is_hopeless:
            return []
        seen, is_past = {case for case, _ in results}, results and _mean_loss(results, 0) > self.limit.points
        losing = {kind for kind, part in _grouped(results, _kind).items() if is_past and _loss(part, 0) > 0}
        fresh = [
            case
            for part in _grouped(results, _shape).values()
            if part[0][0].kind in losing or (len(part) <= _MOST_TO_DOUBT and not _group_within(part, self.limit))
            for case in self.more_like(part[0][0])
            if case not in seen
        ]
        self.budget.expect(len(fresh), self.passes)
        return self._try(description, policy, fresh, may_give_up=False)

    def _warnings(self, results: Results) -> list[str]:
        return [
            f"{self.name} {_lost(group, part)}, which may be noise"
            for group, part in _groups(results).items()
            if _loss(part, 0) > self.limit.points
        ]


def _lost(group: str, results: Results) -> str:
    prompts = "1 prompt" if len(results) == 1 else f"{len(results)} prompts"
    return f"lost {_loss(results, 0):.1f} points on {prompts} of the kind {group!r}"


def _within(results: Results, limit: Limit, margin: float) -> bool:
    if not results or _mean_loss(results, margin) > limit.points:
        return False
    return all(_group_within(part, limit) for part in _groups(results).values())


def _mean_loss(results: Results, margin: float) -> float:
    """A kind that gains counts as level, so that it hides no loss on another."""
    return sum(len(part) * max(0, _loss(part, margin)) for part in _grouped(results, _kind).values()) / len(results)


def _group_within(group: Results, limit: Limit) -> bool:
    is_surely_past = len(group) >= 3 and _loss(group, -limit.errors_allowed(len(group))) > limit.points
    return not is_surely_past and _loss(group, 0) <= limit.for_a_group(len(group))


def _loss(results: Results, margin: float) -> float:
    losses = [case.dense.score - measure.score for case, measure in results]
    return fmean(losses) + (margin * stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else 0.0)


def _groups(results: Results) -> dict[str, Results]:
    """Each kind, and each shape of a kind."""
    return _grouped(results, _kind) | _grouped([each for each in results if each[0].shape], _shape)


def _kind(case: Case) -> str:
    return case.kind


def _shape(case: Case) -> str:
    return case.group


def _grouped(results: Results, key: Callable[[Case], str]) -> dict[str, Results]:
    groups: dict[str, Results] = {}
    for case, measure in results:
        groups.setdefault(key(case), []).append((case, measure))
    return groups


def _measured(kind: str, results: Results, policy: Policy) -> Measured:
    dense, pruned = [case.dense for case, _ in results], [measure for _, measure in results]
    return Measured(
        kind,
        len(results),
        fmean(each.score for each in dense),
        fmean(each.score for each in pruned),
        paired_interval([after.score - before.score for before, after in zip(dense, pruned, strict=True)]),
        sum(case.prefill_work(policy) for case, _ in results) / sum(case.prefill_work(Policy()) for case, _ in results),
    )
