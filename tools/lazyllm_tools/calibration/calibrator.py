"""The calibrations: the bundle's own policies from probes, and one policy from the user's prompts."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from statistics import fmean, median

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.hybrid import suited_to
from lazyllm_runtime.pruning.plan import CUTS_ROUTE, PASSAGES_ROUTE
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import DEFAULT, RETRIEVAL, stored_default
from lazyllm_tools.calibration.budget import Budget, cpu_prefill_seconds, layer_weights
from lazyllm_tools.calibration.cases import ANSWER_TOKENS, PROBE_TOKENS, ROUND, Case, ProbeCase, RecordCase, probe_cases
from lazyllm_tools.calibration.ladders import (
    SHORTEST_PRUNED_PROMPT,
    default_ladder,
    full_ladder,
    routing_ladder,
    with_routing,
)
from lazyllm_tools.calibration.probes import LOOKUP, QUESTION
from lazyllm_tools.calibration.recall import Recall, RecallFit, fit_threshold
from lazyllm_tools.calibration.search import Fit, Limit, Search
from lazyllm_tools.calibration.survey import AttentionRecorder, Survey
from lazyllm_tools.evaluation.records import Data, Record

FEWEST_RECORDS = 9

# Probes are few, so the held-out ones alone overrule only by more than their noise.
_CUTS_LIMIT, _PASSAGES_LIMIT = Limit(3, 0, -1), Limit(2, 0, -1, drops_distractors=True)
_ROUNDS, _ROUNDS_IF_LARGE = 4, 2
"""Half are held out. The number never follows the clock, so a busy machine fits the same policies as an idle one."""
_LARGE_WEIGHTS = 10**9
"""On a CPU."""
_SECOND_LOOK_ROUNDS = 4
_SURVEY_ROUNDS = 2
"""With the user's records."""
_CUTS_PASSES, _PASSAGES_PASSES = 0.8, 0.4
_PASSES_PER_PROBE = 1.8
_PASSES_PER_RECORD = 5
"""Dense passes' worth of time: for one case on each route, and for each over the whole calibration."""
_LEAST_DENSE_SCORE = 10


class Calibrator:
    def __init__(self, bundle: Bundle, load: Callable[[], Model], on_cpu: bool, budget: Budget) -> None:
        self._manifest, self._shape = bundle.manifest, bundle.manifest.shape
        self._load, self._on_cpu, self._budget = load, on_cpu, budget
        if "tokenizer.json" not in bundle.manifest.files:
            raise LazyLLMError("this bundle has no tokenizer, so calibration cannot write probes for it")
        self._probe_tokens = min(PROBE_TOKENS, self._shape.max_context - ANSWER_TOKENS)
        self._survey = Survey()

    def fit_to_probes(self) -> dict[str, Fit]:
        if reason := self._reason_not_to_prune():
            return dict.fromkeys([DEFAULT, RETRIEVAL], Fit(Policy(), note=reason))
        is_large = self._on_cpu and layer_weights(self._manifest) > _LARGE_WEIGHTS
        count = (_ROUNDS_IF_LARGE if is_large else _ROUNDS) * len(ROUND)
        model = self._model_if_affordable(count * _PASSES_PER_PROBE)
        probes = probe_cases(model, self._probe_tokens)
        cases, spare = (
            list(islice(probes, count)),
            cache(lambda: list(islice(probes, _SECOND_LOOK_ROUNDS * len(ROUND)))),
        )
        fitting, held_out = cases[: count // 2], cases[count // 2 :]
        for_cuts = self._search("the cuts", _for_cuts(fitting), _for_cuts(held_out), _CUTS_LIMIT, _CUTS_PASSES)
        asking = ([case for case in part if case.kind in (QUESTION, LOOKUP)] for part in (fitting, held_out))
        for_passages = self._search("dropping passages", next(asking), next(asking), _PASSAGES_LIMIT, _PASSAGES_PASSES)
        for_passages = replace(
            for_passages, more_like=lambda like: [each for each in spare() if each.group == like.group]
        )
        self._budget.expect(count)
        self._look(fitting, count * _PASSES_PER_PROBE)
        if fmean(case.dense.score for case in fitting if case.probe.answer) < _LEAST_DENSE_SCORE:
            reason = "the dense model answers too few probes to show what is safe, so it stays dense"
            return dict.fromkeys([DEFAULT, RETRIEVAL], Fit(Policy(), note=reason))
        for case in held_out:
            self._budget.step("Dense answers")
            _ = case.dense
        cuts = for_cuts.climb(self._suited(default_ladder(self._survey, self._shape)))
        passages = for_passages.climb(routing_ladder(cuts.policy))
        routes = {CUTS_ROUTE: cuts, PASSAGES_ROUTE: passages}
        default = Fit(
            with_routing(cuts.policy, passages.policy.routing, trusting=False),
            [replace(row, route=route) for route, fit in routes.items() for row in fit.held_out],
            "; ".join(filter(None, [cuts.note, passages.note])),
            [*cuts.warnings, *passages.warnings, *_unjudged(cases)],
        )
        return {DEFAULT: default, RETRIEVAL: Fit(with_routing(cuts.policy, passages.policy.routing, trusting=True))}

    def fit_to_records(self, name: str, records: Sequence[Record], max_loss: float) -> Fit:
        if len(records) < FEWEST_RECORDS:
            raise LazyLLMError(
                f"fitting needs at least {FEWEST_RECORDS} prompts that fit, and there are {len(records)}"
            )
        if reason := self._reason_not_to_prune():
            return Fit(Policy(), note=reason)
        survey_probes = _SURVEY_ROUNDS * len(ROUND)
        mean_length = fmean(len(record.prompt) for record in records) / self._probe_tokens
        fewest_passes = survey_probes + FEWEST_RECORDS * _PASSES_PER_RECORD * mean_length
        model = self._model_if_affordable(fewest_passes)
        self._budget.expect(survey_probes)
        self._budget.expect(2 * len(records), mean_length)  # Dense, and one candidate.
        self._look(list(islice(probe_cases(model, self._probe_tokens), survey_probes)), fewest_passes)

        cases: list[RecordCase] = []
        for record in random.Random(0).sample(records, len(records)):
            if len(cases) >= FEWEST_RECORDS and (_PASSES_PER_RECORD - 1) * _usual_seconds(cases) > self._budget.left_s:
                break
            self._budget.step("Dense answers", mean_length)
            cases.append(case := RecordCase(model, record))
            _ = case.dense

        if (score := fmean(case.dense.score for case in cases)) < _LEAST_DENSE_SCORE:
            advice = "too little to show what is safe, so it stays dense; check the task's template and metric"
            return Fit(Policy(), note=f"the dense model scores {score:.1f} of 100 on these prompts, {advice}")
        longest = max(len(case.prompt) for case in cases)
        candidates = self._suited(full_ladder(self._survey, self._shape))
        work = {policy: sum(case.prefill_work(policy) for case in cases) for policy in candidates}
        dense_work = self._shape.layers * sum(len(case.prompt) for case in cases)
        ladder = sorted((policy for policy in work if work[policy] < dense_work), key=work.__getitem__)
        if not ladder:
            return Fit(
                Policy(), note=f"at up to {longest} tokens, the prompts are too short to prune, so it stays dense"
            )
        third = len(cases) // 3
        self._budget.expect(len(cases) - 2 * len(records), mean_length)
        fit = self._search(repr(name), cases[third:], cases[:third], Limit(max_loss, 1), mean_length).climb(ladder)
        if fit.policy == Policy():
            fit = replace(fit, note=f"{fit.note}, so it stays dense")
        if len(cases) < len(records):
            used = f"the time budget allowed {len(cases)} of the {len(records)} prompts"
            fit = replace(fit, note="; ".join(filter(None, [fit.note, used])))
        return fit

    def fit_to_recall(self, recall: Recall, data: Data) -> RecallFit:
        return fit_threshold(recall, data, stored_default(self._manifest), lambda: self._model, self._budget)

    def _suited(self, ladder: Sequence[Policy]) -> list[Policy]:
        return list(dict.fromkeys(suited_to(self._manifest, policy) for policy in ladder))

    def _reason_not_to_prune(self) -> str | None:
        if self._probe_tokens < SHORTEST_PRUNED_PROMPT + 128:
            return f"a context of {self._shape.max_context} tokens is too short for pruning to pay, so it stays dense"
        return None

    def _model_if_affordable(self, passes: float) -> Model:
        if self._on_cpu:
            self._budget.require(passes * cpu_prefill_seconds(self._manifest, self._probe_tokens))
        return self._model

    @cached_property
    def _model(self) -> Model:
        return self._load()

    def _look(self, cases: Sequence[ProbeCase], passes_in_all: float) -> None:
        times = []
        for case in cases:
            self._budget.step("Watching the dense model")
            with self._model.engine.observed_by(recorder := AttentionRecorder()):
                times.append(case.dense.seconds)
            self._survey.add(case, recorder.attention)
            self._budget.forecast(times, passes_in_all - len(times))

    def _search(
        self, name: str, fitting: Sequence[Case], held_out: Sequence[Case], limit: Limit, passes: float
    ) -> Search:
        self._budget.expect(len(fitting) + len(held_out), passes)
        return Search(name, fitting, held_out, limit, self._budget, passes)


def _usual_seconds(cases: Sequence[Case]) -> float:
    """For a dense pass of them all, at the median pace, which a few slow steps do not move."""
    return median(case.dense.seconds / len(case.prompt) for case in cases) * sum(len(case.prompt) for case in cases)


def _unjudged(cases: Sequence[ProbeCase]) -> list[str]:
    judged = {case.shape for case in cases if case.telling}
    return [
        f"the dense model answered no probe of the kind 'question {shape}', so they show nothing about pruning"
        for shape in dict.fromkeys(case.shape for case in cases if case.shape and case.shape not in judged)
    ]


def _for_cuts(cases: Sequence[ProbeCase]) -> list[ProbeCase]:
    """Questions seldom take the cuts, so half of them will do: every shape, once in two rounds."""
    questions = [case for case in cases if case.kind == QUESTION]
    shapes = len({case.shape for case in questions})
    return [case for case in cases if case not in questions[max(shapes, len(questions) // 2) :]]
