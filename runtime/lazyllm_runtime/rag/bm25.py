"""BM25: how well each document's words match a question's."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

# Scripts that put no space between words are taken a character at a time.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+|\w")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|e?s|e)$")
_STEM_LENGTH = 5
# A few documents are too few to show that these words are common, and questions are full of them.
_FUNCTION_WORDS = re.compile(
    r"wh(?:at|en|ere|ich|o|om|ose|y)|how|many|much|do|does|did|is|are|was|were|be|been|has|have|had|can|could|will"
    r"|would|should|a|an|the|this|that|there|it|its|i|me|my|we|our|you|your|s|of|in|on|at|to|for|from|by|with|as|and|or"
)
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


class WordIndex:
    """Built once for a collection. A question then costs only as much as its words occur."""

    def __init__(self, documents: Sequence[str]) -> None:
        self._postings: dict[str, array[int]] = defaultdict(lambda: array("i"))
        """By stem: a document, how often it has it, the next document, and so on."""
        lengths = np.zeros(len(documents))
        for index, document in enumerate(documents):
            counts = Counter(map(_stem, _words(document)))
            lengths[index] = counts.total()
            for stem, count in counts.items():
                self._postings[stem].extend((index, count))
        self._half_points = _half_point(lengths, lengths.mean() or 1)

    def scores(self, question: str) -> list[float]:
        scores = np.zeros(len(self._half_points))
        for stem in dict.fromkeys(_stem(word) for word in _words(question) if not _FUNCTION_WORDS.fullmatch(word)):
            holders, counts = np.array(self._postings.get(stem, ()), np.int64).reshape(-1, 2).T
            weight = rarity_of(len(holders), len(scores))
            scores[holders] += weight * (_SATURATION + 1) * counts / (counts + self._half_points[holders])
        found: list[float] = scores.tolist()
        return found


def match_scores(question: str, documents: Sequence[str]) -> list[float]:
    return WordIndex(documents).scores(question)


def content_terms(text: str) -> list[str]:
    """Without function words, and stemmed. A word with a digit may be an identifier, so it stays whole."""
    return [word if has_digit(word) else _stem(word) for word in _words(text) if not _FUNCTION_WORDS.fullmatch(word)]


def has_digit(word: str) -> bool:
    return not word.isalpha() and any(map(str.isdigit, word))


def rarity_of(holders: int, documents: int) -> float:
    return math.log((documents + 1) / (holders + 0.5))


def bm25(asked: Sequence[str], counts: Sequence[Counter[str]]) -> list[float]:
    mean_length = sum(each.total() for each in counts) / len(counts) or 1
    rarity = {term: rarity_of(sum(term in each for each in counts), len(counts)) for term in dict.fromkeys(asked)}

    def score(own: Counter[str]) -> float:
        half_point = _half_point(own.total(), mean_length)
        return float(
            sum(weight * (_SATURATION + 1) * own[stem] / (own[stem] + half_point) for stem, weight in rarity.items())
        )

    return [score(each) for each in counts]


def _half_point(length: Any, mean_length: float) -> Any:
    return _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length / mean_length)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _stem(word: str) -> str:
    return _ENDING.sub("", word)[:_STEM_LENGTH]
