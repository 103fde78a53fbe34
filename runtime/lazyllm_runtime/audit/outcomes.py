"""Compare a pruned answer with the dense model's. A different answer is not yet a worse one."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.rag.bm25 import WordIndex, content_terms
from lazyllm_runtime.results import Completion, Passage
from lazyllm_runtime.text.detokeniser import token_texts

SAME, REWORDED, USED_DROPPED = OUTCOMES = "same", "reworded", "used_dropped"
_RARE_HOLDERS = 2
"""Overlapping chunks may both hold a word."""


@dataclass(frozen=True)
class Finding:
    outcome: str
    pruned: str
    dense: str
    evidence: Passage | None
    """The passage that dense's answer draws on, if that can be told."""


def said(completion: Completion) -> str:
    """One that was cut short in its thought has nothing else to compare."""
    calls = (f"{each.name}({json.dumps(each.arguments, ensure_ascii=False)})" for each in completion.tool_calls)
    return "\n".join([completion.text, *calls]).strip() or completion.reasoning or ""


def seen_text(planned: PlannedPrompt) -> str:
    return "".join(token_texts(planned.tokenizer, planned.token_ids.tolist()))


def compare(pruned: str, dense: str, passages: Sequence[Passage], seen: str) -> Finding:
    """`seen` is the prompt that the pruned answer came from."""
    outcome = SAME if pruned == dense else REWORDED
    if not passages:
        return Finding(outcome, pruned, dense, None)
    texts, is_dropped = [each.text for each in passages], np.array([not each.kept for each in passages])
    quoted = quoted_passages(dense, texts, content_terms(f"{seen} {pruned}")) & is_dropped
    if quoted.any():
        outcome = USED_DROPPED
    else:
        for kept in (each for each in passages if each.kept):  # This leaves the question and the instructions.
            seen = seen.replace(kept.text, " ", 1)
        quoted = quoted_passages(dense, texts, content_terms(seen))
    holders = (each for each, is_quoted in zip(passages, quoted, strict=True) if is_quoted)
    return Finding(outcome, pruned, dense, max(holders, key=lambda each: each.score or 0, default=None))


def quoted_passages(answer: str, passages: Iterable[str], known_terms: Iterable[str]) -> NDArray[np.bool_]:
    """Those that best match the answer's rare words. A word that is known from elsewhere shows nothing."""
    index, known = WordIndex(map(content_terms, passages)), set(known_terms)
    scores = index.scores(
        term for term in content_terms(answer) if term not in known and index.holders(term) <= _RARE_HOLDERS
    )
    return np.asarray((scores > 0) & (scores == scores.max()))
