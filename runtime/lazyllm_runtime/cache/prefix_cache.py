"""What earlier prompts left that does not depend on any selection: the layers up to the first cut."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.memory import Indices, round_up
from lazyllm_runtime.bundle.manifest import DTYPES, Manifest
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefixes import Prefix, PrefixStore, Snapshot

_MAX_ENTRIES = 256
FEWEST_TOKENS = 8


@dataclass(eq=False)
class Entry:
    """It stores only the tokens from `start` on. Those before are its parent's."""

    layers: int
    token_ids: Indices
    start: int
    parent: "Entry | None"
    prefix: Prefix | Snapshot
    place: range
    """In the budget, in numbers."""


def bytes_a_token(manifest: Manifest, layers: int) -> int:
    """With keys and values as they are computed."""
    return _numbers_a_token(CacheRows(manifest), layers) * DTYPES[manifest.dtype].itemsize


class PrefixCache:
    """`known_length`, `best_start` and `holds` change nothing, and any thread may call them."""

    _fewest_new_tokens = FEWEST_TOKENS

    def __init__(self, store: PrefixStore) -> None:
        self._store, self._manifest, self._shape = store, store.manifest, store.manifest.shape
        self._entries: list[Entry] = []
        """The least recently used first. A parent always comes after its children, so the first has none."""

    @property
    def budget_bytes(self) -> int:
        return self._store.size * DTYPES[self._manifest.dtype].itemsize

    @property
    def used_bytes(self) -> int:
        return sum(len(entry.place) for entry in self._entries.copy()) * DTYPES[self._manifest.dtype].itemsize

    def clear(self) -> None:
        while self._entries:
            self._evict()

    def find(self, layers: int, token_ids: Indices) -> Iterable[Prefix | Snapshot]:
        """The longest start of `token_ids` that is known to have passed `layers`, in order."""
        entry, stop = self._start_for(layers, token_ids)
        return _in_order(self._used(entry), stop)

    def known_length(self, layers: int, token_ids: Indices) -> int:
        """Of what `find` would give."""
        return self._start_for(layers, token_ids)[1]

    def best_start(self, token_ids: Indices) -> tuple[int, int]:
        """(layers, tokens) of the cached start that saves a dense prefill the most work."""
        depths = sorted({self._shape.layers, *(entry.layers for entry in self._entries.copy())}, reverse=True)
        return max(((layers, self.known_length(layers, token_ids)) for layers in depths), key=math.prod)

    def holds(self, layers: int, tokens: int) -> bool:
        return self._numbers(layers, tokens) <= self._store.size

    def stops(self, layers: int, token_ids: Indices, message_ends: Sequence[int]) -> list[int]:
        """The lengths, rising, at which a prefill that could have reused `token_ids` should `add`, besides its end."""
        return []

    def add(self, layers: int, token_ids: Indices, caches: Allocation) -> None:
        """Keep as much of the rest of this prompt as the budget allows. `caches` are those of its sequence."""
        parent, start = self._match(layers, token_ids)
        chain, width, page = self._used(parent), _numbers_a_token(self._store.rows, layers), self._store.page_slots
        count = min(len(token_ids) - start, max(map(len, self._gaps(chain))) // width // page * page - start % page)
        size = round_up(start % page + count, page) * width
        is_wanted = count >= self._fewest_new_tokens and start >= caches.aux_cache.first_token
        if is_wanted and (gap := self._gap_for(size, chain)):
            prefix = self._store.keep(layers, range(start, start + count), caches, place := gap[:size])
            self._insert(Entry(layers, token_ids[: start + count], start, parent, prefix, place), chain)

    def _numbers(self, layers: int, tokens: int) -> int:
        return round_up(tokens, self._store.page_slots) * _numbers_a_token(self._store.rows, layers)

    def _gap_for(self, size: int, chain: list[Entry]) -> range | None:
        """It evicts others than `chain`, which were used last. None if that would not be enough."""
        if max(map(len, self._gaps(chain))) < size or len(chain) == _MAX_ENTRIES:
            return None
        while max(map(len, self._gaps(self._entries))) < size or len(self._entries) == _MAX_ENTRIES:
            self._evict()
        return min((gap for gap in self._gaps(self._entries) if len(gap) >= size), key=len)

    def _insert(self, entry: Entry, chain: list[Entry]) -> None:
        self._entries.insert(len(self._entries) - len(chain), entry)

    def _evict(self) -> None:
        self._store.forget(self._entries.pop(0).prefix)

    def _gaps(self, entries: list[Entry]) -> list[range]:
        taken = sorted(edge for each in entries for edge in (each.place.start, each.place.stop))
        edges = [0, *taken, self._store.size]
        return list(map(range, edges[::2], edges[1::2]))

    def _start_for(self, layers: int, token_ids: Indices) -> tuple[Entry | None, int]:
        """The entry that a sequence can start from, and with how many tokens."""
        return self._match(layers, token_ids)

    def _match(self, layers: int, token_ids: Indices) -> tuple[Entry | None, int]:
        """The entry that matches furthest, and how far that is."""
        best, length = None, 0
        for entry in self._entries.copy():  # The engine's thread may be changing the list.
            shared = shared_length(entry.token_ids, token_ids) if entry.layers == layers else 0
            if shared > max(length, entry.start):
                best, length = entry, shared
        return best, length

    def _used(self, entry: Entry | None) -> list[Entry]:
        """It and then its ancestors, all marked as used."""
        chain = []
        while entry:
            chain.append(entry)
            entry = entry.parent
        self._entries = [*(each for each in self._entries if each not in chain), *chain]
        return chain


def _in_order(chain: list[Entry], stop: int) -> list[Prefix | Snapshot]:
    found: list[Prefix | Snapshot] = []
    for entry in chain:
        found.append(entry.prefix if isinstance(entry.prefix, Snapshot) else entry.prefix.first(stop - entry.start))
        stop = entry.start
    return found[::-1]


def _numbers_a_token(rows: CacheRows, layers: int) -> int:
    shape, attending = rows.manifest.shape, len(rows.manifest.attending(range(layers)))
    return 2 * attending * shape.kv_heads * rows.widest + (shape.hidden_size if layers < shape.layers else 0)


def shared_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
