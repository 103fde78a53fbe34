"""BM25: how well each document's words match a question's."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

# Scripts that put no space between words are taken a character at a time.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+|\w")
_LONG_WORD = re.compile(r"\b(?:\w++(?:[-./:]\w++)++|[^\W\u0e00-\u0eff\u3040-\u9fff]{6,}+)")
_ENDING = re.compile(r"(?<=\w{3})(?:ing|ed|e?s|e)$")
_STEM_LENGTH = 5
# A few documents are too few to show that these words are common, and questions are full of them.
_FUNCTION_WORDS = re.compile(
    r"wh(?:at|en|ere|ich|o|om|ose|y)|how|many|much|do|does|did|is|are|was|were|be|been|has|have|had|can|could|will"
    r"|would|should|a|an|the|this|that|there|it|its|i|me|my|we|our|you|your|s|of|in|on|at|to|for|from|by|with|as|and|or"
)
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_LONGEST_WORD = 128


class WordIndex:
    """Built once for a collection. A question then costs only as much as its words occur."""

    def __init__(self, documents: Iterable[Iterable[str]]) -> None:
        """Each document is its `content_terms`."""
        self._postings: dict[str, array[int]] = defaultdict(partial(array, "i"))
        """By term: a document, how often it has it, the next document, and so on."""
        sizes = []
        for index, counts in enumerate(map(Counter, documents)):
            sizes.append(counts.total())
            for term, count in counts.items():
                self._postings[term].extend((index, count))
        lengths = np.array(sizes, float)
        self._half_points = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / (lengths.mean() or 1))

    def scores(self, asked: Iterable[str]) -> NDArray[np.float64]:
        scores = np.zeros(len(self._half_points))
        for term in dict.fromkeys(asked):
            holders, counts = np.array(self._postings.get(term, ()), np.int64).reshape(-1, 2).T
            scores[holders] += self.rarity(term) * (_SATURATION + 1) * counts / (counts + self._half_points[holders])
        return scores

    def holders(self, term: str) -> int:
        return len(self._postings.get(term, ())) // 2

    def rarity(self, term: str) -> float:
        return math.log((len(self._half_points) + 1) / (self.holders(term) + 0.5))


def match_scores(question: str, documents: Iterable[str]) -> NDArray[np.float64]:
    return WordIndex(map(search_terms, documents)).scores(search_terms(question))


def content_terms(text: str) -> list[str]:
    """Stemmed, and without function words."""
    return [term for word in _WORD.findall(text.casefold()) if (term := _term(word[:_LONGEST_WORD]))]


def search_terms(text: str) -> list[str]:
    """With each long word whole as well, since names and ids may share a stem."""
    return [*content_terms(text), *(f"={word}" for word in _LONG_WORD.findall(text.casefold()))]


def has_digit(word: str) -> bool:
    return not word.isalpha() and any(map(str.isdigit, word))


@lru_cache(2**15)
def _term(word: str) -> str:
    """A word with a digit or an underscore may be an identifier, so it stays whole."""
    if not word.isalpha():
        return word
    return "" if _FUNCTION_WORDS.fullmatch(word) else _ENDING.sub("", word)[:_STEM_LENGTH]
