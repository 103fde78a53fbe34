"""The embedding interface: load a bundle, and generate from it."""

import asyncio
import logging
import os
import reprlib
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends import open_backend
from lazyllm_runtime.background import in_background
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.cache_index import Span
from lazyllm_runtime.document_cache import StoredDocuments, write_cache
from lazyllm_runtime.documents import Documents, FreshDocuments, require_documents, require_text
from lazyllm_runtime.errors import (
    LazyLLMError,
    RequestCancelledError,
    explaining_memory_errors,
    require_integer,
    require_number,
    require_path,
)
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.policy_names import DEFAULT, UNCALIBRATED, PolicyLike, resolve_policy, stored_default
from lazyllm_runtime.prefix_cache import PrefixCache
from lazyllm_runtime.prompts import Prompt, PromptEncoder
from lazyllm_runtime.results import Answer, Chunk, Completion, Stats
from lazyllm_runtime.sampling import Sampler
from lazyllm_runtime.stepping import Request
from lazyllm_runtime.superposition import DEFAULT_PREAMBLE, MATCH, Superposition
from lazyllm_runtime.text_stream import TextStream
from lazyllm_runtime.turns import Turns

logger = logging.getLogger("lazyllm_runtime")
logger.addHandler(logging.NullHandler())  # Without one, Python prints warnings itself.

DEFAULT_NEW_TOKENS = 32


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None


class LLM:
    """A loaded bundle. Threads and tasks may share it; their requests take turns."""

    _executor_type = Executor

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        prefix_cache_mb: float = 0,
    ) -> None:
        if require_number("prefix_cache_mb", prefix_cache_mb) < 0:
            raise LazyLLMError(f"prefix_cache_mb must be at least 0, not {prefix_cache_mb}")
        bundle = Bundle(Path(require_path("the bundle folder", path)))
        self._manifest = bundle.manifest
        self._prompts = PromptEncoder(bundle)
        with explaining_memory_errors(bundle.manifest.shape.max_context):
            self._backend = open_backend(bundle, backend, device, threads)
            self._memory = self._backend.memory
            with self._memory.active():
                self._executor = self._executor_type(self._backend, bundle.manifest)
        self._prefixes = self._prefix_cache(prefix_cache_mb) if prefix_cache_mb else None
        self._turns, self._closed = Turns(), False
        self._worker = ThreadPoolExecutor(1, "lazyllm")  # Its thread starts with the first async request.
        self._told_of_default = False

    def close(self) -> None:
        """Cancel every request, and free the model. Later requests raise."""
        self._closed = True
        self._turns.wait_until_idle()
        self._executor.release()
        self._prefixes = None
        vars(self).pop("_backend", None)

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
    ) -> Completion:
        """Continue a string, token ids or chat messages. Greedy unless `temperature` is above 0.

        Setting `cancel`, from any thread, raises RequestCancelledError here before the next layer.
        """
        options = SamplingOptions(temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop)
        return _completion(self.stream(prompt, max_new_tokens, policy, cancel=cancel, **options))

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
    ) -> Iterator[Chunk]:
        """As `generate`, a token at a time. Bad arguments raise here, not at the first chunk."""
        started = perf_counter()
        self._check(cancel)
        max_new_tokens = require_integer("max_new_tokens", max_new_tokens, 1)
        sampler = Sampler(temperature, top_p, top_k, seed)
        text = TextStream(self._prompts.tokenizer, stop)
        prompt_ids = self._prompts.encode(prompt)
        # The first token needs no slot, so even a prompt that fills the context gets one.
        budget = max(1, min(max_new_tokens, self._manifest.shape.max_context - len(prompt_ids)))
        request = self._new_request(policy, prompt_ids, budget)
        return self._decode(request, prompt_ids, budget, sampler, text, perf_counter() - started, cancel)

    async def agenerate(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Completion:
        """As `generate`, without blocking the event loop. Cancelling the task stops the work."""
        return _completion([chunk async for chunk in self.astream(prompt, max_new_tokens, policy, **options)])

    async def astream(
        self,
        prompt: Prompt,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        policy: PolicyLike | None = None,
        **options: Unpack[SamplingOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for `async for`. Bad arguments raise at the first chunk."""
        if "cancel" in options:
            raise LazyLLMError("an async request takes no cancel event; cancel its task")
        cancel = threading.Event()
        chunks = await asyncio.to_thread(self.stream, prompt, max_new_tokens, policy, cancel=cancel, **options)
        async with aclosing(in_background(self._worker, chunks, cancel)) as arriving:
            async for chunk in arriving:
                yield chunk

    def next_logits(self, prompt: Prompt, policy: PolicyLike | None = None) -> NDArray[np.float32]:
        """The logits [vocab] of the token after the prompt."""
        prompt_ids = self._prompts.encode(prompt)
        request = self._new_request(policy, prompt_ids, 0)
        with self._turns.finishing(request):
            return self._step(request, prompt_ids)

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
        started = perf_counter()
        self._check(cancel)
        question, texts = require_text("the question", question), require_documents(documents)
        if require_integer("top_k", top_k, 1) > len(texts):
            raise LazyLLMError(f"top_k is {top_k}, but the number of documents is {len(texts)}")
        max_new_tokens = require_integer("max_new_tokens", max_new_tokens, 1)
        preamble = require_text("the preamble", preamble)
        opening, closing = self._prompts.around(preamble)
        source: Documents
        if cache is None:
            source = FreshDocuments(self._executor, self._prompts, texts, opening)
        else:
            path = Path(require_path("cache", cache))
            source = StoredDocuments(path, self._manifest, self._memory, self._prompts, preamble, texts)
        paths = Superposition(self._executor, self._prompts, source, texts, question, closing, top_k, saliency)
        with self._turn(None, cancel):
            request, prompt_ids, budget = paths.join(max_new_tokens)
        greedy, text = Sampler(None, None, None, None), TextStream(self._prompts.tokenizer, None)
        joined = _completion(self._decode(request, prompt_ids, budget, greedy, text, perf_counter() - started, cancel))
        return paths.answer(joined, stored=cache is not None)

    def cache_documents(
        self,
        documents: Sequence[str],
        path: str | os.PathLike[str],
        *,
        preamble: str = DEFAULT_PREAMBLE,
        cancel: threading.Event | None = None,
    ) -> None:
        """Compute the documents ahead, and store them for `answer`, in this process or another."""
        self._check(cancel)
        texts, preamble = require_documents(documents), require_text("the preamble", preamble)
        fresh = FreshDocuments(self._executor, self._prompts, texts, self._prompts.around(preamble)[0])

        def on_host(compute: Callable[[], tuple[Span, float]]) -> tuple[NDArray[Any], float]:
            with self._turn(None, cancel):  # A turn a document, so that other requests go on.
                span, score = compute()
                return self._memory.download(span.caches), score

        write_cache(Path(require_path("path", path)), self._manifest, preamble, texts, fresh, on_host)

    def _prefix_cache(self, megabytes: float) -> PrefixCache:
        try:
            with self._memory.active():
                return PrefixCache(int(min(megabytes, 2**40) * 2**20), self._manifest, self._memory)
        except MemoryError:
            raise LazyLLMError(f"not enough memory for a prefix cache of {megabytes:g} MB; make it smaller") from None

    def _new_request(self, policy: PolicyLike | None, prompt_ids: list[int], new_tokens: int) -> Request:
        if policy is None:
            policy = stored_default(self._manifest)
            if DEFAULT not in self._manifest.policies and not self._told_of_default:
                self._told_of_default = True
                logger.warning(UNCALIBRATED)
        resolved = resolve_policy(policy, self._manifest)
        capacity, tokenizer = len(prompt_ids) + new_tokens, self._prompts.tokenizer
        return Request(self._executor, resolved, prompt_ids, capacity, tokenizer, prefixes=self._prefixes)

    def _decode(
        self,
        request: Request,
        prompt_ids: list[int],
        budget: int,
        sampler: Sampler,
        text: TextStream,
        busy_s: float,
        cancel: threading.Event | None,
    ) -> Iterator[Chunk]:
        generated: list[int] = []
        with self._turns.finishing(request):
            while True:
                resumed, shown = perf_counter(), len(text.text)
                token = sampler(self._step(request, generated[-1:] or prompt_ids, cancel))
                generated.append(token)
                ended = token in self._manifest.end_token_ids
                if not ended:
                    text.push(token)
                busy_s += perf_counter() - resumed
                if len(generated) == 1:
                    ttft_s, prefill = busy_s, request.prompt_tokens_per_layer()
                if ended or text.stopped or len(generated) == budget:
                    break
                yield Chunk(text.text[shown:], token)

        text.finish()
        computed = sum(request.prompt_tokens_per_layer()) / (len(prompt_ids) * len(prefill))
        stats = Stats(ttft_s, busy_s, len(prompt_ids), prefill, computed, request.reused_tokens)
        completion = Completion(text.text, generated, "stop" if ended or text.stopped else "length", stats)
        yield Chunk(text.text[shown:], token, completion)

    def _step(
        self, request: Request, token_ids: list[int], cancel: threading.Event | None = None
    ) -> NDArray[np.float32]:
        with self._turn(request, cancel):
            logits = request.step(token_ids)
            if not np.isfinite(logits).all():
                raise FloatingPointError
            return logits

    @contextmanager
    def _turn(self, request: Request | None, cancel: threading.Event | None) -> Iterator[None]:
        """Sole use of the executor. With no request, for work that leaves nothing in it."""
        check = partial(self._check, cancel)
        with (
            self._turns.taken(request, check),
            explaining_memory_errors(self._manifest.shape.max_context),
            self._memory.active(),
        ):
            self._turns.hand_caches_to(request)
            try:
                with self._executor.checking(check):
                    yield
            except FloatingPointError:
                self._executor.wipe_caches()
                if self._prefixes:
                    self._prefixes.clear()
                dtype = self._manifest.dtype
                advice = "export it with --dtype float32 or bfloat16" if dtype == "float16" else "check its checkpoint"
                raise LazyLLMError(f"the model's logits are not finite in {dtype}; {advice}") from None

    def _check(self, cancel: threading.Event | None) -> None:
        if self._closed:
            raise RequestCancelledError("this LLM is closed")
        if cancel is not None and not callable(getattr(cancel, "is_set", None)):
            raise LazyLLMError(f"cancel must be a threading.Event, not {reprlib.repr(cancel)}")
        if cancel is not None and cancel.is_set():
            raise RequestCancelledError("the request was cancelled")


def _completion(chunks: Iterable[Chunk]) -> Completion:
    *_, last = chunks
    assert last.completion is not None
    return last.completion
