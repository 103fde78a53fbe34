"""The embedding interface: load a bundle, and generate from it."""

import asyncio
import os
import reprlib
import threading
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from numbers import Integral
from typing import Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.engine.settings import DEFAULT_MAX_SEQUENCES, DEFAULT_PREFIX_CACHE_DIR_MB, EngineSettings
from lazyllm_runtime.errors import LazyLLMError, RequestCancelledError, require_integer
from lazyllm_runtime.model import Model
from lazyllm_runtime.options import ChatOptions, MoreOptions, RequestOptions, require_known
from lazyllm_runtime.pruning.policy_names import PolicyLike
from lazyllm_runtime.rag.answering import Question
from lazyllm_runtime.rag.superposition import DEFAULT_PREAMBLE, MATCH
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.results import Answer, Chunk, Completion, Preview
from lazyllm_runtime.text.prompts import Prompt

DEFAULT_NEW_TOKENS = 32


class LLM:
    """A loaded bundle. Threads and tasks may share it; their requests are batched."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        prefix_cache_mb: float = 0,
        kv_cache_mb: float | None = None,
        kv_cache_dtype: str = "auto",
        max_sequences: int = DEFAULT_MAX_SEQUENCES,
        special_tokens_in_messages: bool = False,
        documents_cache_mb: float = 0,
        documents_cache: str | os.PathLike[str] | None = None,
        prefix_cache_dir: str | os.PathLike[str] | None = None,
        prefix_cache_dir_mb: float = DEFAULT_PREFIX_CACHE_DIR_MB,
    ) -> None:
        """`path` is a bundle's folder, or its id on the Hub."""
        settings = EngineSettings(
            backend,
            device,
            threads,
            prefix_cache_mb,
            kv_cache_mb,
            max_sequences,
            special_tokens_in_messages,
            documents_cache_mb,
            documents_cache,
            prefix_cache_dir,
            prefix_cache_dir_mb,
            kv_cache_dtype=kv_cache_dtype,
        )
        self._model = Model.load(path, settings)

    def close(self) -> None:
        """Cancel every request, and free the model. Later requests raise."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        cancel: threading.Event | None = None,
        query: str | None = None,
        **more: Unpack[MoreOptions],
    ) -> Completion:
        """Continue a string, token ids or chat messages. Greedy unless `temperature` is above 0.

        `query` is the text that the answer must address, should the policy not find it in the prompt.
        Setting `cancel`, from any thread, raises RequestCancelledError here after the running call.
        """
        options = RequestOptions(
            temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop, query=query, **more
        )
        return self._model.complete(self._model.generation(prompt, max_new_tokens, policy, cancel, **options))

    def generate_batch(
        self,
        prompts: Sequence[Prompt] | NDArray[np.integer],
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        cancel: threading.Event | None = None,
        query: str | None = None,
        n: int = 1,
        **more: Unpack[MoreOptions],
    ) -> list[Completion]:
        """What `generate` gives for each prompt, in order, computed together. All are checked before any runs.

        With `n`, each prompt gets that many answers in a row, which share its prefill.
        """
        rows = prompts.tolist() if isinstance(prompts, np.ndarray) else prompts
        if not isinstance(rows, list | tuple) or any(isinstance(row, Integral | Mapping) for row in rows):
            raise LazyLLMError(f"prompts must be a list of prompts, not {reprlib.repr(prompts)}; generate takes one")
        options = RequestOptions(
            temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop, query=query, **more
        )
        policy, maker, generations = self._model.policy(policy), RequestMaker(self._model, options, cancel, n), []
        for index, prompt in enumerate(rows):
            try:
                generations += maker.generations(prompt, max_new_tokens, policy)
            except RequestCancelledError:
                raise
            except LazyLLMError as error:
                raise type(error)(f"prompt {index}: {error}") from None
        return self._model.complete_all(generations)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        cancel: threading.Event | None = None,
        query: str | None = None,
        **more: Unpack[MoreOptions],
    ) -> Iterator[Chunk]:
        """As `generate`, a token at a time. Bad arguments raise here, not at the first chunk."""
        options = RequestOptions(
            temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop, query=query, **more
        )
        return self._model.engine.stream(self._model.generation(prompt, max_new_tokens, policy, cancel, **options))

    async def agenerate(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        **options: Unpack[RequestOptions],
    ) -> Completion:
        """As `generate`, without blocking the event loop. Cancelling the task stops the work."""
        chunks = self.astream(prompt, max_new_tokens, policy, **options)
        (completion,) = [chunk.completion async for chunk in chunks if chunk.completion]
        return completion

    async def astream(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        **options: Unpack[RequestOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for `async for`. Bad arguments raise at the first chunk."""
        if "cancel" in options:
            raise LazyLLMError("an async request takes no cancel event; cancel its task")
        left = threading.Event()
        try:
            generation = await asyncio.to_thread(
                self._model.generation, prompt, max_new_tokens, policy, left, **options
            )
        except asyncio.CancelledError:
            left.set()  # Or its thread would go on planning.
            raise
        async with aclosing(self._model.engine.astream([generation])) as chunks:
            async for _, chunk in chunks:
                yield chunk

    def next_logits(
        self, prompt: Prompt, policy: PolicyLike | None = None, *, query: str | None = None
    ) -> NDArray[np.float32]:
        """The logits [vocab] of the token after the prompt."""
        return self._model.logits_along(prompt, [0], policy, query)[0]

    def preview(
        self,
        prompt: Prompt,
        policy: PolicyLike | None = None,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        cancel: threading.Event | None = None,
        **options: Unpack[RequestOptions],
    ) -> Preview:
        """What `generate` would do from cold, given the same arguments. No layer runs."""
        require_integer("max_new_tokens", max_new_tokens, 1)
        return RequestMaker(self._model, options, cancel).preview(prompt, policy)

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """The token ids that `generate` would start from."""
        require_known(options, ChatOptions)
        return list(self._model.encoder.encode(prompt, chat=options))

    def answer(
        self,
        question: str,
        documents: Sequence[str],
        top_k: int = 1,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        *,
        cache: str | os.PathLike[str] | None = None,
        preamble: str = DEFAULT_PREAMBLE,
        saliency: str = MATCH,
        cancel: threading.Event | None = None,
    ) -> Answer:
        """Answer greedily from the `top_k` most salient documents. `cache` is a file from `cache_documents`."""
        asked = Question(question, documents, top_k, preamble, saliency, cache)
        (generation,) = RequestMaker(self._model, {}, cancel).answers(asked, max_new_tokens)
        return cast(Answer, self._model.complete(generation))

    def cache_documents(
        self,
        documents: Sequence[str],
        path: str | os.PathLike[str],
        *,
        preamble: str = DEFAULT_PREAMBLE,
        cancel: threading.Event | None = None,
    ) -> None:
        """Compute the documents ahead, and store them for `answer`, in this process or another."""
        self._model.answerer.store(documents, path, preamble, cancel)
