"""Score passages by the words that they share with the question. It serves a bundle that has no reranker."""

from collections.abc import Mapping
from typing import Any

from lazyllm_runtime.planning.questions import Question
from lazyllm_runtime.planning.scorers.base import Judgement, Scoring, chances, fitted
from lazyllm_runtime.planning.scorers.word_signs import Passages

_LEAST_COVERAGE = 0.35


class WordScorer:
    most_kept = 0.5

    def __init__(self, fit: Mapping[str, Any] | None = None) -> None:
        self._fit = fit or fitted()["words"]
        self.threshold: float = self._fit["threshold"]

    def judge(self, question: Question, passages: Passages, scoring: Scoring) -> Judgement:
        signs = passages.signs(question)
        matches = signs["best coverage"] > (0 if scoring.is_vouched_for else _LEAST_COVERAGE)
        return Judgement(chances(self._fit["weights"], signs), "" if matches else "no passage has the question's words")
