"""What earlier prompts left that does not depend on any selection: the layers up to the first cut."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lazyllm_runtime.bundle import DTYPES, Manifest
from lazyllm_runtime.cache_index import Indices, Span

_MAX_ENTRIES = 256
_FEWEST_TOKENS = 8


@dataclass(eq=False)
class _Entry:
    """It stores only the tokens from `start` on. Those before are its parent's."""

    layers: int
    token_ids: Indices
    start: int
    parent: "_Entry | None"
    span: Span
    size: int


def bytes_a_token(manifest: Manifest, layers: int) -> int:
    shape = manifest.shape
    numbers = 2 * layers * shape.kv_heads * shape.head_size + (shape.hidden_size if layers < shape.layers else 0)
    return numbers * DTYPES[manifest.dtype].itemsize


class PrefixCache:
    def __init__(self, budget_bytes: int, manifest: Manifest) -> None:
        self._budget, self._manifest = budget_bytes, manifest
        self._entries: list[_Entry] = []
        """The least recently used first. A parent always comes after its children, so the first has none."""

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def clear(self) -> None:
        self._entries = []

    def find(self, layers: int, token_ids: Indices) -> list[Span]:
        """The longest start of `token_ids` that is known to have passed `layers`, in order."""
        chain, stop = self._longest(layers, token_ids)
        spans = []
        for entry in chain:
            spans.append(entry.span.first(stop - entry.start))
            stop = entry.start
        return spans[::-1]

    def add(self, layers: int, token_ids: Indices, save: Callable[[range], Span]) -> None:
        """Keep as much of the rest of this prompt as the budget allows."""
        chain, start = self._longest(layers, token_ids)
        token_bytes = bytes_a_token(self._manifest, layers)
        room = self._budget - sum(entry.size for entry in chain)
        count = min(len(token_ids) - start, room // token_bytes)
        if count < _FEWEST_TOKENS or len(chain) == _MAX_ENTRIES:
            return
        while self.size + count * token_bytes > self._budget or len(self._entries) == _MAX_ENTRIES:
            del self._entries[0]
        span, parent = save(range(start, start + count)), chain[0] if chain else None
        entry = _Entry(layers, token_ids[: start + count], start, parent, span, count * token_bytes)
        self._entries.insert(len(self._entries) - len(chain), entry)

    def _longest(self, layers: int, token_ids: Indices) -> tuple[list[_Entry], int]:
        """The entry that matches furthest, then its ancestors, all marked as used; and how far that is."""
        best, length = None, 0
        for entry in self._entries:
            shared = _shared_length(entry.token_ids, token_ids) if entry.layers == layers else 0
            if shared > max(length, entry.start):
                best, length = entry, shared
        chain = []
        while best:
            chain.append(best)
            best = best.parent
        self._entries = [*(entry for entry in self._entries if entry not in chain), *chain]
        return chain, length


def _shared_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
