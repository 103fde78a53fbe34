"""Which token sits in which slot of a KV cache."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Array

Indices = NDArray[np.int64]

HIDDEN = np.finfo(np.float32).max
"""The position given to a slot that no row may see: it lies in every row's future."""


@dataclass(frozen=True)
class Batch:
    """Tokens that pass through a stretch of layers together."""

    tokens: Indices
    """[rows] Their indices in the sequence, rising."""
    positions: NDArray[np.float32]
    """[rows]"""
    first_slot: int
    """Their keys and values go to consecutive slots from here."""
    key_positions: NDArray[np.float32]
    """[first_slot + rows] A row sees the slots whose position is at most its own."""
    masked: bool
    """False if each row sees exactly the slots up to its own, so that a causal kernel needs no mask."""


@dataclass(frozen=True)
class Span:
    """Consecutive tokens that have passed the first stretch of layers, copied out of the executor's buffers."""

    caches: Array
    """[layers, 2, kv_heads, tokens, head_size]"""
    states: Array | None = None
    """[tokens, hidden] None if no layer follows."""

    def __len__(self) -> int:
        return int(self.caches.shape[3])

    def first(self, count: int) -> "Span":
        return Span(self.caches[:, :, :, :count], None if self.states is None else self.states[:count])


class CacheIndex:
    """The slots of the layers between two cuts, which always hold the same tokens in the same order.

    Keys are stored after rotation, so their order is free: a revived token is appended like any other.
    """

    def __init__(self, positions: NDArray[np.float32]) -> None:
        """`positions` are those of every token that may come."""
        self._positions = positions
        self._token_in_slot = np.empty(len(positions), np.int64)
        self.slot_of_token = np.empty(len(positions), np.int64)
        self._filled = 0

    @property
    def tokens(self) -> Indices:
        """[filled] The token in each slot."""
        return self._token_in_slot[: self._filled]

    def admit(self, tokens: Indices, selected: NDArray[np.bool_]) -> Batch:
        """Give slots to `tokens`, which may see the `selected` ones ([every token so far])."""
        first_slot, self._filled = self._filled, self._filled + len(tokens)
        self._token_in_slot[first_slot : self._filled] = tokens
        self.slot_of_token[tokens] = np.arange(first_slot, self._filled)
        cached, positions = self.tokens, self._positions[tokens]
        key_positions = np.where(selected[cached], self._positions[cached], HIDDEN)
        masked = bool((key_positions[:first_slot] > positions[0]).any())
        return Batch(tokens, positions, first_slot, key_positions, masked)
