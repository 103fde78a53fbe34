"""Superposition Prompting (Merth et al., 2024): each document and its own copy of the question form a path."""

import heapq
import logging
import math
import reprlib
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache.prefixes import CachedPrefix
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.rag.documents import DOCUMENT_END, Collection, Documents, require_room
from lazyllm_runtime.rag.extension import Extender
from lazyllm_runtime.results import Answer, Completion
from lazyllm_runtime.text.prompts import PromptEncoder

DEFAULT_PREAMBLE = "Answer the question from the documents, in a few words."
MATCH, LIKELIHOOD, PAPER = SALIENCIES = "match", "likelihood", "paper"
_LABEL, _REPLY_START = "Question:", "Answer:"
_RIVALS = 2
"""How many paths beyond `top_k` the match saliency may run."""
_RIVAL_SHARE = 0.5
"""Of the best word match. A document with less is no rival."""
_MOST_SQUEEZE = 2.5
"""Tokens to a position. Past this, models misread."""

logger = logging.getLogger("lazyllm_runtime")


@dataclass(frozen=True)
class _Path:
    index: int
    saliency: float
    document: CachedPrefix
    question: CachedPrefix


class Superposition:
    """One question. The constructor checks and tokenises; `join` runs the model."""

    def __init__(
        self,
        extender: Extender,
        encoder: PromptEncoder,
        documents: Documents,
        collection: Collection,
        question: str,
        closing: str,
        top_k: int,
        saliency: str,
    ) -> None:
        if saliency not in SALIENCIES:
            raise LazyLLMError(f"saliency must be one of {', '.join(SALIENCIES)}, not {reprlib.repr(saliency)}")
        self._extender, self._documents, self._texts = extender, documents, collection.texts
        self._encoder, self._top_k, self._saliency = encoder, top_k, saliency
        self._question = encoder.piece(f"{_LABEL} {question}", "the question")
        self._label_tokens, self._closing = len(encoder.piece(_LABEL)), encoder.template_piece(closing + _REPLY_START)
        self._matches = collection.match_scores(question) if saliency == MATCH else [0.0] * len(self._texts)
        opening, context = len(documents.layout.opening), extender.shape.max_context
        beside = opening + len(self._question) + len(self._closing)
        require_room("the question", len(self._question), opening + len(self._closing) + 1, context)
        for index, length in enumerate(documents.lengths):
            require_room(f"document {index}", length, beside, context)
        require_room("the mean document", math.ceil(documents.layout.extent), beside, context)
        self._candidates = self._shortlist()
        self.chosen: list[int] = []

    def join(self, max_new_tokens: int) -> PlannedPrompt:
        """The best paths side by side, and what closes the prompt."""
        opening, context = self._documents.opening(), self._extender.shape.max_context
        # Only the best so far stay in memory. Ties go by text, so that the documents' order decides nothing.
        every_path = (self._path(opening, index) for index in self._candidates)
        paths = heapq.nsmallest(self._top_k, every_path, lambda path: (-path.saliency, self._texts[path.index]))
        self.chosen = [path.index for path in paths]
        self._warn_if_squeezed(paths[0])
        prefixes = [opening, *(part for path in paths for part in (path.document, path.question))]
        if (length := sum(map(len, prefixes)) + len(self._closing)) > context:
            raise LazyLLMError(
                f"the {len(paths)} best documents and their questions have {length} tokens, but this bundle's "
                f"context holds {context}; lower top_k"
            )
        own = [self._path_positions(len(path.document)) for path in paths]
        positions = np.concatenate([np.arange(len(opening)), *own, own[0][-1] + 1 + np.arange(len(self._closing))])
        budget = max(1, min(max_new_tokens, context - max(length, math.ceil(positions[-1]) + 1)))
        return self._extender.prompt(prefixes, self._closing, positions, budget - 1)

    def answer(self, joined: Completion) -> Answer:
        """Its statistics cover every path, each with its copy of the question, and not only those that were joined."""
        opening, lengths = len(self._documents.layout.opening), self._documents.lengths
        prompt_tokens = opening + sum(lengths) + len(lengths) * len(self._question) + len(self._closing)
        needed = opening + sum(lengths[index] for index in self._candidates)
        reused = needed - self._documents.computed
        computed = len(self._candidates) * len(self._question) + len(self._closing) + needed - reused
        layers = self._extender.shape.layers
        stats = replace(
            joined.stats,
            prompt_tokens=prompt_tokens,
            prefill_tokens_per_layer=[computed] * layers,
            prompt_computed=computed / prompt_tokens,
            reused_tokens=reused,
            route="superposition",
            reused_layers=layers if reused else 0,
        )
        return Answer(**vars(replace(joined, stats=stats)), documents=self.chosen)

    def quotable_ids(self) -> list[int]:
        """The chosen documents and the question, as the answer may repeat them."""
        documents = [token for index in self.chosen for token in self._encoder.piece(self._texts[index] + DOCUMENT_END)]
        return [*documents, *self._question, *self._closing]

    def _warn_if_squeezed(self, path: _Path) -> None:
        if len(path.document) > _MOST_SQUEEZE * (extent := self._documents.layout.extent):
            logger.warning(
                f"document {path.index} has {len(path.document)} tokens in {extent:.0f} positions, and may be misread; "
                "give documents of similar lengths, and join headings and other very short ones to their text"
            )

    def _shortlist(self) -> list[int]:
        matches = self._matches
        ranked = sorted(range(len(matches)), key=lambda index: (-matches[index], self._texts[index]))
        if not matches[ranked[0]]:  # Words say nothing, so the model reads every document.
            return ranked
        rivals = ranked[self._top_k : self._top_k + _RIVALS]
        return ranked[: self._top_k] + [each for each in rivals if matches[each] >= _RIVAL_SHARE * matches[ranked[0]]]

    def _path(self, opening: CachedPrefix, index: int) -> _Path:
        document, document_score = self._documents.document(index, scored=self._saliency == PAPER)
        positions = np.append(np.arange(len(opening)), self._path_positions(len(document)))
        question, found = self._extender.extend([opening, document], self._question, positions, scored=True)
        if self._saliency == PAPER:
            saliency = fmean(found or [0]) + document_score
        else:  # Both terms are logarithms of how much likelier the document makes the question's words.
            saliency = sum(found[self._label_tokens - 1 :]) + self._matches[index]
        return _Path(index, saliency, document, question)

    def _path_positions(self, document_tokens: int) -> NDArray[np.float64]:
        layout = self._documents.layout
        question = len(layout.opening) + layout.extent + np.arange(len(self._question))
        return np.append(layout.positions(document_tokens), question)
