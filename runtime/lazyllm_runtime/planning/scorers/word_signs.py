"""What the words of a question and of its passages say of where the answer is."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.planning.questions import Question
from lazyllm_runtime.rag.bm25 import WordIndex, content_terms

Floats = NDArray[np.float64]
Signs = dict[str, Floats | float]
"""By name: a number for each passage, or one for all."""

_SUBJECT_TERMS = 5
"""A passage's title, or the start of its first sentence."""
_LINKING_PASSAGES = 2
_PLAIN_TERMS = 5
"""A question with more terms than this tends to take several steps, each in a passage of its own."""
_SHORTEST_TERM = 3
"""Shorter ones are mostly other languages' function words, or single characters of a script with no spaces."""


class Passages:
    """Indexed once, for every question that is put to them."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts, self.terms = texts, [content_terms(text) for text in texts]
        self.index, self.term_sets = WordIndex(self.terms), [set(terms) for terms in self.terms]
        self.sizes = np.array([max(1, len(text)) for text in texts], float)

    def weight(self, terms: set[str]) -> float:
        return math.fsum(map(self.index.rarity, terms))

    def coverage(self, asked: set[str]) -> Floats:
        """[passages] The share of the terms, weighed by rarity, that each has."""
        shared = (asked & own for own in self.term_sets)
        # One word of several is as likely to match by chance.
        weights = [self.weight(own) if len(own) > 1 or len(asked) <= 2 else 0 for own in shared]
        return np.asarray(np.array(weights, float) / (self.weight(asked) or 1))

    def signs(self, question: Question) -> Signs:
        asked = set(content_terms(question.text))
        matches = _relative(self.index.scores(sorted(asked)))
        subject = np.array([len(own & asked) / max(1, len(own)) for own in self._subjects])
        named = self._named(asked, np.argsort(-(matches + subject), kind="stable")[:_LINKING_PASSAGES].tolist())
        found = sum(len(term) >= _SHORTEST_TERM and self.index.holders(term) > 0 for term in asked)
        coverage, length = self.coverage(asked).max(), math.log(max(1, found / _PLAIN_TERMS))
        return {
            "constant": 1,
            "bm25": matches,
            "bm25 of the turn before": _relative(self.index.scores(content_terms(question.earlier))),
            "is a follow-up": bool(question.earlier),
            "subject is asked for": subject,
            "subject is named": named,
            "rank by words": np.log1p(len(matches) - np.searchsorted(np.sort(matches), matches, "right")),
            "size": np.log(self.sizes / self.sizes.mean()).clip(-1, 1),
            "best coverage": coverage,
            "bm25, best coverage": matches * coverage,
            "long question": length,
            "long question, subject is named": length * named,
        }

    def signs_of_the_best(self, question: Question, best: int) -> Signs:
        """Once a reranker has found the passage that matches best."""
        asked = set(content_terms(question.text))
        return {"coverage of the best": self.coverage(asked)[best], "named by the best": self._named(asked, [best])}

    def _named(self, asked: set[str], sources: list[int]) -> Floats:
        """How far those passages name each other one's subject: the second step of a two-step question."""
        named = []
        for index, subject in enumerate(own - asked for own in self._subjects):
            shared = (self.weight(subject & self.term_sets[each]) for each in sources if each != index)
            named.append(max(shared, default=0) / (1 + self.weight(subject)))
        return np.array(named)

    @cached_property
    def _subjects(self) -> list[set[str]]:
        """Without a number or a word such as "Document", which every passage may start with."""
        count = len(self.terms)
        own = (
            (each for each in terms if self.index.holders(each) < count and not each.isdigit()) for terms in self.terms
        )
        return [set(islice(each, _SUBJECT_TERMS)) for each in own]


def _relative(scores: Floats) -> Floats:
    return np.asarray(scores / (scores.max() or 1))
