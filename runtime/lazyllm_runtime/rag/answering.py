"""Questions on documents: find their caches, in memory or in a file, and set up the paths."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.cache.recent import Recent
from lazyllm_runtime.engine.engine import Engine
from lazyllm_runtime.errors import LazyLLMError, require_integer, require_path
from lazyllm_runtime.pruning.hybrid import refuse_if_hybrid
from lazyllm_runtime.rag.document_cache import NotStoredError, StoredDocuments, stored_preamble, write_cache
from lazyllm_runtime.rag.documents import (
    MAX_CHARACTERS,
    MAX_DOCUMENTS,
    Collection,
    Computed,
    Documents,
    FreshDocuments,
    require_documents,
    require_text,
)
from lazyllm_runtime.rag.extension import Extender
from lazyllm_runtime.rag.superposition import DEFAULT_PREAMBLE, MATCH, Superposition
from lazyllm_runtime.text.chat import checked_messages, split_off_images
from lazyllm_runtime.text.prompts import PromptEncoder

_CHARACTERS_A_DOCUMENT = 100
"""What it costs to index a document, besides its text."""


@dataclass(frozen=True)
class Question:
    text: str
    documents: Sequence[str]
    top_k: int
    preamble: str
    saliency: str = MATCH
    cache: str | os.PathLike[str] | None = None
    """It must hold the documents."""


class Answerer:
    def __init__(
        self,
        engine: Engine,
        manifest: Manifest,
        encoder: PromptEncoder,
        budget_bytes: int,
        stored: str | os.PathLike[str] | None,
    ) -> None:
        """`stored` is a document cache, which serves the questions whose documents it holds."""
        self._engine, self._manifest, self._encoder = engine, manifest, encoder
        self._caches = Recent[Computed](budget_bytes)
        self._collections = Recent[Collection](MAX_CHARACTERS + MAX_DOCUMENTS * _CHARACTERS_A_DOCUMENT)
        self._stored = None if stored is None else Path(require_path("documents_cache", stored))
        if self._stored:
            self._require_attention_alone()
        self._preamble = stored_preamble(self._stored) if self._stored else DEFAULT_PREAMBLE
        if self._stored:  # A cache of another model is refused now.
            StoredDocuments(self._stored, manifest, encoder, self._preamble, encoder.around(self._preamble)[0], [])

    def question_in(self, prompt: object, documents: Sequence[str], top_k: int | None) -> Question:
        """A system message takes the place of the preamble."""
        self._require_attention_alone()
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        chat: Any = prompt if is_chat else [{"role": "user", "content": prompt}]
        messages, images = split_off_images(chat, bool(self._manifest.vision))
        if images:
            raise LazyLLMError("images cannot go with documents")
        messages = checked_messages(messages)
        if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise LazyLLMError("with documents, the chat must be one user's message, after at most one system message")
        preamble = messages[0]["content"] if len(messages) > 1 else self._preamble
        top_k = 1 if top_k is None else require_integer("top_documents", top_k, 1)
        if isinstance(documents, list | tuple) and top_k > len(documents):
            raise LazyLLMError(f"top_documents is {top_k}, but the number of documents is {len(documents)}")
        return Question(messages[-1]["content"], documents, top_k, preamble)

    def paths(self, question: Question, cancel: threading.Event | None, salt: int) -> Superposition:
        extender, encoder = Extender(self._engine, cancel), self._encoder
        text, collection = require_text("the question", question.text), self._collection(question.documents, salt)
        if require_integer("top_k", question.top_k, 1) > len(collection.texts):
            raise LazyLLMError(f"top_k is {question.top_k}, but the number of documents is {len(collection.texts)}")
        preamble = require_text("the preamble", question.preamble)
        opening, closing = encoder.around(preamble)
        source: Documents | None = None
        if question.cache is not None:
            path = Path(require_path("cache", question.cache))
            source = StoredDocuments(path, self._manifest, encoder, preamble, opening, collection.texts)
        elif self._stored:
            with suppress(NotStoredError):
                source = StoredDocuments(self._stored, self._manifest, encoder, preamble, opening, collection.texts)
        source = source or FreshDocuments(extender, collection, opening, self._caches, salt)
        return Superposition(extender, encoder, source, collection, text, closing, question.top_k, question.saliency)

    def store(
        self, documents: Sequence[str], path: str | os.PathLike[str], preamble: str, cancel: threading.Event | None
    ) -> None:
        extender, collection = Extender(self._engine, cancel), self._collection(documents, 0)
        preamble = require_text("the preamble", preamble)
        fresh = FreshDocuments(extender, collection, self._encoder.around(preamble)[0], Recent(0))
        write_cache(Path(require_path("path", path)), self._manifest, self._encoder, preamble, collection.texts, fresh)

    def _require_attention_alone(self) -> None:
        advice = "states cannot be joined, so put the documents in the prompt, where a policy can choose among them"
        refuse_if_hybrid(self._manifest, "Superposition Prompting (documents and document caches)", advice)

    def _collection(self, documents: Sequence[str], salt: int) -> Collection:
        self._require_attention_alone()
        texts = tuple(require_documents(documents))
        if (collection := self._collections.get((salt, texts))) is None:
            collection = Collection(self._encoder, texts)
            self._collections.put((salt, texts), collection, sum(len(each) + _CHARACTERS_A_DOCUMENT for each in texts))
        return collection
