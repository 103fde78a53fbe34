"""All that a sequence starts from, so that it can be started again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.cache.prefixes import CachedPrefix, Prefix, Snapshot
from lazyllm_runtime.pruning.plan import Plan
from lazyllm_runtime.results import Logprob, Passage
from lazyllm_runtime.text.alignment import aligned
from lazyllm_runtime.vision.registers import VisualLayout

_PART_BITS = 39
SALT_BITS = 4 * _PART_BITS


@dataclass(frozen=True)
class PlannedPrompt:
    sent_ids: Indices
    plan: Plan
    tokenizer: Tokenizer | None = None
    """For scorers that read the text."""
    positions: NDArray[Any] | None = None
    """If not 0, 1, 2... Such a prompt neither uses nor fills the prefix cache."""
    prefixes: Sequence[CachedPrefix] = ()
    """With `positions`, the start of the prompt, already computed."""
    salt: int = 0
    """Prompts share a cached prefix only if they have the same. Under 2**SALT_BITS."""
    computes_every_token: bool = False
    """So it takes nothing from the prefix cache."""
    visual: VisualLayout | None = None
    given_ids: Indices | None = None
    """If passages were dropped, the prompt without them."""
    passages: tuple[Passage, ...] = ()
    """All that the planner found, with what became of each."""
    if_evicted: "PlannedPrompt | None" = None
    """If the plan counts on a cached prefix, what to run should that be gone by the time it starts."""
    fill: "PlannedPrompt | None" = None
    """A dense prompt to compute into the prefix cache after this one, when the engine is idle."""
    message_ends: Sequence[int] = ()
    """In tokens, rising. Given only where the prefix cache needs them."""
    logprob_tables: dict[int, list[Logprob]] = field(default_factory=dict, init=False)
    """Of its own tokens, by the number of rivals. The first of its answers builds the table for all."""

    @cached_property
    def token_ids(self) -> Indices:
        """Those that the model is given."""
        if self.given_ids is not None:
            return self.given_ids
        if self.visual:
            return self.visual.with_registers(self.sent_ids)
        return self.sent_ids

    def by_sent_token(self, depths: Indices) -> Indices:
        """From a sequence's depths. A token of a dropped passage has passed no layer."""
        if self.visual:
            return depths[: len(self.visual)][~self.visual.is_register]
        found = np.zeros(len(self.sent_ids) + 1, np.int64)  # The last takes the tokens that a seam made.
        found[self.sent_places] = depths[: len(self.token_ids)]
        return found[:-1]

    @cached_property
    def sent_places(self) -> Indices:
        """[token_ids] Where each lies in what was sent, or -1."""
        return np.arange(len(self.sent_ids)) if self.given_ids is None else aligned(self.sent_ids, self.given_ids)

    def all_positions(self) -> NDArray[np.float32]:
        """Of the generated tokens too."""
        given = np.arange(len(self.token_ids)) if self.positions is None else self.positions
        return np.append(given, given[-1] + 1 + np.arange(self.plan.decode_steps)).astype(np.float32)

    def salted(self, token_ids: Indices) -> Indices:
        """As the prefix cache knows them, from the prompt's start. A vocabulary has at most 2**24.

        Each token has room for a part of the salt. One could search for a salt that shares a part, but not for two.
        """
        parts = [(self.salt >> shift) % 2**_PART_BITS << 24 for shift in range(0, SALT_BITS, _PART_BITS)]
        return token_ids + np.array(parts, np.int64)[np.arange(len(token_ids)) % len(parts)]

    def shareable_ids(self) -> Indices:
        """The start of the prompt on which the first stage does what it would under any other policy, salted."""
        if self.positions is not None:
            return self.token_ids[:0]
        sparse, keys = self.plan.sparse_segments(len(self.token_ids)), self.salted(self.token_ids)
        return (self.visual.keyed(keys) if self.visual else keys)[: sparse.start if sparse else None]

    def cached_prefixes(self, prefix_cache: PrefixCache | None) -> Iterable[Prefix | Snapshot]:
        if self.positions is not None or prefix_cache is None:
            return self.prefixes
        return prefix_cache.find(self.plan.stages[0].layers.stop, self._reusable_ids())

    def stops_for(self, prefix_cache: PrefixCache) -> list[int]:
        return prefix_cache.stops(self.plan.stages[0].layers.stop, self._reusable_ids(), self.message_ends)

    def prefill_work(self, prefix_cache: PrefixCache | None) -> int:
        """In tokens x layers, with what is cached now. Any thread may ask."""
        layers, reused = self.plan.stages[0].layers.stop, sum(map(len, self.prefixes))
        if prefix_cache:
            reused += prefix_cache.known_length(layers, self._reusable_ids())
        return self.plan.prefill_work - reused * layers

    def _reusable_ids(self) -> Indices:
        count = 0 if self.computes_every_token else len(self.token_ids) - self.plan.observation_window
        return self.shareable_ids()[: max(0, count)]
