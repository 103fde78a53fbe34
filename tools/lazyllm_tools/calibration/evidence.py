"""Find a record's evidence, and the largest threshold at which it stays."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.audit.outcomes import quoted_passages
from lazyllm_runtime.model import Model
from lazyllm_runtime.planning.planner import removals_of
from lazyllm_runtime.planning.scorers.base import Scoring
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.rag.bm25 import content_terms
from lazyllm_runtime.text.detokeniser import token_texts
from lazyllm_tools.evaluation.records import Record

_VERDICTS = "yes", "no", "true", "false"
"""Answers that a passage holds only by chance."""


class Label(Enum):
    EVIDENCE = "labelled by their 'evidence'"
    ANSWERS = "labelled by a passage that holds one of their 'answers'"
    QUOTED = "labelled by the passage that the dense model's answer quotes"
    NOT_NEEDED = "with no passage that could be dropped"


class ScoredRecord:
    def __init__(self, model: Model, record: Record, policy: Policy) -> None:
        assert record.source
        self._model, self._record, self._source = model, record, record.source
        self._choices = model.planner.choices(record.source, policy, None, Scoring())
        self._candidates = [each for pool, _ in self._choices for each in pool.candidates]

    def largest_threshold(self) -> tuple[Label, float] | None:
        """It is 0 if none keeps the evidence. None if no evidence can be found."""
        if self._kept(1).all():
            return Label.NOT_NEEDED, 1
        if self._record.evidence_texts:
            whole = self._copies_of_evidence(self._source.token_ids)
            return Label.EVIDENCE, self._largest(lambda kept: self._copies_of_evidence(self._with_only(kept)) == whole)
        label, holders = Label.ANSWERS, self._holding_an_answer()
        if not holders.any():
            label, holders = Label.QUOTED, self._quoted_by(self._dense_answer())
        return (label, self._largest(lambda kept: bool(kept[holders].any()))) if holders.any() else None

    def _largest(self, is_enough: Callable[[NDArray[np.bool_]], bool]) -> float:
        """What stays changes only at a passage's own score."""
        scores = {each for _, choice in self._choices if choice.scores is not None for each in choice.scores.tolist()}
        steps = sorted(scores - {0} | {1.0})
        too_high = bisect_left(steps, True, key=lambda threshold: not is_enough(self._kept(threshold)))
        return float(steps[too_high - 1]) if too_high else 0

    def _kept(self, threshold: float) -> NDArray[np.bool_]:
        return np.array([each for _, choice in self._choices for each in choice.kept(threshold)], bool)

    def _with_only(self, kept: NDArray[np.bool_]) -> list[int]:
        dropped = [each for each, stays in zip(self._candidates, kept, strict=True) if not stays]
        return self._source.without(removals_of(self._source, dropped))

    def _copies_of_evidence(self, token_ids: Sequence[int]) -> list[int]:
        """In the prompt as it is rendered, so evidence may be escaped there, or lie across passages."""
        text = "".join(token_texts(self._model.encoder.tokenizer, list(token_ids)))
        return [text.count(each) for each in self._record.evidence_texts]

    def _holding_an_answer(self) -> NDArray[np.bool_]:
        answers = [plain for each in self._record.answers if (plain := _plain(each)).rstrip(".") not in _VERDICTS]
        # Only Latin letters and digits must end with the answer: other scripts may put no space between words.
        patterns = [re.compile(rf"(?<![0-9a-z]){re.escape(each)}(?![0-9a-z])") for each in answers]
        texts = (_plain(each.element.text) + "\n" + _plain(each.element.span.text) for each in self._candidates)
        return np.array([any(each.search(text) for each in patterns) for text in texts], bool)

    def _dense_answer(self) -> str:
        return self._model.complete(
            self._model.generation(self._source, self._record.task.max_new_tokens, Policy())
        ).text

    def _quoted_by(self, answer: str) -> NDArray[np.bool_]:
        questions = (each.text for pool, _ in self._choices for each in (pool.question, pool.later) if each)
        passages = (each.element.text for each in self._candidates)
        return quoted_passages(answer, passages, content_terms(" ".join(questions)))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
