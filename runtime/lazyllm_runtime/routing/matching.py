"""Which passages or records a question's words point to. The weights were fitted to development questions."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.rag.bm25 import bm25, content_terms, has_digit, rarity_of

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]

_BM25_WEIGHT, _SUBJECT_WEIGHT, _PHRASE_WEIGHT, _LINK_WEIGHT = 5.0, 2.5, 2.5, 3.0
_SUBJECT_TERMS = 5
"""A passage's title, or the start of its first sentence."""
_LINKING_PASSAGES = 4
_SURE_COVERAGE = 0.5
"""Below it, the odds are flattened in proportion."""
_NAME = re.compile(r"(?<=[^.?!\s]\s)[A-Z]\w+|(?<=[\"'`])[\w-]+(?=[\"'`])")
_MOST_HOLDERS = 3
"""An identifier in more records than this links none of them."""
_HOPS = 4
_FEWEST_KEPT = 2
_PLAIN_TERMS = 6
"""A question with more terms than this tends to take several steps, each in a passage of its own."""


@dataclass(frozen=True)
class Match:
    log_odds: Floats
    """[passages] That each holds the answer."""
    coverage: float
    """The share of the question's terms, weighed by rarity, that the best passage has."""
    terms: int
    """In the question."""

    def likely(self, least_chance: float) -> Mask:
        """Few passages if some stand out, and more if none does. Those that go have a small chance even together."""
        least_chance /= max(1, self.terms / _PLAIN_TERMS) ** 5
        chance = _chances(self.log_odds)
        ranked = np.argsort(-chance, kind="stable")
        from_here_on = np.cumsum(chance[ranked][::-1])[::-1]
        kept = chance >= least_chance
        kept[ranked[from_here_on >= 4 * least_chance]] = kept[ranked[:_FEWEST_KEPT]] = True
        return kept


class Index:
    def __init__(self, texts: Sequence[str]) -> None:
        self._terms = [content_terms(text) for text in texts]
        self._counts = [Counter(terms) for terms in self._terms]
        self._holders = Counter(term for counts in self._counts for term in counts)

    def match(self, question: str) -> Match:
        asked = content_terms(question)
        scores = np.array(bm25(asked, self._counts))
        if not scores.any():
            return Match(scores, 0, len(set(asked)))
        phrases = set(pairwise(asked))
        shared_phrases = [len(phrases.intersection(pairwise(terms))) / max(1, len(phrases)) for terms in self._terms]
        distinct = set(asked)
        log_odds = (
            _BM25_WEIGHT * scores / scores.max()
            + _SUBJECT_WEIGHT * np.array([self._subject_share(index, distinct) for index in range(len(scores))])
            + _PHRASE_WEIGHT * np.array(shared_phrases)
        )
        log_odds += _LINK_WEIGHT * self._links(_chances(log_odds), distinct)
        shared = (distinct & counts.keys() for counts in self._counts)
        # One word of several is as likely to match by chance.
        telling = [terms for terms in shared if len(terms) > 1 or len(distinct) <= 2]
        coverage = max(map(self._weight, telling), default=0) / self._weight(distinct)
        return Match(log_odds * min(1, coverage / _SURE_COVERAGE), coverage, len(distinct))

    def look_up(self, question: str) -> Mask | None:
        """The records that hold an identifier or a name from the question, those that they refer to, and odd ones.

        None unless the records share a form, and each identifier in the question is in some of them.
        """
        count, lengths = len(self._terms), np.array([len(terms) for terms in self._terms])
        if max(self._holders.values(), default=0) < count / 2 or lengths.std() > lengths.mean() / 2:
            return None
        identifiers = set(filter(has_digit, content_terms(question)))
        names = set(content_terms(" ".join(_NAME.findall(question))))
        keys = {key for key in identifiers | names if 0 < self._holders[key] <= count / 4}
        if not keys or not all(self._holders[key] for key in identifiers):
            return None
        for _ in range(_HOPS):
            found = [not keys.isdisjoint(counts) for counts in self._counts]
            terms = {term for terms, is_found in zip(self._terms, found, strict=True) if is_found for term in terms}
            keys |= {term for term in terms if len(term) > 3 and self._holders[term] <= _MOST_HOLDERS}
        # A line of another form, as in a stack trace, may belong to any record.
        form = {term for term, holders in self._holders.items() if holders >= count / 2}
        of_another_form = [2 * len(form & counts.keys()) <= len(form) for counts in self._counts]
        return np.asarray(np.logical_or(found, of_another_form))

    def _subject(self, index: int) -> set[str]:
        """Without a number or a word such as "Document", which every passage may start with."""
        opening = (term for term in self._terms[index] if self._holders[term] < len(self._terms) and not term.isdigit())
        return {term for term, _ in zip(opening, range(_SUBJECT_TERMS), strict=False)}

    def _subject_share(self, index: int, asked: set[str]) -> float:
        counts, subject = self._counts[index], self._subject(index)
        return sum(counts[term] for term in subject & asked) / max(1, sum(counts[term] for term in subject))

    def _links(self, chance: Floats, asked: set[str]) -> Floats:
        """How far the likeliest passages name each other one's subject: the second step of a two-step question."""
        sources = np.argsort(-chance, kind="stable")[:_LINKING_PASSAGES].tolist()
        links = np.zeros(len(chance))
        for index in range(len(chance)):
            subject = self._subject(index) - asked
            named = (
                chance[each] * self._weight(subject & self._counts[each].keys()) for each in sources if each != index
            )
            links[index] = sum(named) / (1 + self._weight(subject))
        return links

    def _weight(self, terms: set[str]) -> float:
        return sum(rarity_of(self._holders[term], len(self._terms)) for term in sorted(terms))


def _chances(log_odds: Floats) -> Floats:
    odds = np.exp(log_odds - log_odds.max())
    return np.asarray(odds / odds.sum())
