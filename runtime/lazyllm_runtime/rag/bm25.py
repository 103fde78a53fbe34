"""BM25: how well each document's words match a question's."""

import math
import re
from collections import Counter
from collections.abc import Sequence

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


def match_scores(question: str, documents: Sequence[str]) -> list[float]:
    asked = [_stem(word) for word in _words(question) if not _FUNCTION_WORDS.fullmatch(word)]
    return bm25(asked, [Counter(map(_stem, _words(document))) for document in documents])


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
        half_point = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * own.total() / mean_length)
        return sum(weight * (_SATURATION + 1) * own[stem] / (own[stem] + half_point) for stem, weight in rarity.items())

    return [score(each) for each in counts]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _stem(word: str) -> str:
    return _ENDING.sub("", word)[:_STEM_LENGTH]
