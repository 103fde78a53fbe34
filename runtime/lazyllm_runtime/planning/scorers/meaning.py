"""Score passages by meaning, with the bundle's reranker.

Reading a passage costs about a tenth of what a small model takes to compute it. So the reranker reads the likeliest
first, and stops when the best that it has found leaves the others no real chance.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache.recent import Recent
from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.questions import Question
from lazyllm_runtime.planning.scorers.base import Judgement, Scoring, chances, fitted
from lazyllm_runtime.planning.scorers.word_signs import Floats, Passages, Signs
from lazyllm_runtime.rag.bm25 import content_terms

ALWAYS_READ = 2
_WORTH_READING = 0.012
"""The chance from which an unread passage is read."""
_BEFORE_READING: Signs = {"best score": 0, "coverage of the best": 0, "named by the best": 0}
_WEAK_SCORE = -3.5
_SURE_COVERAGE = 0.5
_MOST_UNKNOWN = 0.2
_LEANING_TERMS = 2
"""A follow-up with no more terms than this leans on the turn before."""
_REMEMBERED_CHARACTERS = 2**23


class CrossEncoder(Protocol):
    def scores(
        self, question: str, passages: Sequence[str], check_cancelled: Callable[[], None] = ...
    ) -> NDArray[np.float32]: ...

    def unknown_share(self, text: str) -> float: ...


class MeaningScorer:
    most_kept = 0.9

    def __init__(self, reranker: CrossEncoder, remembers: bool = False, fit: Mapping[str, Any] | None = None) -> None:
        """If it `remembers`, a chat's next turn does not read the old results again."""
        self.reranker, self._fit = reranker, fit or fitted()["meaning"]
        self._remembered = Recent[float](_REMEMBERED_CHARACTERS if remembers else 0)
        self.threshold: float = self._fit["threshold"]

    def judge(self, question: Question, passages: Passages, scoring: Scoring) -> Judgement:
        signs, asked, count = passages.signs(question), self_contained(question), len(passages.texts)
        if self._is_unknown(asked):
            return Judgement(np.ones(count), "the reranker does not know the question's script")
        scores, best = np.full(count, np.nan), -np.inf
        unread = chances(self._fit["unread"], signs | _BEFORE_READING)
        for place in range(count)[: scoring.most_read]:
            index = int(np.where(np.isnan(scores), unread, -1).argmax())
            if place >= ALWAYS_READ and unread[index] < _WORTH_READING:
                break
            scores[index] = self._score(asked, passages.texts[index], scoring)
            if scores[index] > best:
                best, signs = scores[index], signs | best_signs(question, passages, scores)
                unread = chances(self._fit["unread"], signs)
        found = np.where(np.isnan(scores), unread, chances(self._fit["read"], read_signs(signs, scores)))
        found[[self._is_unknown(text) for text in passages.texts]] = 1
        is_weak = best < _WEAK_SCORE and signs["best coverage"] < _SURE_COVERAGE and not scoring.is_vouched_for
        return Judgement(found, "even the best passage matches the question only weakly" if is_weak else "")

    def _score(self, question: str, passage: str, scoring: Scoring) -> float:
        key = scoring.salt, question, passage
        if (score := self._remembered.get(key)) is None:
            score = float(self.reranker.scores(question, [passage], scoring.check_cancelled)[0])
            self._remembered.put(key, score, len(question) + len(passage) + 256)
        return score

    def _is_unknown(self, text: str) -> bool:
        sample = text[:256]
        is_latin = len(sample.encode(errors="replace")) < 1.2 * len(sample)
        return not is_latin and self.reranker.unknown_share(sample) > _MOST_UNKNOWN


def self_contained(question: Question) -> str:
    leans = len(set(content_terms(question.text))) <= _LEANING_TERMS or cues.refers_back(question.text)
    return f"{question.earlier} {question.text}" if leans and question.earlier else question.text


def best_signs(question: Question, passages: Passages, scores: Floats) -> Signs:
    """What the best passage so far says of the others. An unread one's score is NaN."""
    best = int(np.nanargmax(scores))
    return passages.signs_of_the_best(question, best) | {"best score": min(max(scores[best], -6), 8) / 4}


def read_signs(signs: Signs, scores: Floats) -> Signs:
    gap = np.minimum(np.nanmax(scores) - scores, 8) / 4
    lead = np.sort(gap[~np.isnan(gap)])[:2][-1]
    return signs | {
        "score": scores.clip(-8, 8) / 4,
        "behind the best": gap,
        "follow-up, behind the best": gap * signs["is a follow-up"],
        "lead of the best": lead * (gap > 0),
    }
