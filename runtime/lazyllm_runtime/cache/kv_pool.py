"""The budget that all sequences' caches share."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.state_pool import COPIES, RecurrentStates
from lazyllm_runtime.bundle.manifest import DTYPES
from lazyllm_runtime.cache.aux_cache import AuxCache, aux_rows
from lazyllm_runtime.errors import PromptTooLongError
from lazyllm_runtime.pruning.plan import Plan

logger = logging.getLogger("lazyllm_runtime")

MEGABYTE = 2**20
_DEFAULT_HOST_BUDGET = 4 * 2**30
KV_SHARE = 0.7
"""Of a GPU's free memory. The slot pool may come to take all of it, beside activations and the Aux Caches."""
_LARGEST_SHARE = 0.8
"""Of a GPU's free memory. The slot pool takes its last size at once, beside an eighth of that."""


@dataclass(eq=False)
class Allocation:
    """What one sequence holds."""

    plan: Plan
    kv_cache: KVCache
    aux_cache: AuxCache
    recurrent: RecurrentStates
    slots: list[int]
    """By stage."""
    bytes: int = 0


class KVPool:
    """It takes no memory itself. A sequence reserves slots just before the step that fills them."""

    def __init__(self, backend: Backend, budget_bytes: int | None) -> None:
        self._backend, self._shape, self._slot_pool = backend, backend.manifest.shape, backend.slot_pool
        self._attending = cache(backend.manifest.attending)
        self._recurrent_bytes = COPIES * backend.manifest.state_bytes
        if (free := backend.memory.free_bytes()) is not None and self._slot_pool:
            free -= self._slot_pool.prefixes_budget
        if budget_bytes is None:
            context = self._rounded(self._shape.max_context)
            one_context = self._bytes(context * len(self._attending(range(self._shape.layers))), context)
            budget_bytes = max(_DEFAULT_HOST_BUDGET, one_context) if free is None else int(KV_SHARE * free)
        elif free is not None and budget_bytes > _LARGEST_SHARE * free:
            budget_bytes = int(_LARGEST_SHARE * free)
            logger.warning("kv_cache_mb is lowered to %d, which this GPU has room for", budget_bytes // MEGABYTE)
        self.budget_bytes, self._reserved_bytes = budget_bytes, 0
        if self._slot_pool:
            self._slot_pool.sequences_budget = budget_bytes

    @property
    def shared_bytes(self) -> int:
        """Each sequence counts all its slots. This much of their sum is slots that were counted before."""
        return self._slot_pool.shared_bytes if self._slot_pool else 0

    @property
    def used_bytes(self) -> int:
        return self._reserved_bytes - self.shared_bytes

    @property
    def free_bytes(self) -> int:
        return self.budget_bytes - self.used_bytes

    def bytes_for(self, plan: Plan, slots: Sequence[int]) -> int:
        """`slots` is by stage."""
        by_stage = zip(plan.stages, slots, strict=True)
        in_layers = (len(self._attending(stage.layers)) * self._rounded(count) for stage, count in by_stage)
        return self._bytes(sum(in_layers), self._aux_rows(plan))

    def most_bytes(self, plan: Plan) -> int:
        return self.bytes_for(plan, plan.most_slots())

    def bytes_with_headroom(self, plan: Plan, slots: Sequence[int], steps: int) -> int:
        """With one more slot a step, as far as the plan goes."""
        return self.bytes_for(
            plan, [min(has + steps, most) for has, most in zip(slots, plan.most_slots(), strict=True)]
        )

    def can_hold(self, plan: Plan) -> bool:
        return self.most_bytes(plan) <= self.budget_bytes

    def require_room(self, plan: Plan) -> None:
        """For the worst case, so that a request that is accepted can always finish."""
        if (needed := self.most_bytes(plan)) > self.budget_bytes:
            raise PromptTooLongError(
                f"{plan.prompt_tokens} prompt tokens and up to {plan.decode_steps + 1} new need "
                f"{needed / MEGABYTE:.6g} MB of KV cache, but the pool has {self.budget_bytes / MEGABYTE:.6g} MB; "
                "shorten the prompt or the answer, or raise kv_cache_mb (--kv-cache-mb)"
            )

    def shortened_to_fit(self, plan: Plan) -> Plan:
        """With as many of its decode steps as the pool has room for."""

        def needed(steps: int) -> int:
            return self.most_bytes(replace(plan, decode_steps=steps))

        return replace(plan, decode_steps=bisect_right(range(1, plan.decode_steps + 1), self.budget_bytes, key=needed))

    def allocate(self, plan: Plan) -> Allocation:
        """It counts against the budget from the first `reserve`."""
        backend = self._backend
        states = backend.memory.zeros((self._aux_rows(plan), self._shape.hidden_size), backend.manifest.dtype)
        aux_cache, recurrent = AuxCache(states, plan.prompt_tokens), RecurrentStates(backend.state_pool)
        return Allocation(plan, backend.new_kv_cache(), aux_cache, recurrent, [0] * len(plan.stages))

    def reserve(self, held: Allocation, slots: Sequence[int]) -> bool:
        """False, with nothing changed, if the budget has no room."""
        wanted = [max(has, self._rounded(count)) for has, count in zip(held.slots, slots, strict=True)]
        if wanted == held.slots:
            return True
        more = self.bytes_for(held.plan, wanted) - held.bytes
        if more > self.free_bytes:
            return False
        for stage, has, count in zip(held.plan.stages, held.slots, wanted, strict=True):
            if count > has:
                held.kv_cache.grow(self._attending(stage.layers), count)
        held.slots, held.bytes, self._reserved_bytes = wanted, held.bytes + more, self._reserved_bytes + more
        return True

    def release(self, held: Allocation) -> None:
        held.kv_cache.release()
        held.recurrent.release()
        held.bytes, self._reserved_bytes = 0, self._reserved_bytes - held.bytes

    def _rounded(self, slots: int) -> int:
        return self._backend.cache_capacity(slots)

    def _aux_rows(self, plan: Plan) -> int:
        return self._rounded(aux_rows(plan.prompt_tokens, plan.decode_steps))

    def _bytes(self, slots_in_all_layers: int, states: int) -> int:
        shape, width = self._shape, self._backend.cache_rows.widest
        numbers = 2 * slots_in_all_layers * shape.kv_heads * width + states * shape.hidden_size
        return numbers * DTYPES[self._backend.manifest.dtype].itemsize + self._recurrent_bytes
