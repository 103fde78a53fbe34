"""What earlier prompts left that does not depend on any selection: the layers up to the first cut."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lazyllm_runtime.backends.memory import Array, Indices, Memory
from lazyllm_runtime.bundle.manifest import DTYPES, Manifest, ModelShape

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


@dataclass(eq=False)
class _Entry:
    """It stores only the tokens from `start` on. Those before are its parent's."""

    layers: int
    token_ids: Indices
    start: int
    parent: "_Entry | None"
    prefix: CachedPrefix
    place: range
    """In the pool."""


def bytes_a_token(manifest: Manifest, layers: int) -> int:
    return _numbers_a_token(manifest.shape, layers) * DTYPES[manifest.dtype].itemsize


class PrefixCache:
    """One array of the whole budget, so that it never fragments the heap. The host backs it only as it fills.

    `known_length`, `best_start` and `holds` change nothing, and any thread may call them.
    """

    def __init__(self, budget_bytes: int, manifest: Manifest, memory: Memory) -> None:
        self._shape = manifest.shape
        self._pool = memory.zeros((budget_bytes // DTYPES[manifest.dtype].itemsize,), manifest.dtype)
        self._entries: list[_Entry] = []
        """The least recently used first. A parent always comes after its children, so the first has none."""

    def clear(self) -> None:
        self._entries = []

    def find(self, layers: int, token_ids: Indices) -> list[CachedPrefix]:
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
        return tokens * _numbers_a_token(self._shape, layers) <= len(self._pool)

    def add(self, layers: int, token_ids: Indices, fill: Callable[[range, CachedPrefix], None]) -> None:
        """Keep as much of the rest of this prompt as the budget allows."""
        chain, start = self._longest(layers, token_ids)
        width = _numbers_a_token(self._shape, layers)
        count = min(len(token_ids) - start, max(map(len, self._gaps(chain))) // width)
        if count < _FEWEST_TOKENS or len(chain) == _MAX_ENTRIES:
            return
        while max(map(len, self._gaps(self._entries))) < count * width or len(self._entries) == _MAX_ENTRIES:
            del self._entries[0]
        place = min((gap for gap in self._gaps(self._entries) if len(gap) >= count * width), key=len)[: count * width]
        prefix = self._prefix_at(place, layers, count)
        fill(range(start, start + count), prefix)
        entry = _Entry(layers, token_ids[: start + count], start, chain[0] if chain else None, prefix, place)
        self._entries.insert(len(self._entries) - len(chain), entry)

    def _gaps(self, entries: list[_Entry]) -> list[range]:
        edges = [0, *sorted(edge for each in entries for edge in (each.place.start, each.place.stop)), len(self._pool)]
        return list(map(range, edges[::2], edges[1::2]))

    def _prefix_at(self, place: range, layers: int, count: int) -> CachedPrefix:
        shape, numbers = self._shape, self._pool[place.start : place.stop]
        in_caches = 2 * layers * shape.kv_heads * count * shape.head_size
        states = numbers[in_caches:].reshape(count, -1) if layers < shape.layers else None
        return CachedPrefix(numbers[:in_caches].reshape(layers, 2, shape.kv_heads, count, -1), states)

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
