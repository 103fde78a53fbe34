"""Among rows, log lines and other short records, find those that a question names."""

import re

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.scorers.word_signs import Passages
from lazyllm_runtime.rag.bm25 import content_terms, has_digit

_NAME = re.compile(r"(?<=[^.?!\s]\s)[A-Z]\w+|(?<=[\"'`])[\w-]++(?=[\"'`])")
_ASKS_FOR_OTHERS = re.compile(r"\b(?:who|whom|whose|how many|list|which \w+s (?:are|have|do|were))\b", re.IGNORECASE)
_MOST_HOLDERS = 3
"""An identifier in more records than this links none of them."""
_HOPS = 4
_MOST_OTHER_TERMS = 3
"""A question with more words that no record has may ask for more than a look-up, in words that no cue knows."""


def looked_up(question: str, records: Passages, shortest_key: int = 1) -> NDArray[np.bool_] | None:
    """The records that hold an identifier or a name from the question, those that they refer to, and odd ones.

    None unless the records share a form, and the question does no more than name some of them.
    """
    count, holders = len(records.terms), records.index.holders
    form = {term for term in set().union(*records.term_sets) if holders(term) >= count / 2}
    lengths, asked = np.array([len(terms) for terms in records.terms]), content_terms(question)
    is_table = 2 * sum(len(re.findall(r"[|,;\t]", text)) > 1 for text in records.texts) > count
    if not (form or is_table) or lengths.std() > lengths.mean() / 2:
        return None
    identifiers = set(filter(has_digit, asked))
    names = set(content_terms(" ".join(_NAME.findall(question))))
    keys = {key for key in identifiers | names if 0 < holders(key) <= count / 4 and len(key) >= shortest_key}
    # A word that every record has, such as "request", is no cue.
    wording = " ".join(word for word in question.split() if not form.intersection(content_terms(word)))
    if not keys or not all(map(holders, identifiers)) or cues.relates_records(wording):
        return None
    if sum(not holders(term) for term in asked) > _MOST_OTHER_TERMS or (
        _ASKS_FOR_OTHERS.search(question) and not keys & identifiers
    ):
        return None
    for _ in range(_HOPS):
        found = [not keys.isdisjoint(own) for own in records.term_sets]
        terms = {term for own, is_found in zip(records.term_sets, found, strict=True) if is_found for term in own}
        keys |= {term for term in terms if len(term) > 3 and holders(term) <= _MOST_HOLDERS}
    # A line of another form, as in a stack trace, may belong to any record, and a record may go on in the next line.
    is_odd = [bool(form) and 2 * len(form & own) <= len(form) for own in records.term_sets]
    return np.asarray(np.convolve(np.logical_or(found, is_odd), np.ones(3), "same") > 0)
