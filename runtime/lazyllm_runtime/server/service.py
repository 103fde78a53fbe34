"""One model, and the bounded queue in front of it."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial
from time import perf_counter

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError
from lazyllm_runtime.model import Model, logger
from lazyllm_runtime.results import Chunk
from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import CompletionRequest
from lazyllm_runtime.server.metrics import Metrics
from lazyllm_runtime.server.settings import Settings

_LONGEST_RETRY_S = 30


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.manifest = settings, Bundle(settings.folder).manifest
        # Each thread that tokenises a long prompt keeps that much heap, so only one does.
        self._checker = ThreadPoolExecutor(1, "lazyllm-check")
        self.loading = self._checker.submit(Model.load, settings.folder, settings.engine)
        self._in_flight, self._usual_s = 0, 0.0
        self.metrics = Metrics(lambda: self._in_flight, self._scheduler)

    async def run(self, request: CompletionRequest) -> AsyncGenerator[Chunk, None]:
        """Closing it, or cancelling its reader, stops the work and frees the place."""
        arrived, first = perf_counter(), True
        with self._place():
            try:
                model = await asyncio.shield(asyncio.wrap_future(self.loading))
                async with aclosing(model.engine.astream(await self._checked(model, request))) as chunks:
                    async for chunk in chunks:
                        if first:
                            self.metrics.first_token.observe(perf_counter() - arrived)
                        first = False
                        self.metrics.generated_tokens.inc()
                        if chunk.completion:
                            self.metrics.record(chunk.completion)
                            self._usual_s += (chunk.completion.stats.total_s - self._usual_s) / 4
                        yield chunk
            except LazyLLMError as error:  # The request was sound, so this is the model's or the machine's fault.
                logger.error("a request failed: %s", error)
                raise ApiError(500, str(error)) from None

    async def _checked(self, model: Model, request: CompletionRequest) -> Generation:
        """Tokenises outside the queue, so that a bad prompt is refused at once."""
        limits = request.max_new_tokens, self.settings.max_new_tokens, self.manifest.shape.max_context
        prepare = partial(
            model.generation,
            request.prompt,
            min(filter(None, limits)),
            request.policy,
            within_pool=request.max_new_tokens is None,
            **request.options,
        )
        try:
            return await asyncio.wrap_future(self._checker.submit(prepare))
        except LazyLLMError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
            raise ApiError(400, str(error), "messages" if request.chat else "prompt", code) from None

    def _scheduler(self) -> Scheduler | None:
        loaded = self.loading.done() and not self.loading.exception()
        return self.loading.result().engine.scheduler if loaded else None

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
            self._in_flight -= 1
