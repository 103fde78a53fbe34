"""Decide whether a request can do with a few of its passages. In doubt, it keeps the policy's own cuts."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.pruning.plan import Plan, passage_plan
from lazyllm_runtime.routing import cues
from lazyllm_runtime.routing.layout import Layout, read_layout
from lazyllm_runtime.routing.matching import Index, Mask
from lazyllm_runtime.routing.spans import Span
from lazyllm_runtime.routing.turns import TurnSplitter
from lazyllm_runtime.text.detokeniser import token_texts
from lazyllm_runtime.text.prompts import PromptEncoder

MAX_QUERY_CHARACTERS = 4096
FRAME = -1
"""The owner of a token that is in no passage, and so is never dropped."""

_FEWEST_PASSAGES = 4
_LEAST_COVERAGE = 0.25
_MOST_SENTENCES = 16
_MOST_KEPT = 0.7
"""Of the prompt. Past it the gain is not worth the risk."""


class _DeclinedError(Exception):
    """With the reason."""


@dataclass(frozen=True)
class Reading:
    layout: Layout
    owners: Indices
    """[tokens] The passage that each is in, or FRAME."""

    def tokens_of(self, kept: Mask) -> Mask:
        """[tokens] The frame, and these passages."""
        tokens: Mask = np.append(kept, True)[self.owners]
        return tokens


def check_query(query: object) -> str | None:
    if query is None:
        return None
    if not isinstance(query, str) or not query.strip() or len(query) > MAX_QUERY_CHARACTERS:
        raise LazyLLMError(f"query must be text of 1 to {MAX_QUERY_CHARACTERS} characters, not {reprlib.repr(query)}")
    try:
        query.encode()
    except UnicodeEncodeError as error:
        raise LazyLLMError(f"query is not valid Unicode at character {error.start}") from None
    return query.strip()


class Router:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder

    def route(self, plan: Plan, token_ids: Sequence[int], query: str | None, protected: int = 0) -> Plan:
        """`plan` is that of the policy's own cuts. The first `protected` tokens stay."""
        routing = plan.policy.routing
        if routing is None or routing.least_chance is None:
            return plan
        if plan.prompt_tokens < plan.policy.min_prompt_tokens:
            return replace(plan, reason=f"the prompt is under {plan.policy.min_prompt_tokens} tokens")
        try:
            reading = self.read(token_ids, query)
            question = _question(reading.layout, routing.trusting, is_given=query is not None)
            kept = _passages(reading.layout, question, routing.least_chance, routing.trusting or query is not None)
            tokens = reading.tokens_of(kept)
            tokens[:protected] = True
            _require(tokens.mean() <= _MOST_KEPT, "too much of the prompt may matter")
        except _DeclinedError as reason:
            return replace(plan, reason=str(reason))
        return passage_plan(plan, tokens, f"{kept.sum()} of {len(kept)} passages were kept for: {question}")

    def read(self, token_ids: Sequence[int], query: str | None = None) -> Reading:
        texts = token_texts(self._encoder.tokenizer, token_ids)
        text, ends = "".join(texts), np.cumsum([len(each) for each in texts])
        layout = read_layout(self._splitter.split(Span(0, len(text), text)), query and query.strip())
        owners, spans = np.full(len(texts), FRAME), layout.passages
        for index, span in enumerate(spans):
            # A passage takes the white space that parts it from the next, or a run of dropped ones would leave a gap.
            following = spans[index + 1].start if index + 1 < len(spans) else span.stop
            stop = span.stop if text[span.stop : following].strip() else following
            owners[np.searchsorted(ends, span.start, "right") : np.searchsorted(ends, stop, "right")] = index
        owners[[0, -1]] = FRAME  # Attention rests on the first token, and the last gives the logits.
        return Reading(layout, owners)

    @cached_property
    def _splitter(self) -> TurnSplitter:
        return TurnSplitter(self._encoder.render)


def _question(layout: Layout, trusting: bool, is_given: bool) -> str:
    """The one that a few passages can answer, if the prompt is of that kind."""
    _require(len(layout.passages) >= _FEWEST_PASSAGES, "the prompt is not made of passages")
    _require(not layout.continues_a_pattern, "the prompt continues a pattern, so every example counts")
    question = layout.question or (layout.open_line if layout.are_records else "")
    _require(bool(question), "no question was found")
    task = question if trusting or is_given else f"{question}\n{layout.task}"
    _require(not cues.needs_whole_text(task), "the task needs the whole text")
    leans_on_history = not is_given and layout.follows_an_answer and cues.refers_back(question)
    _require(not leans_on_history, "the question refers to earlier turns")
    return question


def _passages(layout: Layout, question: str, least_chance: float, is_vouched_for: bool) -> Mask:
    index = Index([passage.text for passage in layout.passages])
    if not layout.are_records:
        match, each_question = index.match(question), question.split("?")[:-1][:_MOST_SENTENCES]
        parts = [part for part in map(index.match, each_question) if part.terms > 1] if len(each_question) > 1 else []
        coverage = min(part.coverage for part in parts or [match])
        _require(coverage > (0 if is_vouched_for else _LEAST_COVERAGE), "no passage matches the question")
        kept = match.likely(least_chance)
        # "Also give the price" and "My kettle has failed" ask for passages too.
        for part in map(index.match, list(dict.fromkeys(layout.request))[:_MOST_SENTENCES]):
            kept[part.log_odds.argmax()] |= part.coverage > _LEAST_COVERAGE
        return kept
    found = None if cues.goes_beyond_a_look_up(question) else index.look_up(question)
    if found is None:
        raise _DeclinedError("the prompt is short items, and the question does not just look one up")
    return np.convolve(found, np.ones(3), "same") > 0  # A record may go on in the next line.


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise _DeclinedError(reason)
