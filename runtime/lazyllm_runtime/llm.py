"""The embedding interface: load a bundle, and generate from it."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends import open_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError, explaining_memory_errors, require_integer, require_path
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.policy_names import DEFAULT, PolicyLike, resolve_policy, stored_default
from lazyllm_runtime.prompts import Prompt, PromptEncoder
from lazyllm_runtime.results import Chunk, Completion, Stats
from lazyllm_runtime.sampling import Sampler
from lazyllm_runtime.stepping import Request
from lazyllm_runtime.text_stream import TextStream

logger = logging.getLogger("lazyllm_runtime")

DEFAULT_NEW_TOKENS = 32


class LLM:
    """A loaded bundle. It has one set of caches, so it serves one request at a time."""

    _executor_type = Executor

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        bundle = Bundle(Path(require_path("the bundle folder", path)))
        self._manifest = bundle.manifest
        self._prompts = PromptEncoder(bundle)
        with explaining_memory_errors(bundle.manifest.shape.max_context):
            self._backend = open_backend(bundle, backend, device, threads)
            with self._backend.memory.active():
                self._executor = self._executor_type(self._backend, bundle.manifest)
        self._lock = threading.RLock()
        self._cache_owner: Request | None = None
        self._told_of_default = False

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
    ) -> Completion:
        """Continue a string, token ids or chat messages. Greedy unless `temperature` is above 0."""
        with self._lock:
            *_, last = self.stream(
                prompt, max_new_tokens, policy, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop
            )
        assert last.completion is not None
        return last.completion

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
    ) -> Iterator[Chunk]:
        """As `generate`, a token at a time. Bad arguments raise here, not at the first chunk."""
        started = perf_counter()
        max_new_tokens = require_integer("max_new_tokens", max_new_tokens, 1)
        sampler = Sampler(temperature, top_p, top_k, seed)
        text = TextStream(self._prompts.tokenizer, stop)
        prompt_ids = self._prompts.encode(prompt)
        # The first token needs no slot, so even a prompt that fills the context gets one.
        budget = max(1, min(max_new_tokens, self._manifest.shape.max_context - len(prompt_ids)))
        request = self._new_request(policy, prompt_ids, budget)
        return self._decode(request, prompt_ids, budget, sampler, text, perf_counter() - started)

    def next_logits(self, prompt: Prompt, policy: PolicyLike | None = None) -> NDArray[np.float32]:
        """The logits [vocab] of the token after the prompt."""
        prompt_ids = self._prompts.encode(prompt)
        return self._step(self._new_request(policy, prompt_ids, 0), prompt_ids, first=True)

    def _new_request(self, policy: PolicyLike | None, prompt_ids: list[int], new_tokens: int) -> Request:
        if policy is None:
            policy = stored_default(self._manifest)
            if DEFAULT not in self._manifest.policies and not self._told_of_default:
                self._told_of_default = True
                logger.warning(
                    "this bundle is not calibrated, so it defaults to the 'paper' policy, which can change answers; "
                    "lazyllm-calibrate fits a safe one, and the 'dense' policy prunes nothing"
                )
        resolved = resolve_policy(policy, self._manifest)
        return Request(self._executor, resolved, prompt_ids, len(prompt_ids) + new_tokens, self._prompts.tokenizer)

    def _decode(
        self, request: Request, prompt_ids: list[int], budget: int, sampler: Sampler, text: TextStream, busy_s: float
    ) -> Iterator[Chunk]:
        generated: list[int] = []
        while True:
            resumed, shown = perf_counter(), len(text.text)
            token = sampler(self._step(request, generated[-1:] or prompt_ids, first=not generated))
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
        stats = Stats(ttft_s, busy_s, len(prompt_ids), prefill, computed)
        completion = Completion(text.text, generated, "stop" if ended or text.stopped else "length", stats)
        yield Chunk(text.text[shown:], token, completion)

    def _step(self, request: Request, token_ids: list[int], first: bool) -> NDArray[np.float32]:
        with self._lock, explaining_memory_errors(self._manifest.shape.max_context), self._backend.memory.active():
            if first:
                self._cache_owner = request
            elif self._cache_owner is not request:
                raise LazyLLMError("a later request took this stream's caches; an LLM serves one request at a time")
            logits = request.step(token_ids)
            if np.isfinite(logits).all():
                return logits
            self._executor.wipe_caches()
        dtype = self._manifest.dtype
        advice = "export it with --dtype float32 or bfloat16" if dtype == "float16" else "check its checkpoint"
        raise LazyLLMError(f"the model's logits are not finite in {dtype}; {advice}")
