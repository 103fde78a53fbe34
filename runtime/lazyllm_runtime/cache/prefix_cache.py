"""What earlier prompts left that does not depend on any selection: the layers up to the first cut."""

import math
from dataclasses import dataclass

import numpy as np

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.memory import Array, Indices, Memory, round_up
from lazyllm_runtime.backends.paged.cache import PagedCache, SharedSlots
from lazyllm_runtime.backends.paged.slot_pool import SlotPool
from lazyllm_runtime.bundle.manifest import DTYPES, Manifest, ModelShape
from lazyllm_runtime.cache.kv_pool import Allocation

_MAX_ENTRIES = 256
_FEWEST_TOKENS = 8


@dataclass(frozen=True)
class CachedPrefix:
    """Consecutive prompt tokens that have passed the first stage, kept outside any sequence."""

    keys_and_values: Array
    """[layers, 2, kv_heads, tokens, head_size], on the device or the host."""
    states: Array | None = None
    """[tokens, hidden] None if no layer follows."""

    def __len__(self) -> int:
        return int(self.keys_and_values.shape[3])

    def first(self, count: int) -> "CachedPrefix":
        return CachedPrefix(self.keys_and_values[:, :, :, :count], None if self.states is None else self.states[:count])

    def load_into(self, cache: KVCache, layers: range, first_slot: int) -> None:
        cache.write(layers, first_slot, self.keys_and_values)


@dataclass(frozen=True)
class SharedPrefix:
    """Likewise, with its keys and values left in the slot pool."""

    shared: SharedSlots
    states: Array | None

    def __len__(self) -> int:
        return len(self.shared.slots)

    def first(self, count: int) -> "SharedPrefix":
        return SharedPrefix(self.shared.first(count), None if self.states is None else self.states[:count])

    def load_into(self, cache: KVCache, layers: range, first_slot: int) -> None:
        assert isinstance(cache, PagedCache) and first_slot == self.shared.slots.start
        cache.share(layers, self.shared)


Prefix = CachedPrefix | SharedPrefix


@dataclass(eq=False)
class _Entry:
    """It stores only the tokens from `start` on. Those before are its parent's."""

    layers: int
    token_ids: Indices
    start: int
    parent: "_Entry | None"
    prefix: Prefix
    place: range
    """In the budget, in numbers."""


def bytes_a_token(manifest: Manifest, layers: int) -> int:
    return _numbers_a_token(manifest.shape, layers) * DTYPES[manifest.dtype].itemsize


class PrefixCache:
    """With paged caches, an entry keeps the pages of the sequence that made it. Otherwise it is a copy, in one array
    of the whole budget, which never fragments the heap. The host backs that array only as it fills.

    `known_length`, `best_start` and `holds` change nothing, and any thread may call them.
    """

    def __init__(self, budget_bytes: int, manifest: Manifest, memory: Memory) -> None:
        self._shape, self._dtype, self._memory = manifest.shape, manifest.dtype, memory
        self._budget_bytes, self._size = budget_bytes, budget_bytes // DTYPES[manifest.dtype].itemsize
        self._copies = memory.empty((self._size,), manifest.dtype)
        self._slot_pool: SlotPool | None = None
        self._page_slots = 1
        self._entries: list[_Entry] = []
        """The least recently used first. A parent always comes after its children, so the first has none."""

    def keep_pages_of(self, slot_pool: SlotPool) -> None:
        """Before anything is added. The array has shown that the budget fits, and the pool now has that budget."""
        self._copies, self._slot_pool, self._page_slots = None, slot_pool, PAGE_SLOTS
        self._memory.empty_cache()  # Or torch would put small arrays in its place, and the pool could not have it.
        slot_pool.prefixes_budget = self._budget_bytes

    def clear(self) -> None:
        while self._entries:
            self._evict()

    def find(self, layers: int, token_ids: Indices) -> list[Prefix]:
        """The longest start of `token_ids` that is known to have passed `layers`, in order."""
        chain, stop = self._longest(layers, token_ids)
        prefixes = []
        for entry in chain:
            prefixes.append(entry.prefix.first(stop - entry.start))
            stop = entry.start
        return prefixes[::-1]

    def known_length(self, layers: int, token_ids: Indices) -> int:
        """Of what `find` would give."""
        return self._match(layers, token_ids)[1]

    def best_start(self, token_ids: Indices) -> tuple[int, int]:
        """(layers, tokens) of the cached start that saves a dense prefill the most work."""
        depths = sorted({self._shape.layers, *(entry.layers for entry in self._entries.copy())}, reverse=True)
        return max(((layers, self.known_length(layers, token_ids)) for layers in depths), key=math.prod)

    def holds(self, layers: int, tokens: int) -> bool:
        return round_up(tokens, self._page_slots) * _numbers_a_token(self._shape, layers) <= self._size

    def add(self, layers: int, token_ids: Indices, caches: Allocation) -> None:
        """Keep as much of the rest of this prompt as the budget allows. `caches` are those of its sequence."""
        chain, start = self._longest(layers, token_ids)
        width, page = _numbers_a_token(self._shape, layers), self._page_slots
        count = min(len(token_ids) - start, max(map(len, self._gaps(chain))) // width // page * page - start % page)
        if count < _FEWEST_TOKENS or len(chain) == _MAX_ENTRIES:
            return
        size = round_up(start % page + count, page) * width
        while max(map(len, self._gaps(self._entries))) < size or len(self._entries) == _MAX_ENTRIES:
            self._evict()
        place = min((gap for gap in self._gaps(self._entries) if len(gap) >= size), key=len)[:size]
        tokens = range(start, start + count)
        prefix = (
            self._shared(layers, tokens, caches) if self._slot_pool else self._copied(layers, tokens, caches, place)
        )
        entry = _Entry(layers, token_ids[: start + count], start, chain[0] if chain else None, prefix, place)
        self._entries.insert(len(self._entries) - len(chain), entry)

    def _evict(self) -> None:
        if isinstance(prefix := self._entries.pop(0).prefix, SharedPrefix) and self._slot_pool:
            self._slot_pool.forget(prefix.shared.pages)

    def _gaps(self, entries: list[_Entry]) -> list[range]:
        edges = [0, *sorted(edge for each in entries for edge in (each.place.start, each.place.stop)), self._size]
        return list(map(range, edges[::2], edges[1::2]))

    def _copied(self, layers: int, tokens: range, caches: Allocation, place: range) -> CachedPrefix:
        shape, numbers, count = self._shape, self._copies[place.start : place.stop], len(tokens)
        in_caches = 2 * layers * shape.kv_heads * count * shape.head_size
        keys_and_values, states = numbers[:in_caches].reshape(layers, 2, shape.kv_heads, count, -1), None
        caches.kv_cache.read(range(layers), tokens, keys_and_values)
        if layers < shape.layers:
            states = numbers[in_caches:].reshape(count, -1)
            states[:] = caches.aux_cache.states[tokens.start : tokens.stop]
        return CachedPrefix(keys_and_values, states)

    def _shared(self, layers: int, tokens: range, caches: Allocation) -> SharedPrefix:
        assert isinstance(caches.kv_cache, PagedCache) and self._slot_pool
        shared, states = caches.kv_cache.shared(range(layers), tokens), None
        if layers < self._shape.layers:  # The sequence overwrites its own.
            states = self._memory.empty((len(tokens), self._shape.hidden_size), self._dtype)
            states[:] = caches.aux_cache.states[tokens.start : tokens.stop]
        self._slot_pool.keep(shared.pages)
        return SharedPrefix(shared, states)

    def _match(self, layers: int, token_ids: Indices) -> tuple[_Entry | None, int]:
        """The entry that matches furthest, and how far that is."""
        best, length = None, 0
        for entry in self._entries.copy():  # The engine's thread may be changing the list.
            shared = shared_length(entry.token_ids, token_ids) if entry.layers == layers else 0
            if shared > max(length, entry.start):
                best, length = entry, shared
        return best, length

    def _longest(self, layers: int, token_ids: Indices) -> tuple[list[_Entry], int]:
        """The match, then its ancestors, all marked as used; and its length."""
        best, length = self._match(layers, token_ids)
        chain = []
        while best:
            chain.append(best)
            best = best.parent
        self._entries = [*(entry for entry in self._entries if entry not in chain), *chain]
        return chain, length


def _numbers_a_token(shape: ModelShape, layers: int) -> int:
    return 2 * layers * shape.kv_heads * shape.head_size + (shape.hidden_size if layers < shape.layers else 0)


def shared_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
