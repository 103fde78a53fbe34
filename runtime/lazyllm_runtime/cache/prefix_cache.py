"""What earlier prompts left that does not depend on any selection: the layers up to the first cut."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lazyllm_runtime.backends.memory import Indices, round_up
from lazyllm_runtime.bundle.manifest import DTYPES, Manifest, ModelShape
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefixes import Prefix, PrefixStore

_MAX_ENTRIES = 256
FEWEST_TOKENS = 8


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
    """`known_length`, `best_start` and `holds` change nothing, and any thread may call them."""

    def __init__(self, store: PrefixStore) -> None:
        self._store, self._shape = store, store.manifest.shape
        self._entries: list[_Entry] = []
        """The least recently used first. A parent always comes after its children, so the first has none."""

    @property
    def budget_bytes(self) -> int:
        return self._store.size * DTYPES[self._store.manifest.dtype].itemsize

    @property
    def used_bytes(self) -> int:
        return sum(len(entry.place) for entry in self._entries.copy()) * DTYPES[self._store.manifest.dtype].itemsize

    def clear(self) -> None:
        while self._entries:
            self._evict()

    def find(self, layers: int, token_ids: Indices) -> Iterable[Prefix]:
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
        return round_up(tokens, self._store.page_slots) * _numbers_a_token(self._shape, layers) <= self._store.size

    def add(self, layers: int, token_ids: Indices, caches: Allocation) -> None:
        """Keep as much of the rest of this prompt as the budget allows. `caches` are those of its sequence."""
        chain, start = self._longest(layers, token_ids)
        width, page = _numbers_a_token(self._shape, layers), self._store.page_slots
        count = min(len(token_ids) - start, max(map(len, self._gaps(chain))) // width // page * page - start % page)
        if count < FEWEST_TOKENS or len(chain) == _MAX_ENTRIES:
            return
        size = round_up(start % page + count, page) * width
        while max(map(len, self._gaps(self._entries))) < size or len(self._entries) == _MAX_ENTRIES:
            self._evict()
        place = min((gap for gap in self._gaps(self._entries) if len(gap) >= size), key=len)[:size]
        prefix = self._store.keep(layers, range(start, start + count), caches, place)
        entry = _Entry(layers, token_ids[: start + count], start, chain[0] if chain else None, prefix, place)
        self._entries.insert(len(self._entries) - len(chain), entry)

    def _evict(self) -> None:
        self._store.forget(self._entries.pop(0).prefix)

    def _gaps(self, entries: list[_Entry]) -> list[range]:
        taken = sorted(edge for each in entries for edge in (each.place.start, each.place.stop))
        edges = [0, *taken, self._store.size]
        return list(map(range, edges[::2], edges[1::2]))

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
