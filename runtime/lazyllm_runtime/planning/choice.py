"""Decide which of a pool's passages stay. In doubt, they all do."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.look_up import looked_up
from lazyllm_runtime.planning.pools import Pool
from lazyllm_runtime.planning.questions import Question
from lazyllm_runtime.planning.scorers.base import Judgement, PassageScorer, Scoring
from lazyllm_runtime.planning.scorers.word_signs import Floats, Passages
from lazyllm_runtime.rag.bm25 import content_terms, has_digit

NEARLY_ALL = "nearly every passage may matter"

_MOST_PARTS = 4
_MOST_RECORDS_KEPT = 0.7
_SURE = 0.25
"""The chance from which a later question brings a passage back."""
_READ_OF_THE_NEWEST, _READ_OF_THE_OLDER, _BROUGHT_BACK_IN_DOUBT = 16, 4, 3
_LEAST_COVERAGE = 0.3
_FEWEST_RESULT_RECORDS, _SHORTEST_RESULT_KEY = 24, 4
"""An agent compares the records of a short result, and a small number in its request may mean anything."""


@dataclass(frozen=True)
class Choice:
    """For any threshold. A lower one never keeps less."""

    stays_because: list[str]
    """[candidates] Why each stays whatever the threshold, or nothing."""
    doubt: str = ""
    scores: Floats | None = None
    sizes: Floats | None = None
    most_kept: float = 1
    """If a greater share of the text would stay, all does."""
    needed_later: NDArray[np.bool_] | bool = False

    def kept(self, threshold: float) -> NDArray[np.bool_]:
        if self.doubt or self.scores is None:
            return np.ones(len(self.stays_because), bool)
        kept = np.array(self.stays_because, object).astype(bool) | (self.scores >= threshold)
        return np.asarray(kept | self.needed_later | (np.average(kept, weights=self.sizes) > self.most_kept))

    def reasons(self, threshold: float) -> list[str]:
        if self.doubt or self.scores is None:
            return [each or self.doubt for each in self.stays_because]
        cases = [self.scores >= threshold, np.broadcast_to(self.needed_later, len(self.scores)), self.kept(threshold)]
        texts = [f"its score is at least {threshold:.3g}", "a later question needs it", NEARLY_ALL]
        by_score = np.select(cases, texts, f"its score is under {threshold:.3g}").tolist()
        return [own or each for own, each in zip(self.stays_because, by_score, strict=True)]


def choose(pool: Pool, scorer: PassageScorer, scoring: Scoring) -> Choice:
    reasons = [each.protection for each in pool.candidates]
    if pool.doubt or not pool.question or all(reasons):
        return Choice(reasons, pool.doubt or "every passage is protected")
    passages = Passages([each.element.text for each in pool.candidates])
    if pool.are_records:
        return _among_records(pool, pool.question, passages, reasons)
    choice = _among_passages(pool, pool.question, passages, reasons, scorer, scoring)
    if pool.later and not choice.doubt:
        return _with_those_needed_later(choice, pool.later, pool.is_newest, passages, scorer, scoring)
    return choice


def _among_records(pool: Pool, question: Question, records: Passages, reasons: list[str]) -> Choice:
    shortest_key = _SHORTEST_RESULT_KEY if pool.is_result else 1
    is_short = pool.is_result and len(reasons) < _FEWEST_RESULT_RECORDS
    found = None if is_short else looked_up(question.text, records, shortest_key)
    if found is not None and pool.later:
        if (later := looked_up(pool.later.text, records)) is not None:
            found = found | later
        elif cues.relates_records(pool.later.text):
            found = None
    if found is None:
        return Choice(reasons, "the text is short records, and the question does not just look one up")
    return Choice(reasons, "", found.astype(float), records.sizes, _MOST_RECORDS_KEPT)


def _among_passages(
    pool: Pool, question: Question, passages: Passages, reasons: list[str], scorer: PassageScorer, scoring: Scoring
) -> Choice:
    if len(question.parts) > _MOST_PARTS:
        return Choice(reasons, "it asks many questions")
    if _matches_best(pool.background, question, passages):
        return Choice(reasons, "the question is on the system message, so scores would say nothing")
    parts = [Question(each, earlier=question.earlier) for each in question.parts] or [question]
    judgements = [scorer.judge(each, passages, scoring) for each in parts]
    chances = np.max([each.chances for each in judgements], axis=0)
    doubt = next((each.doubt for each in judgements if each.doubt), "") or _comparing(question, passages, chances)
    for index, reason in _named_outright(question, passages, judgements):
        reasons[index] = reasons[index] or reason
    sizes = passages.sizes * [not each.protection for each in pool.candidates]
    return Choice(reasons, doubt, chances, sizes, scorer.most_kept)


def _matches_best(text: str, question: Question, passages: Passages) -> bool:
    asked = set(content_terms(question.text))
    shared = asked.intersection(content_terms(text))
    return len(shared) > 1 and passages.weight(shared) / passages.weight(asked) > max(0.5, *passages.coverage(asked))


def _comparing(question: Question, passages: Passages, chances: Floats) -> str:
    """ "The tallest tower" can be looked up only if a passage calls one that."""
    comparisons, best = cues.comparisons(question.text), passages.texts[int(chances.argmax())].casefold()
    is_stated = all(each in best for each in comparisons) and len(set(content_terms(question.text))) > 2
    return "the question compares the passages" if comparisons and not is_stated else ""


def _named_outright(question: Question, passages: Passages, judgements: list[Judgement]) -> list[tuple[int, str]]:
    count = len(passages.texts)
    found = [(int(each.chances.argmax()), "it is the best match") for each in judgements]
    rare = {term for term in content_terms(question.text) if len(term) > 4 and has_digit(term)}
    rare = {term for term in rare if passages.index.holders(term) <= max(2, count / 4)}
    found += [
        (index, "it has an identifier from the question") for index, own in enumerate(passages.term_sets) if rare & own
    ]
    # "Also give the price" and "My kettle has failed" ask for passages too.
    for sentence in question.request if len(question.request) > 1 else ():
        coverage = passages.coverage(set(content_terms(sentence)))
        if coverage.max() > _LEAST_COVERAGE:
            found.append((int(coverage.argmax()), "it matches another sentence of the request"))
    return found


def _with_those_needed_later(
    choice: Choice, later: Question, is_newest: bool, passages: Passages, scorer: PassageScorer, scoring: Scoring
) -> Choice:
    """Little comes back on a weak match, or "Thanks, go on" would have the whole chat computed again.

    A new question may be on the newest result in other words, so its likeliest passages come back in any case.
    """
    may_be_on_it = is_newest and later.is_asked and len(set(content_terms(later.text))) > 1
    most_read = _READ_OF_THE_NEWEST if may_be_on_it else _READ_OF_THE_OLDER
    judgement = scorer.judge(replace(later, earlier=""), passages, replace(scoring, most_read=most_read))
    if doubt := _comparing(later, passages, judgement.chances):
        return replace(choice, doubt=doubt)
    needed = (judgement.chances >= _SURE) & (not judgement.doubt)
    if may_be_on_it and not needed.any():
        needed[np.argsort(-judgement.chances, kind="stable")[:_BROUGHT_BACK_IN_DOUBT]] = True
    return replace(choice, needed_later=needed)
