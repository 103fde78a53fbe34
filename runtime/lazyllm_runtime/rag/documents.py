"""Documents for Superposition Prompting: their tokens, their shared positions, and their caches, computed on demand."""

import math
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache.kv_cache import CachedPrefix
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.rag.extension import Extender
from lazyllm_runtime.text.prompts import PromptEncoder

DOCUMENT_END = "\n\n"
MAX_DOCUMENTS = 100_000
MAX_CHARACTERS = 2**26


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

    def opening(self) -> CachedPrefix: ...

    def document(self, index: int, scored: bool) -> tuple[CachedPrefix, float]:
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


class FreshDocuments:
    def __init__(self, extender: Extender, encoder: PromptEncoder, texts: Sequence[str], opening: list[int]) -> None:
        self._extender = extender
        self._token_ids = []
        for index, text in enumerate(texts):
            self._token_ids.append(np.array(encoder.piece(text + DOCUMENT_END, f"document {index}")))
            require_room(f"document {index}", len(self._token_ids[-1]), len(opening), extender.shape.max_context)
        self.lengths = [len(each) for each in self._token_ids]
        # An exact sum, so that the documents' order cannot change it.
        self.layout = Layout(opening, len(texts) / math.fsum(1 / length for length in self.lengths))

    def opening(self) -> CachedPrefix:
        return self._opening

    def document(self, index: int, scored: bool) -> tuple[CachedPrefix, float]:
        positions = np.append(np.arange(len(self._opening)), self.layout.positions(self.lengths[index]))
        prefix, found = self._extender.extend([self._opening], self._token_ids[index].tolist(), positions, scored)
        return prefix, fmean(found or [0])

    @cached_property
    def _opening(self) -> CachedPrefix:
        token_ids = self.layout.opening
        return self._extender.extend([], token_ids, np.arange(len(token_ids)), False)[0]
