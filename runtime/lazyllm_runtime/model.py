"""A loaded bundle. `LLM`, the server and the tools all make their requests here."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self, Unpack

import numpy as np

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.choice import open_backend
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import REGISTERS, STREAMS, addition_role, read_addition
from lazyllm_runtime.bundle.hub import find_bundle
from lazyllm_runtime.cache.kv_pool import MEGABYTE, KVPool
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.engine.engine import Engine
from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.request import Logits, Scripted, require_finite
from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError, explaining_memory_errors
from lazyllm_runtime.options import RequestOptions
from lazyllm_runtime.planning.warm_prefix import WarmPrefixes
from lazyllm_runtime.pruning.plan import REGISTERS_ROUTE, fixed_plan, make_plan
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import (
    DEFAULT,
    DENSE,
    UNCALIBRATED,
    PolicyLike,
    resolve_policy,
    stored_default,
)
from lazyllm_runtime.rag.answering import Answerer
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.results import Completion
from lazyllm_runtime.routing.router import Router, check_query
from lazyllm_runtime.text.prompts import Prompt, PromptEncoder
from lazyllm_runtime.text.vocabulary import Vocabulary
from lazyllm_runtime.vision.registers import VisualLayout, visual_layers
from lazyllm_runtime.vision.visual_prompt import tiles_in

logger = logging.getLogger("lazyllm_runtime")
logger.addHandler(logging.NullHandler())  # Without one, Python prints warnings itself.

_QUERY_UNUSED = "this policy has no routing, so it makes no use of a query; lazyllm-calibrate fits policies that do"


class Model:
    def __init__(self, bundle: Bundle, backend: Backend, settings: EngineSettings) -> None:
        self.manifest, self.encoder = bundle.manifest, PromptEncoder(bundle, settings.special_tokens_in_messages)
        self.end_token_ids = self.encoder.end_token_ids
        pool = KVPool(backend, None if settings.kv_cache_mb is None else _bytes(settings.kv_cache_mb))
        prefix_cache = _prefix_cache(backend, settings.prefix_cache_mb) if settings.prefix_cache_mb else None
        self.engine = Engine(Scheduler(backend, pool, prefix_cache, settings.max_sequences))
        self.warm_prefixes = WarmPrefixes(self.engine)
        self.router = Router(self.encoder)
        self.vocabulary = Vocabulary(self.encoder.tokenizer, self.manifest.shape.vocab_size, self.end_token_ids)
        budget = _bytes(settings.documents_cache_mb)
        self.answerer = Answerer(self.engine, self.manifest, self.encoder, budget, settings.documents_cache)
        self.streams: Streams | None = None
        self.registers: Adapters | None = None
        with backend.memory.active():
            if addition_role(STREAMS) in bundle.manifest.files:
                self.streams = Streams(**read_addition(bundle, STREAMS)).on(backend.memory)
            if addition_role(REGISTERS) in bundle.manifest.files:
                self.registers = Adapters(**read_addition(bundle, REGISTERS)).on(backend.memory)
        self._told: set[str] = set()

    @classmethod
    def load(cls, path: str | os.PathLike[str], settings: EngineSettings) -> Self:
        return cls.open(Bundle(find_bundle(path)), settings)

    @classmethod
    def open(cls, bundle: Bundle, settings: EngineSettings) -> Self:
        with explaining_memory_errors(bundle.manifest.shape.max_context):
            return cls(bundle, open_backend(bundle, settings.backend, settings.device, settings.threads), settings)

    def policy(self, policy: PolicyLike | None) -> Policy:
        if policy is not None:
            return resolve_policy(policy, self.manifest)
        if DEFAULT not in self.manifest.policies:
            self._warn_once(UNCALIBRATED)
        return resolve_policy(stored_default(self.manifest), self.manifest)

    def plan(
        self,
        token_ids: Sequence[int],
        policy: PolicyLike | None,
        decode_steps: int,
        query: str | None = None,
        protected: int = 0,
    ) -> PlannedPrompt:
        """Whatever the policy, the first `protected` tokens are never pruned."""
        chosen = self.policy(policy)
        if protected > chosen.protect_first:
            chosen = replace(chosen, protect_first=protected)
        if tiles_in(token_ids):
            check_query(query)
            return self._plan_with_images(token_ids, chosen, decode_steps)
        plan = make_plan(chosen, self.manifest.shape.layers, len(token_ids), decode_steps)
        if check_query(query) and plan.cut_layers and not plan.policy.routing:
            self._warn_once(_QUERY_UNUSED)
        routed = self.router.route(plan, token_ids, query, protected)
        return PlannedPrompt(np.array(token_ids), routed, self.encoder.tokenizer)

    def generation(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        policy: PolicyLike | None,
        cancel: threading.Event | None = None,
        **options: Unpack[RequestOptions],
    ) -> Generation:
        """Checked, and ready for the engine."""
        return RequestMaker(self, options, cancel).generations(prompt, max_new_tokens, policy)[0]

    def complete(self, generation: Generation) -> Completion:
        return self.complete_all([generation])[0]

    def complete_all(self, generations: Sequence[Generation]) -> list[Completion]:
        return [chunk.completion for chunk in self.engine.results(generations) if chunk.completion]

    def follow(
        self,
        token_ids: Sequence[int],
        policy: PolicyLike | None,
        steps: int,
        choose: Callable[[Logits], int | None],
        query: str | None = None,
    ) -> None:
        """`choose` sees the logits of up to `steps` steps, and gives the token to go on with, or None to end."""
        planned = self.warm_prefixes.finished(self.plan(token_ids, policy, steps - 1, query))
        self.engine.result(Scripted(planned, lambda logits: choose(require_finite(logits))))

    def logits_along(
        self, token_ids: Sequence[int], reply: Sequence[int], policy: PolicyLike | None, query: str | None = None
    ) -> list[Logits]:
        """Before each token of `reply`, as if the model had chosen those before it."""
        found: list[Logits] = []

        def forced(logits: Logits) -> int:
            found.append(logits)
            return reply[len(found) - 1]

        self.follow(token_ids, policy, len(reply), forced, query)
        return found

    def _plan_with_images(self, token_ids: Sequence[int], policy: Policy, decode_steps: int) -> PlannedPrompt:
        """There is no routing, which goes by words."""
        shape, has_registers = self.manifest.shape, policy.images == REGISTERS
        visual = VisualLayout(tiles_in(token_ids), len(token_ids), self.registers if has_registers else None)
        if not has_registers:
            policy = Policy() if policy.images == DENSE else replace(policy, routing=None)
            plan = make_plan(policy, shape.layers, len(visual), decode_steps)
        elif visual.adapted_stop == len(visual):
            raise LazyLLMError("with registers, some text must follow the last image")
        elif (room := shape.max_context - len(visual)) < 0:
            raise PromptTooLongError(
                f"with its registers the prompt has {len(visual)} tokens, "
                f"but this bundle's context holds {shape.max_context}"
            )
        else:
            steps = min(decode_steps, room)
            plan = fixed_plan(~visual.is_visual, visual_layers(shape.layers), shape.layers, steps, REGISTERS_ROUTE)
        return PlannedPrompt(np.array(token_ids), plan, self.encoder.tokenizer, visual=visual)

    def _warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            logger.warning(message)


def _bytes(megabytes: float) -> int:
    return int(min(megabytes, 2**40) * MEGABYTE)


def _prefix_cache(backend: Backend, megabytes: float) -> PrefixCache:
    try:
        with backend.memory.active():
            return PrefixCache(_bytes(megabytes), backend.manifest, backend.memory)
    except MemoryError:
        raise LazyLLMError(f"not enough memory for a prefix cache of {megabytes:g} MB; make it smaller") from None
