"""When a prompt starts as earlier ones did, computing only the rest, in full, can be sooner than any pruning."""

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.pruning.plan import Plan, cached_plan


def plan_given_cache(plan: Plan, shareable_ids: Indices, cache: PrefixCache) -> Plan:
    """A pruned request caches only its first stage, so some request must take a shared prefix through the rest."""
    if plan.policy.routing is None or not plan.cut_layers:
        return plan
    layer_count, known = plan.stages[-1].layers.stop, cache.lengths_by_depth(shareable_ids)
    if not known:
        return plan
    own_depth, shared = len(plan.unpruned_layers), max(known.values())
    own_work = plan.prefill_work - own_depth * known.get(own_depth, 0)
    depth = max(known, key=lambda layers: layers * known[layers])
    dense_work = layer_count * plan.prompt_tokens - depth * known[depth]
    pays_later = layer_count * (plan.prompt_tokens - shared) <= own_work and cache.holds(layer_count, shared)
    # A request that would be slower than a cold one waits for more proof that the prefix is in use.
    affordable = dense_work <= plan.prefill_work or cache.repeats(shareable_ids) > 0
    return cached_plan(plan, depth) if dense_work <= own_work or (pays_later and affordable) else plan
