"""BM25: how well each document's words match a question's."""

import math
import re
from collections import Counter
from collections.abc import Sequence

# Scripts that put no space between words are taken a character at a time.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+|\w")
_STEM_LENGTH = 5
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def match_scores(question: str, documents: Sequence[str]) -> list[float]:
    counts = [_stems(document) for document in documents]
    mean_length = sum(each.total() for each in counts) / len(counts) or 1
    holders = {stem: sum(stem in each for each in counts) for stem in _stems(question)}
    rarity = {stem: math.log((len(counts) + 1) / (held + 0.5)) for stem, held in holders.items()}

    def score(own: Counter[str]) -> float:
        half_point = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * own.total() / mean_length)
        return sum(weight * (_SATURATION + 1) * own[stem] / (own[stem] + half_point) for stem, weight in rarity.items())

    return [score(each) for each in counts]


def _stems(text: str) -> Counter[str]:
    return Counter(word[:_STEM_LENGTH] for word in _WORD.findall(text.casefold()))
