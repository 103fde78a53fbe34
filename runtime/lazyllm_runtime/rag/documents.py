"""Documents for Superposition Prompting: their tokens, their shared positions, and their caches, computed on demand."""

import math
import reprlib
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache.prefixes import CachedPrefix
from lazyllm_runtime.cache.recent import Recent
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.rag.bm25 import WordIndex, search_terms
from lazyllm_runtime.rag.extension import Extender
from lazyllm_runtime.text.prompts import PromptEncoder

DOCUMENT_END = "\n\n"
MAX_DOCUMENTS = 100_000
MAX_CHARACTERS = 2**26

Computed = tuple[CachedPrefix, float]


@dataclass(frozen=True)
class Layout:
    """All that the documents' keys and values depend on, apart from the model and their own text."""

    opening: list[int]
    """The preamble, in the chat template."""
    extent: float
    """How many positions every document spans."""

    def positions(self, document_tokens: int) -> NDArray[np.float64]:
        return len(self.opening) + np.arange(document_tokens) * (self.extent / document_tokens)


class Documents(Protocol):
    layout: Layout
    lengths: list[int]
    """In tokens."""
    computed: int
    """How many tokens it has had to compute so far."""

    def opening(self) -> CachedPrefix: ...

    def document(self, index: int, scored: bool) -> Computed:
        """With the mean log-probability of its tokens after the first, which may be 0 unless `scored`."""


def require_documents(documents: object) -> list[str]:
    if not isinstance(documents, list | tuple):
        raise LazyLLMError(f"documents must be a list of strings, not {reprlib.repr(documents)}")
    if not documents:
        raise LazyLLMError("there are no documents; give at least one")
    if len(documents) > MAX_DOCUMENTS:
        raise LazyLLMError(f"there are {len(documents)} documents, and the limit is {MAX_DOCUMENTS}")
    texts = [require_text(f"document {index}", document) for index, document in enumerate(documents)]
    if (characters := sum(map(len, texts))) > MAX_CHARACTERS:
        raise LazyLLMError(f"the documents have {characters} characters, and the limit is {MAX_CHARACTERS}")
    return texts


def require_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise LazyLLMError(f"{name} must be a string, not {reprlib.repr(text)}")
    if not text.strip():
        raise LazyLLMError(f"{name} is empty")
    return unicodedata.normalize("NFC", text.strip())


def require_room(name: str, tokens: int, beside: int, context: int) -> None:
    if tokens + beside > context:
        raise LazyLLMError(
            f"{name} has {tokens} tokens and needs {beside} more around it, but this bundle's context holds {context}"
        )


class Collection:
    """What is worked out once for some documents, whatever the question."""

    def __init__(self, encoder: PromptEncoder, texts: Sequence[str]) -> None:
        self._encoder, self.texts = encoder, texts

    def match_scores(self, question: str) -> list[float]:
        return [float(each) for each in self._index.scores(search_terms(question))]

    @cached_property
    def _index(self) -> WordIndex:
        return WordIndex(map(search_terms, self.texts))

    @cached_property
    def token_ids(self) -> list[NDArray[np.int32]]:
        pieces = (
            self._encoder.piece(text + DOCUMENT_END, f"document {index}") for index, text in enumerate(self.texts)
        )
        return [np.array(piece, np.int32) for piece in pieces]


class FreshDocuments:
    def __init__(
        self, extender: Extender, collection: Collection, opening: list[int], kept: Recent[Computed], salt: int = 0
    ) -> None:
        """What is in `kept` is not computed again."""
        self._extender, self._collection, self._kept = extender, collection, kept
        self.lengths, self.computed = [len(each) for each in collection.token_ids], 0
        for index, length in enumerate(self.lengths):
            require_room(f"document {index}", length, len(opening), extender.shape.max_context)
        # An exact sum, so that the documents' order cannot change it.
        self.layout = Layout(opening, len(self.lengths) / math.fsum(1 / length for length in self.lengths))
        self._key = salt, tuple(opening)

    def opening(self) -> CachedPrefix:
        return self._opening

    def document(self, index: int, scored: bool) -> Computed:
        positions = np.append(np.arange(len(self._opening)), self.layout.positions(self.lengths[index]))
        key = self._key, self.layout.extent, self._collection.texts[index], scored
        return self._extended(key, [self._opening], self._collection.token_ids[index].tolist(), positions, scored)

    @cached_property
    def _opening(self) -> CachedPrefix:
        token_ids = self.layout.opening
        return self._extended(self._key, [], token_ids, np.arange(len(token_ids)), False)[0]

    def _extended(
        self, key: Hashable, prefixes: list[CachedPrefix], token_ids: list[int], positions: NDArray[Any], scored: bool
    ) -> Computed:
        if (found := self._kept.get(key)) is None:
            prefix, logprobs = self._extender.extend(prefixes, token_ids, positions, scored)
            self._kept.put(key, found := (prefix, fmean(logprobs or [0])), prefix.keys_and_values.nbytes)
            self.computed += len(token_ids)
        return found
