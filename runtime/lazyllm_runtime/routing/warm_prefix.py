"""When a prompt starts as earlier ones did, computing only the rest, in full, can be sooner than any pruning."""

from collections import deque

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.cache.prefix_cache import PrefixCache, shared_length
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.pruning.plan import CUTS_ROUTE, PASSAGES_ROUTE, Plan, cached_plan

_MOST_REMEMBERED = 64


class WarmPrefixes:
    """A pruned request leaves little or none of a shared prefix in the cache, so some request must compute it all."""

    def __init__(self, cache: PrefixCache, layer_count: int) -> None:
        self._cache, self._layer_count = cache, layer_count
        self._recent: deque[tuple[Indices, int]] = deque(maxlen=_MOST_REMEMBERED)
        """Prompts, each with how many of its tokens were new."""

    def plan_for(self, prompt: PlannedPrompt) -> Plan:
        plan, layer_count, count = prompt.plan, self._layer_count, len(prompt.sent_ids)
        if plan.policy.routing is None or plan.route not in (CUTS_ROUTE, PASSAGES_ROUTE):
            return plan
        reusable = prompt.salted(prompt.sent_ids[:-1])
        known = self._cache.lengths_by_depth(reusable) or {layer_count: 0}
        depth = max(known, key=lambda layers: layers * known[layers])
        own_work, dense_work = prompt.prefill_work(self._cache), layer_count * count - depth * known[depth]
        seen_once, seen_twice = self._remember(reusable)
        # A request that would be slower than a cold one waits for more proof that the prefix is in use.
        shared = max(seen_once, *known.values()) if dense_work <= plan.prefill_work else seen_twice
        pays_later = layer_count * (count - shared) < own_work and self._cache.holds(layer_count, shared)
        return cached_plan(plan, count, depth) if dense_work <= own_work or pays_later else plan

    def _remember(self, token_ids: Indices) -> tuple[int, int]:
        """How long a start of it one recent prompt had, and two had. Recent ones would all fit in the cache."""
        once, twice, *_ = sorted([0, 0, *(shared_length(each, token_ids) for each, _ in self._recent)], reverse=True)
        self._recent.append((token_ids, len(token_ids) - once))
        while not self._cache.holds(self._layer_count, sum(new for _, new in self._recent)):
            self._recent.popleft()
        return once, twice
