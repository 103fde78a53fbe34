"""One model, and the bounded queue in front of it."""

import asyncio
import logging
import math
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from functools import partial
from time import perf_counter

from lazyllm_runtime.background import in_background
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.llm import LLM
from lazyllm_runtime.prompts import PromptTooLongError
from lazyllm_runtime.results import Chunk
from lazyllm_runtime.server.jobs import Job
from lazyllm_runtime.server.metrics import Metrics
from lazyllm_runtime.server.refusals import Refusal
from lazyllm_runtime.server.settings import Settings

logger = logging.getLogger("lazyllm_runtime")

_LONGEST_RETRY_S = 30


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.manifest = settings, Bundle(settings.folder).manifest
        self._worker = ThreadPoolExecutor(1, "lazyllm")
        # Each thread that tokenises a long prompt keeps that much heap, so only one does.
        self._checker = ThreadPoolExecutor(1, "lazyllm-check")
        self.loading = self._worker.submit(
            LLM,
            settings.folder,
            backend=settings.backend,
            device=settings.device,
            threads=settings.threads,
            prefix_cache_mb=settings.prefix_cache_mb,
        )
        self._in_flight, self._usual_s = 0, 0.0
        self.metrics = Metrics(lambda: self._in_flight)

    async def run(self, job: Job) -> AsyncGenerator[Chunk, None]:
        """Closing it, or cancelling its reader, stops the work and frees the place."""
        arrived, cancel, first = perf_counter(), threading.Event(), True
        with self._place():
            try:
                async with aclosing(in_background(self._worker, await self._checked(job, cancel), cancel)) as chunks:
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
                raise Refusal(500, str(error)) from None

    async def _checked(self, job: Job, cancel: threading.Event) -> Iterator[Chunk]:
        """Tokenises outside the queue, so that a bad prompt is refused at once."""
        llm = await asyncio.shield(asyncio.wrap_future(self.loading))
        try:
            start = partial(llm.stream, job.prompt, job.max_new_tokens, job.policy, cancel=cancel, **job.sampling)
            return await asyncio.wrap_future(self._checker.submit(start))
        except LazyLLMError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
            raise Refusal(400, str(error), "messages" if job.chat else "prompt", code) from None

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self._in_flight > self.settings.max_queue:
            wait_s = min(max(1, math.ceil(self._usual_s)), _LONGEST_RETRY_S)
            message = f"the queue is full ({self.settings.max_queue} waiting); try again in {wait_s} s"
            raise Refusal(429, message, code="rate_limit_exceeded", headers={"Retry-After": str(wait_s)})
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
