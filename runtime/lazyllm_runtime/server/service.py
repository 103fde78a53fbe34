"""One model, and the bounded queue in front of it."""

import asyncio
import math
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

from lazyllm_runtime.audit.audit_file import AuditFile
from lazyllm_runtime.audit.auditor import Auditor
from lazyllm_runtime.audit.served import Served
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.decoding.grammar import GrammarError
from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.loaded_bundle import logger
from lazyllm_runtime.model import Model
from lazyllm_runtime.options import ChatOptions
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.results import Chunk, Completion
from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import CompletionRequest, blamed_on
from lazyllm_runtime.server.metrics import Metrics
from lazyllm_runtime.server.replies import Reply, cached_tokens
from lazyllm_runtime.server.request_log import LoggedRequest, current_request
from lazyllm_runtime.server.response_replies import reply_to
from lazyllm_runtime.server.settings import Settings
from lazyllm_runtime.text.prompts import Prompt

Chunks = AsyncGenerator[tuple[int, Chunk], None]
"""Each with the index of its choice."""

_LONGEST_RETRY_S = 30
LONGEST_STALL_S = 60
_QUIET_S = 0.25
"""Audits wait this long after a request, since its client may be about to send the next."""


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.manifest = settings, Bundle(settings.folder).manifest
        # Each thread that tokenises a long prompt keeps that much heap, so only one does.
        self._checker = ThreadPoolExecutor(1, "lazyllm-check")
        self._image_reader = ThreadPoolExecutor(1, "lazyllm-images")
        """A large one takes a second and hundreds of megabytes."""
        self._helpers = ThreadPoolExecutor(settings.engine.max_sequences + settings.max_queue, "lazyllm-help")
        """For schemas, documents and planning, which may take long, and must hold up no other request."""
        self._in_flight, self._usual_s, self._last_left = 0, 0.0, 0.0
        self.metrics = Metrics(lambda: self._in_flight, self._scheduler)
        self._auditor: Auditor | None = None
        self.loading = self._checker.submit(self._load)

    @asynccontextmanager
    async def answering(self, request: CompletionRequest) -> AsyncIterator[tuple[Reply, Chunks]]:
        """Leaving it stops the work and frees the place."""
        logged, cancel = current_request.get(), threading.Event()
        with self._place():
            try:
                model = await self._model()
                generations = await self._checked(model, request, cancel)
                logged.prompts, logged.has_documents = generations[:: request.n], bool(request.options.get("documents"))
                logged.prompt_tokens = sum(len(each.prompt.sent_ids) for each in logged.prompts)
                async with aclosing(self._run(model, request, generations, logged)) as chunks:
                    yield reply_to(request, self.settings.model_name, model, generations), chunks
            finally:
                cancel.set()

    async def tokenize(self, prompt: Prompt, options: ChatOptions, add_special_tokens: bool) -> list[int]:
        encoder = (await self._model()).encoder
        encode = partial(encoder.encode, prompt, chat=options)
        if not add_special_tokens and isinstance(prompt, str):
            encode = partial(encoder.template_piece, prompt)
        with blamed_on("prompt" if isinstance(prompt, str) else "messages"):
            return await asyncio.wrap_future(self._reader_of(prompt).submit(encode)) if prompt else []

    def close(self) -> None:
        if self.has_loaded():
            self.loading.result().close()

    def check_health(self) -> None:
        if self.has_loaded() and (stalled_s := self.loading.result().engine.seconds_stalled()) > LONGEST_STALL_S:
            raise TimeoutError(f"requests are waiting, and the engine has made no progress for {stalled_s:.0f} s")

    async def _model(self) -> Model:
        with _explaining_failures(current_request.get()):
            return await asyncio.shield(asyncio.wrap_future(self.loading))

    async def _run(
        self, model: Model, request: CompletionRequest, generations: Sequence[Generation], logged: LoggedRequest
    ) -> Chunks:
        latest: dict[int, float] = {}  # When each choice had its last token.
        with _explaining_failures(logged):
            async with aclosing(model.engine.astream(generations)) as chunks:
                async for index, chunk in chunks:
                    now, planned = perf_counter(), generations[index].prompt
                    if not latest:
                        logged.first_token_s = now - logged.arrived
                        self.metrics.record_first_token(logged.first_token_s, logged.route(generations[index]))
                    elif index in latest:
                        self.metrics.between_tokens.observe(now - latest[index])
                    latest[index] = now
                    logged.completion_tokens += 1
                    self.metrics.generated_tokens.inc()
                    if chunk.completion:
                        self._note_answer(request, index, planned, chunk.completion, logged)
                    yield index, chunk

    def _note_answer(
        self, request: CompletionRequest, index: int, planned: PlannedPrompt, answer: Completion, logged: LoggedRequest
    ) -> None:
        number, choice = divmod(index, request.n)
        self.metrics.record(answer, with_prompt=not choice)
        self._usual_s += (answer.stats.total_s - self._usual_s) / 4
        if not choice:
            logged.prompt_tokens += answer.stats.prompt_tokens - len(planned.sent_ids)  # The documents not chosen.
            logged.cached_tokens += cached_tokens(answer.stats)
            if self._auditor:
                self._auditor.offer(Served(logged.id, request.prompts[number], request.options, planned, answer))

    async def _checked(self, model: Model, request: CompletionRequest, cancel: threading.Event) -> list[Generation]:
        """Tokenises outside the queue, so that a bad prompt is refused at once."""
        options, asked, generations = request.options, request.max_new_tokens, []
        limits = 1 if asked == 0 else asked, self.settings.max_new_tokens, self.manifest.shape.max_context
        arguments = min(filter(None, limits)), request.policy, asked is None
        with blamed_on("messages" if request.chat else "prompt"):
            compiling = self._helpers if options.get("response_format") or options.get("tools") else self._checker
            maker = await asyncio.wrap_future(compiling.submit(RequestMaker, model, options, cancel, request.n))
            if options.get("logprobs") is not None and model.encoder.tokenizer:
                with blamed_on("logprobs"):
                    _ = model.vocabulary.trie  # The reply spells its tokens with this.
            for prompt in request.prompts:  # One at a time, so that other requests get their turn.
                read = await asyncio.wrap_future(self._reader_of(prompt).submit(maker.read, prompt))
                generations += await asyncio.wrap_future(self._helpers.submit(maker.generations, read, *arguments))
        return generations

    def _reader_of(self, prompt: Any) -> ThreadPoolExecutor:
        chat = prompt if prompt and isinstance(prompt[0], dict) else ()
        has_image = any("image_url" in part for message in chat for part in message["content"])
        return self._image_reader if has_image else self._checker

    def has_loaded(self) -> bool:
        return self.loading.done() and not self.loading.exception()

    def _scheduler(self) -> Scheduler | None:
        return self.loading.result().engine.scheduler if self.has_loaded() else None

    @contextmanager
    def _place(self) -> Iterator[None]:
        scheduler, max_queue = self._scheduler(), self.settings.max_queue
        # A full KV pool makes requests wait before `max_sequences` does.
        waiting_for_memory = scheduler.queue_length if scheduler and self._in_flight > max_queue else 0
        if self._in_flight >= self.settings.engine.max_sequences + max_queue or waiting_for_memory >= max(1, max_queue):
            wait_s = min(max(1, math.ceil(self._usual_s)), _LONGEST_RETRY_S)
            message = f"the queue is full ({self.settings.max_queue} waiting); try again in {wait_s} s"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": str(wait_s)})
        self._in_flight += 1
        try:
            yield
        finally:
            self._last_left = perf_counter()
            self._in_flight -= 1

    def _is_busy(self) -> bool:
        return self._in_flight > 0 or perf_counter() - self._last_left < _QUIET_S

    def _load(self) -> Model:
        settings = self.settings
        audit_file = AuditFile(settings.audit_file) if settings.audit_file else None
        model = Model.load(settings.folder, settings.engine)
        with suppress(LazyLLMError):  # A request that needs it gets the error.
            _ = model.vocabulary.trie  # Building it later would stop every other thread.
        if settings.audit_share:
            self._auditor = Auditor(model, settings.audit_share, audit_file, self._is_busy, self.metrics.record_audit)
        return model


@contextmanager
def _explaining_failures(logged: LoggedRequest) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        logged.failure = 400
        raise ApiError(400, str(error), code="invalid_value") from None
    except LazyLLMError as error:  # The request was sound, so this is the model's or the machine's fault.
        logger.error("request %s failed: %s", logged.id, error)
        logged.failure = 500
        raise ApiError(500, str(error)) from None
