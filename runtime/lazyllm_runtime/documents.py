"""Documents for Superposition Prompting: their tokens, their shared positions, and their caches, computed on demand."""

import math
import reprlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache_index import Span
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.policy import Policy
from lazyllm_runtime.prompts import PromptEncoder
from lazyllm_runtime.stepping import Request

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

    def opening(self) -> Span: ...

    def document(self, index: int, scored: bool) -> tuple[Span, float]:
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


def extend(
    executor: Executor, known: Sequence[Span], token_ids: list[int], positions: NDArray[Any], scored: bool
) -> tuple[Span, list[float]]:
    """Compute `token_ids` after `known`; `positions` covers both. If `scored`, as `Request.read_prompt`."""
    start = sum(map(len, known))
    prompt = [0] * start + token_ids  # A dense request never looks at the ids of what is known.
    request = Request(executor, Policy(), prompt, len(prompt), None, known=known, positions=positions)
    found = request.read_prompt(prompt) if scored else request.step(prompt)
    if not np.isfinite(found).all():
        raise FloatingPointError
    caches = executor.save_caches(range(executor.shape.layers), range(start, len(prompt)))
    return Span(caches), list(found) if scored else []


class FreshDocuments:
    def __init__(self, executor: Executor, encoder: PromptEncoder, texts: Sequence[str], opening: list[int]) -> None:
        self._executor = executor
        self._token_ids = []
        for index, text in enumerate(texts):
            self._token_ids.append(np.array(encoder.piece(text + "\n\n", f"document {index}")))
            require_room(f"document {index}", len(self._token_ids[-1]), len(opening), executor.shape.max_context)
        self.lengths = [len(each) for each in self._token_ids]
        # An exact sum, so that the documents' order cannot change it.
        self.layout = Layout(opening, len(texts) / math.fsum(1 / length for length in self.lengths))

    def opening(self) -> Span:
        return self._opening

    def document(self, index: int, scored: bool) -> tuple[Span, float]:
        positions = np.append(np.arange(len(self._opening)), self.layout.positions(self.lengths[index]))
        span, found = extend(self._executor, [self._opening], self._token_ids[index].tolist(), positions, scored)
        return span, fmean(found or [0])

    @cached_property
    def _opening(self) -> Span:
        token_ids = self.layout.opening
        return extend(self._executor, [], token_ids, np.arange(len(token_ids)), False)[0]
