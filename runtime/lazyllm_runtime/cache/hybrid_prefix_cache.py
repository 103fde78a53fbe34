"""The prefix cache of a model with recurrent layers, where a sequence can start only from a snapshot of their states.

A snapshot is an entry with no tokens of its own and no children. So a chat's old ones age out, while its keys stay.
"""

from collections.abc import Sequence

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.bundle.manifest import DTYPES
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefix_cache import FEWEST_TOKENS, Entry, PrefixCache, shared_length
from lazyllm_runtime.cache.prefixes import Snapshot

_LAST_MESSAGES = 3
"""With the first, which is the system's, they get a snapshot. Each costs a pass over the weights."""


class HybridPrefixCache(PrefixCache):
    _fewest_new_tokens = 1

    def best_start(self, token_ids: Indices) -> tuple[int, int]:
        """Only of every layer: going on from fewer would leave the states of two stages at different tokens."""
        return self._shape.layers, self.known_length(self._shape.layers, token_ids)

    def holds(self, layers: int, tokens: int) -> bool:
        return not tokens or self._numbers(layers, tokens) + self._snapshot_size(layers) <= self._store.size

    def stops(self, layers: int, token_ids: Indices, message_ends: Sequence[int]) -> list[int]:
        """Where messages end, and where it parts from an earlier prompt, since a third may part there too."""
        ends = [end for end in message_ends if end >= FEWEST_TOKENS]
        ends = [*ends[:1], *ends[-_LAST_MESSAGES:]] or [len(token_ids)]
        known, shared = self.known_length(layers, token_ids), self._match(layers, token_ids)[1]
        wanted = {min(end, len(token_ids)) for end in [*ends, *[shared] * (shared >= known + FEWEST_TOKENS)]}
        return sorted(stop for stop in wanted if self._is_worth_keeping(layers, stop))

    def add(self, layers: int, token_ids: Indices, caches: Allocation) -> None:
        """The sequence's states must be those after the last of these tokens."""
        if not self._is_worth_keeping(layers, count := len(token_ids)):
            return
        entry, known = self._start_for(layers, token_ids)
        if known == count:
            self._used(entry)
            return
        parent, shared = self._match(layers, token_ids)
        needed = self._numbers(layers, count - shared + shared % self._store.page_slots) + self._snapshot_size(layers)
        if needed + sum(len(each.place) for each in self._used(parent)) > self._store.size:
            return  # Its keys alone would only push out the snapshots that it has.
        super().add(layers, token_ids, caches)
        parent, shared = self._match(layers, token_ids)
        if shared == count and (gap := self._gap_for(size := self._snapshot_size(layers), chain := self._used(parent))):
            place = gap[-size:]  # Away from the keys, which outlast it and would leave only holes that are too small.
            snapshot = self._store.keep_snapshot(caches.recurrent.current(range(layers)), place)
            self._insert(Entry(layers, token_ids, count, parent, snapshot, place), chain)

    def _is_worth_keeping(self, layers: int, tokens: int) -> bool:
        return tokens >= FEWEST_TOKENS and self.holds(layers, tokens)

    def _start_for(self, layers: int, token_ids: Indices) -> tuple[Entry | None, int]:
        snapshots = (each for each in self._entries.copy() if isinstance(each.prefix, Snapshot))
        usable = (
            each
            for each in snapshots
            if each.layers == layers and shared_length(each.token_ids, token_ids) == each.start
        )
        return max(((each, each.start) for each in usable), key=lambda found: found[1], default=(None, 0))

    def _snapshot_size(self, layers: int) -> int:
        """In numbers of the bundle's dtype. It has a place even if no recurrent layer comes before the first cut."""
        return max(1, self._manifest.state_size(layers)) * 4 // DTYPES[self._manifest.dtype].itemsize
