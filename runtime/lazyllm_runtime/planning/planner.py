"""From a prompt and a policy to a finished plan: split, score, choose, render what stays, and place the cuts."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.bundle.manifest import ModelShape
from lazyllm_runtime.cache.prefix_cache import shared_length
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.planning.choice import NEARLY_ALL, Choice, choose
from lazyllm_runtime.planning.pools import Candidate, Pool, read_pools
from lazyllm_runtime.planning.scorers.base import PassageScorer, Scoring
from lazyllm_runtime.planning.sources import Removals, Source
from lazyllm_runtime.planning.structure import removal
from lazyllm_runtime.planning.visual import visual_prompt_plan
from lazyllm_runtime.pruning.plan import PASSAGES_ROUTE, make_plan
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.results import Passage
from lazyllm_runtime.vision.visual_prompt import tiles_in

_SINK_TOKENS, _QUESTION_WINDOW = 16, 48
"""Up to these, `protect_first` and `protect_last` only steady the cuts, and hold no passage back."""
_QUOTED_CHARACTERS = 200
_BY_THE_POLICY = "the policy protects its tokens"


@dataclass(frozen=True)
class Verdict:
    candidate: Candidate
    score: float | None
    kept: bool
    reason: str
    is_protected: bool


class Planner:
    def __init__(
        self, scorer: PassageScorer, tokenizer: Tokenizer | None, shape: ModelShape, registers: Adapters | None = None
    ) -> None:
        self.scorer, self._tokenizer, self._shape, self._registers = scorer, tokenizer, shape, registers

    def plan(
        self, source: Source, policy: Policy, decode_steps: int, query: str | None, scoring: Scoring
    ) -> PlannedPrompt:
        """It depends on no cache. `WarmPrefixes` may then find a cheaper way to run it."""
        if tiles_in(source.token_ids):
            planned = visual_prompt_plan(source, policy, decode_steps, self._shape, self._registers)
            return replace(planned, tokenizer=self._tokenizer, salt=scoring.salt)
        sent, routing = np.array(source.token_ids), policy.routing
        verdicts, reason = list[Verdict](), ""
        if routing and routing.least_chance is not None:
            verdicts, reason = self._verdicts(source, policy, query, scoring)
        verdicts, removals, given = _within_protection(source, verdicts, policy)
        if removals and routing:
            cuts = () if routing.min_keep is None else policy.cuts
            least = max(policy.min_keep, routing.min_keep or 0)
            policy = replace(policy, cuts=cuts, min_keep=least, min_prompt_tokens=routing.shortest_to_cut)
        policy = source.protecting(policy, given, removals) if policy.cuts else policy
        plan = make_plan(policy, self._shape.layers, len(given), decode_steps)
        return PlannedPrompt(
            sent,
            replace(plan, route=PASSAGES_ROUTE if removals else plan.route, reason=_reason(verdicts, reason)),
            self._tokenizer,
            salt=scoring.salt,
            given_ids=np.array(given) if removals else None,
            passages=tuple(_passage(source, each) for each in verdicts),
        )

    def threshold(self, policy: Policy) -> float:
        assert policy.routing
        return policy.routing.threshold_for(self.scorer.threshold)

    def choices(self, source: Source, policy: Policy, query: str | None, scoring: Scoring) -> list[tuple[Pool, Choice]]:
        assert policy.routing
        scoring = replace(scoring, is_vouched_for=policy.routing.trusting or query is not None)
        pools = sorted(read_pools(source, query, scoring.check_cancelled), key=lambda pool: pool.decided_at)
        found, is_long = [], False
        for pool in pools:
            scoring.check_cancelled()
            # What was too short to prune stays so as the chat grows, and its cached prefix with it.
            is_long = is_long or source.length_through(pool.decided_at) >= policy.min_prompt_tokens
            own = pool if is_long else replace(pool, doubt=_too_short(policy))
            found.append((own, choose(own, self.scorer, scoring)))
        return found

    def _verdicts(
        self, source: Source, policy: Policy, query: str | None, scoring: Scoring
    ) -> tuple[list[Verdict], str]:
        """With the question that passages were chosen for, or the reason that none was dropped."""
        if len(source.token_ids) < policy.min_prompt_tokens:
            return [], _too_short(policy)
        verdicts, threshold = list[Verdict](), self.threshold(policy)
        asked, doubt = "", "the prompt is not made of passages"
        for pool, choice in self.choices(source, policy, query, scoring):
            kept = choice.kept(threshold).tolist()
            scores = [None] * len(kept) if choice.scores is None else choice.scores.tolist()
            protected = (bool(each.protection) for each in pool.candidates)
            verdicts += map(Verdict, pool.candidates, scores, kept, choice.reasons(threshold), protected)
            doubt = choice.doubt or NEARLY_ALL
            if pool.question and not all(kept):
                asked = pool.question.text
        verdicts.sort(key=lambda each: (each.candidate.message, each.candidate.element.span))
        return verdicts, asked or doubt


def removals_of(source: Source, dropped: Iterable[Candidate]) -> Removals:
    by_message: dict[int, list[Candidate]] = {}
    for each in sorted(dropped, key=lambda each: each.element.span):
        by_message.setdefault(each.message, []).append(each)
    return {
        index: removal([each.element for each in own], source.messages[index].content)
        for index, own in by_message.items()
    }


def _within_protection(
    source: Source, verdicts: list[Verdict], policy: Policy
) -> tuple[list[Verdict], Removals, list[int]]:
    """Brings back the fewest passages at each end that leave the policy's first and last tokens as they were sent."""
    dropped = [each.candidate for each in verdicts if not each.kept]
    if not dropped:
        return verdicts, {}, source.token_ids
    if policy.protect_first > _SINK_TOKENS:
        dropped = _sparing(source, dropped, policy.protect_first, 1)
    if policy.protect_last > _QUESTION_WINDOW:
        dropped = _sparing(source, dropped, policy.protect_last, -1)
    still, removals = set(map(id, dropped)), removals_of(source, dropped)
    brought_back = partial(replace, kept=True, reason=_BY_THE_POLICY, is_protected=True)
    verdicts = [each if each.kept or id(each.candidate) in still else brought_back(each) for each in verdicts]
    return verdicts, removals, source.without(removals)


def _sparing(source: Source, dropped: list[Candidate], count: int, step: int) -> list[Candidate]:
    """Those that can go and leave `count` tokens as they are: the first ones if `step` is 1, the last if it is -1."""
    sent, ordered = np.array(source.token_ids[::step]), dropped[::step]

    def is_enough(back: int) -> bool:
        given = source.without(removals_of(source, ordered[back:]))
        return shared_length(sent, np.array(given[::step])) >= min(count, len(sent))

    return dropped if is_enough(0) else ordered[bisect_left(range(len(ordered)), True, key=is_enough) :][::step]


def _too_short(policy: Policy) -> str:
    return f"the prompt is under {policy.min_prompt_tokens} tokens"


def _reason(verdicts: list[Verdict], asked_or_doubt: str) -> str:
    free = [each for each in verdicts if not each.is_protected]
    if all(each.kept for each in free):
        return _BY_THE_POLICY if any(each.reason == _BY_THE_POLICY for each in verdicts) else asked_or_doubt
    quoted = asked_or_doubt[:_QUOTED_CHARACTERS]
    return f"{sum(each.kept for each in free)} of {len(free)} passages were kept for: {quoted}"


def _passage(source: Source, verdict: Verdict) -> Passage:
    span, message = verdict.candidate.element.span, verdict.candidate.message
    return Passage(
        message if source.is_chat else None,
        (span.start, span.stop),
        verdict.score,
        verdict.kept,
        verdict.reason,
        span.text,
    )
