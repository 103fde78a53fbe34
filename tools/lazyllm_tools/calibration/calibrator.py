"""The two calibrations: the bundle's own policies from probes, and one policy from the user's prompts."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from statistics import fmean

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import DEFAULT, RETRIEVAL
from lazyllm_tools.calibration.budget import Budget, cpu_prefill_seconds
from lazyllm_tools.calibration.cases import ANSWER_TOKENS, PROBE_TOKENS, ROUND, ProbeCase, RecordCase, probe_cases
from lazyllm_tools.calibration.ladders import SHORTEST_PRUNED_PROMPT, default_ladder, full_ladder, retrieval_ladder
from lazyllm_tools.calibration.search import Fit, Limit, search
from lazyllm_tools.calibration.survey import AttentionRecorder, Survey
from lazyllm_tools.evaluation.records import Record

FEWEST_RECORDS = 9

# Probes are few, and the ladders are cautious already, so held-out probes overrule only on a plain loss.
_LIMITS = {DEFAULT: Limit(3, 0, -2), RETRIEVAL: Limit(2, 0, -2)}
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 5, 30
_SHORT_WAIT_S = 180
"""A machine that can do more than the usual rounds in this time does."""
_PASSES_PER_PROBE = 3
_PASSES_PER_RECORD = 5
"""Dense passes' worth of time, over the whole search."""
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
            return dict.fromkeys(_LIMITS, Fit(Policy(), note=reason))
        fewest_passes = _FEWEST_ROUNDS * len(ROUND) * _PASSES_PER_PROBE
        cases = probe_cases(self._model_if_affordable(fewest_passes), self._probe_tokens)
        fitting = list(islice(cases, len(ROUND)))
        pass_s = self._look(fitting, 0, fewest_passes)

        round_s = pass_s * len(ROUND) * _PASSES_PER_PROBE
        wanted = max(_USUAL_ROUNDS, min(_MOST_ROUNDS, int(_SHORT_WAIT_S / round_s)))
        rounds = max(_FEWEST_ROUNDS, min(wanted, int(self._budget.left_s / round_s)))
        held_out_rounds = rounds * 2 // 5
        fitting += islice(cases, (rounds - held_out_rounds - 1) * len(ROUND))
        self._look(fitting, len(ROUND), 0)
        held_out = list(islice(cases, held_out_rounds * len(ROUND)))

        if fmean(case.dense.score for case in fitting if case.probe.answer) < _LEAST_DENSE_SCORE:
            reason = "the dense model answers too few probes to show what is safe, so it stays dense"
            return dict.fromkeys(_LIMITS, Fit(Policy(), note=reason))
        questions = ([case for case in part if case.evidence] for part in (fitting, held_out))
        return {
            DEFAULT: self._search(DEFAULT, default_ladder(self._survey, self._shape), fitting, held_out),
            RETRIEVAL: self._search(RETRIEVAL, retrieval_ladder(self._survey, self._shape), *questions),
        }

    def fit_to_records(self, name: str, records: Sequence[Record], max_loss: float) -> Fit:
        if len(records) < FEWEST_RECORDS:
            raise LazyLLMError(
                f"fitting needs at least {FEWEST_RECORDS} prompts that fit, and there are {len(records)}"
            )
        if reason := self._reason_not_to_prune():
            return Fit(Policy(), note=reason)
        survey_probes = 3 * len(ROUND)
        mean_length = fmean(len(record.prompt) for record in records) / self._probe_tokens
        fewest_passes = survey_probes + FEWEST_RECORDS * _PASSES_PER_RECORD * mean_length
        model = self._model_if_affordable(fewest_passes)
        self._look(list(islice(probe_cases(model, self._probe_tokens), survey_probes)), 0, fewest_passes)

        cases: list[RecordCase] = []
        allowed_s = self._budget.left_s / _PASSES_PER_RECORD
        for record in random.Random(0).sample(records, len(records)):
            if allowed_s < 0 and len(cases) >= FEWEST_RECORDS:
                break
            self._budget.step("Dense answers", len(cases), len(records))
            cases.append(RecordCase(model, record))
            allowed_s -= cases[-1].dense.total_s

        if (score := fmean(case.dense.score for case in cases)) < _LEAST_DENSE_SCORE:
            advice = "too little to show what is safe, so it stays dense; check the task's template and metric"
            return Fit(Policy(), note=f"the dense model scores {score:.1f} of 100 on these prompts, {advice}")
        longest = max(len(case.prompt) for case in cases)
        ladder = full_ladder(self._survey, self._shape)
        ladder = [policy for policy in ladder if longest > max(policy.min_keep, policy.min_prompt_tokens)]
        if not ladder:
            return Fit(
                Policy(), note=f"at up to {longest} tokens, the prompts are too short to prune, so it stays dense"
            )
        third = len(cases) // 3
        fit = search(name, ladder, cases[third:], cases[:third], Limit(max_loss, 1, 0), self._budget)
        if len(cases) < len(records):
            used = f"the time budget allowed {len(cases)} of the {len(records)} prompts"
            fit = Fit(fit.policy, fit.held_out, "; ".join(filter(None, [fit.note, used])))
        return fit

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

    def _look(self, cases: Sequence[ProbeCase], start: int, passes_to_come: float) -> float:
        """Survey the cases from `start` on. Returns the seconds of a dense pass."""
        times = []
        for index, case in enumerate(cases[start:], start):
            self._budget.step("Watching the dense model", index, len(cases))
            with self._model.engine.observed_by(recorder := AttentionRecorder()):
                times.append(case.dense.total_s)
            self._survey.add(case, recorder.attention)
            if len(times) > 1:  # The first pass is a warm-up.
                self._budget.require((passes_to_come - len(times)) * min(times))
        return fmean(times[1:])

    def _search(self, name: str, ladder: list[Policy], fitting: list[ProbeCase], held_out: list[ProbeCase]) -> Fit:
        return search(name, ladder, fitting, held_out, _LIMITS[name], self._budget)
