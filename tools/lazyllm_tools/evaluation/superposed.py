"""Superposition Prompting as a contender. A record's documents are the paragraphs of its context."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime import Answer, LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.rag.answering import Question
from lazyllm_runtime.rag.superposition import DEFAULT_PREAMBLE, MATCH, SALIENCIES
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_tools.document_files import paragraphs
from lazyllm_tools.evaluation.records import Record

NAME = "superposition"
_UNCACHED = "uncached"


class LatestCache:
    """The document cache of one record at a time, shared by the contenders."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._folder: Path | None = None
        self._documents: list[str] = []

    def of(self, model: Model, documents: list[str]) -> Path:
        self._folder = self._folder or self._cleanup.enter_context(scratch_folder())
        path = self._folder / "documents.safetensors"
        if documents != self._documents:
            model.answerer.store(documents, path, DEFAULT_PREAMBLE, None)
            self._documents = documents
        return path

    def close(self) -> None:
        self._cleanup.close()


@dataclass(frozen=True)
class Superposed:
    top_k: int
    saliency: str
    stored: bool
    cache: LatestCache = field(repr=False)

    @classmethod
    def named(cls, name: str, cache: LatestCache) -> "Superposed":
        top_k, saliency, stored = 1, MATCH, True
        for option in name.split(":")[1:]:
            if option.isdecimal() and len(option) < 7 and int(option) > 0:
                top_k = int(option)
            elif option in SALIENCIES:
                saliency = option
            elif option == _UNCACHED:
                stored = False
            else:
                raise LazyLLMError(
                    f"{NAME} takes, after colons, a top_k of 1 or more, a saliency ({', '.join(SALIENCIES)}) "
                    f"and {_UNCACHED!r}, as in {NAME}:2:paper; not {option!r}"
                )
        return cls(top_k, saliency, stored, cache)

    def check(self, record: Record) -> None:
        if not record.question.strip() or len(paragraphs(record.context)) < self.top_k:
            raise LazyLLMError(
                f"{record.where}: {NAME} needs a question in 'input', and {self.top_k} or more documents in "
                "'context', with blank lines between them"
            )

    def answer(self, model: Model, record: Record, max_new_tokens: int) -> Answer:
        documents = paragraphs(record.context)
        try:
            cache = self.cache.of(model, documents) if self.stored else None
            question = Question(record.question, documents, self.top_k, DEFAULT_PREAMBLE, self.saliency, cache)
            return cast(Answer, model.complete(RequestMaker(model, {}).answers(question, max_new_tokens)[0]))
        except LazyLLMError as error:
            raise LazyLLMError(f"{record.where}: {error}") from None


def holds_answer(record: Record, chosen: list[int]) -> bool:
    documents = paragraphs(record.context)
    return any(answer.casefold() in documents[index].casefold() for index in chosen for answer in record.answers)
