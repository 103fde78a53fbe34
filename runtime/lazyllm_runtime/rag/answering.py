"""`LLM.answer` and `LLM.cache_documents`."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.request import check_cancelled
from lazyllm_runtime.engine.sampling import Sampler
from lazyllm_runtime.errors import LazyLLMError, require_integer, require_path
from lazyllm_runtime.model import Model
from lazyllm_runtime.rag.document_cache import StoredDocuments, write_cache
from lazyllm_runtime.rag.documents import Documents, FreshDocuments, require_documents, require_text
from lazyllm_runtime.rag.extension import Extender
from lazyllm_runtime.rag.superposition import Superposition
from lazyllm_runtime.results import Answer
from lazyllm_runtime.text.detokeniser import TextStream


def answer_from_documents(
    model: Model,
    question: str,
    documents: Sequence[str],
    top_k: int,
    max_new_tokens: int,
    cache: str | os.PathLike[str] | None,
    preamble: str,
    saliency: str,
    cancel: threading.Event | None,
) -> Answer:
    started, extender = perf_counter(), _extender(model, cancel)
    question, texts = require_text("the question", question), require_documents(documents)
    if require_integer("top_k", top_k, 1) > len(texts):
        raise LazyLLMError(f"top_k is {top_k}, but the number of documents is {len(texts)}")
    max_new_tokens = require_integer("max_new_tokens", max_new_tokens, 1)
    preamble = require_text("the preamble", preamble)
    opening, closing = model.encoder.around(preamble)
    source: Documents
    if cache is None:
        source = FreshDocuments(extender, model.encoder, texts, opening)
    else:
        path = Path(require_path("cache", cache))
        source = StoredDocuments(path, model.manifest, model.encoder, preamble, opening, texts)
    paths = Superposition(extender, model.encoder, source, texts, question, closing, top_k, saliency)
    joined, text = paths.join(max_new_tokens), TextStream(model.encoder.tokenizer, None)
    generation = Generation(joined, Sampler(), text, model.end_token_ids, cancel, perf_counter() - started)
    return paths.answer(model.complete(generation), stored=cache is not None)


def store_documents(
    model: Model, documents: Sequence[str], path: str | os.PathLike[str], preamble: str, cancel: threading.Event | None
) -> None:
    extender = _extender(model, cancel)
    texts, preamble = require_documents(documents), require_text("the preamble", preamble)
    fresh = FreshDocuments(extender, model.encoder, texts, model.encoder.around(preamble)[0])
    write_cache(Path(require_path("path", path)), model.manifest, model.encoder, preamble, texts, fresh)


def _extender(model: Model, cancel: threading.Event | None) -> Extender:
    model.engine.check_open()
    check_cancelled(cancel)
    return Extender(model, cancel)
