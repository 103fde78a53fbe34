"""The parts of a loaded bundle that requests are made from."""

import logging
from pathlib import Path

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.choice import choose_backend
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import REGISTERS, STREAMS, addition_role, read_addition
from lazyllm_runtime.cache.disk_prefix_cache import DiskPrefixCache
from lazyllm_runtime.cache.hybrid_prefix_cache import HybridPrefixCache
from lazyllm_runtime.cache.kv_pool import MEGABYTE, KVPool
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.cache.prefixes import store_for
from lazyllm_runtime.engine.cache_dtype import set_cache_dtype
from lazyllm_runtime.engine.engine import Engine
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.planning.planner import Planner
from lazyllm_runtime.planning.questions import check_query
from lazyllm_runtime.planning.reranker import Reranker
from lazyllm_runtime.planning.scorers.base import Scoring
from lazyllm_runtime.planning.scorers.meaning import MeaningScorer
from lazyllm_runtime.planning.scorers.words import WordScorer
from lazyllm_runtime.planning.sources import Source, SourceReader
from lazyllm_runtime.planning.warm_prefix import WarmPrefixes
from lazyllm_runtime.pruning.hybrid import refuse_if_hybrid
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import (
    DEFAULT,
    UNCALIBRATED,
    PolicyLike,
    resolve_policy,
    stored_default,
)
from lazyllm_runtime.rag.answering import Answerer
from lazyllm_runtime.text.prompts import Prompt, PromptEncoder
from lazyllm_runtime.text.vocabulary import Vocabulary

logger = logging.getLogger("lazyllm_runtime")
logger.addHandler(logging.NullHandler())  # Without one, Python prints warnings itself.

_QUERY_UNUSED = "this policy has no routing, so it makes no use of a query; lazyllm-calibrate fits policies that do"


class LoadedBundle:
    def __init__(self, bundle: Bundle, backend: Backend, settings: EngineSettings, replans: bool = False) -> None:
        """`replans` says that the same prompts will be planned again, as a prefix cache also does."""
        self.manifest, self.encoder = bundle.manifest, PromptEncoder(bundle, settings.special_tokens_in_messages)
        self.end_token_ids = self.encoder.end_token_ids
        set_cache_dtype(backend, settings.kv_cache_dtype, self.encoder.tokenizer)
        prefix_cache = _prefix_cache(backend, settings)
        self._prefix_files = prefix_cache.files if isinstance(prefix_cache, DiskPrefixCache) else None
        # After the prefix cache, whose memory is then not counted as free.
        pool = KVPool(backend, None if settings.kv_cache_mb is None else _bytes(settings.kv_cache_mb))
        self.engine = Engine(Scheduler(backend, pool, prefix_cache, settings.max_sequences))
        self.sources = SourceReader(self.encoder)
        self.warm_prefixes = WarmPrefixes(self.engine, self.sources.message_ends)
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
        device = choose_backend(self.manifest, settings.backend, settings.device)[1]
        self.reranker = Reranker.of(bundle, device, settings.threads)
        scorer = MeaningScorer(self.reranker, replans or bool(prefix_cache)) if self.reranker else WordScorer()
        self.planner = Planner(scorer, self.encoder.tokenizer, self.manifest.shape, self.registers)
        self._told: set[str] = set()

    def close(self) -> None:
        self.engine.close()
        if self._prefix_files:
            self._prefix_files.flush()

    def policy(self, policy: PolicyLike | None) -> Policy:
        if policy is not None:
            return resolve_policy(policy, self.manifest)
        if DEFAULT not in self.manifest.policies:
            self._warn_once(UNCALIBRATED)
        return resolve_policy(stored_default(self.manifest), self.manifest)

    def plan(
        self,
        prompt: Prompt | Source,
        policy: PolicyLike | None,
        decode_steps: int,
        query: str | None = None,
        scoring: Scoring | None = None,
    ) -> PlannedPrompt:
        """As from cold."""
        chosen, query = self.policy(policy), check_query(query)
        planned = self.planner.plan(self.sources.read(prompt), chosen, decode_steps, query, scoring or Scoring())
        if query and planned.plan.cut_layers and not chosen.routing:
            self._warn_once(_QUERY_UNUSED)
        return planned

    def _warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            logger.warning(message)


def _bytes(megabytes: float) -> int:
    return int(min(megabytes, 2**40) * MEGABYTE)


def _prefix_cache(backend: Backend, settings: EngineSettings) -> PrefixCache | None:
    megabytes, folder = settings.prefix_cache_mb, settings.prefix_cache_dir
    if not megabytes and folder is None:
        return None
    try:
        with backend.memory.active():
            store = store_for(backend, _bytes(megabytes))
            if folder is None:
                return HybridPrefixCache(store) if backend.manifest.recurrences else PrefixCache(store)
            refuse_if_hybrid(backend.manifest, "prefix_cache_dir (--prefix-cache-dir)", "use prefix_cache_mb alone")
            return DiskPrefixCache(store, backend, Path(folder).absolute(), _bytes(settings.prefix_cache_dir_mb))
    except MemoryError:
        raise LazyLLMError(f"not enough memory for a prefix cache of {megabytes:g} MB; make it smaller") from None
