"""Which token sits in which slot of a KV cache."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.memory import Array, Indices

HIDDEN = np.finfo(np.float32).max
"""The position given to a slot that no row may see: it lies in every row's future."""


@dataclass(frozen=True)
class AttentionMetadata:
    """For tokens of one sequence that pass through some layers together."""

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

    def needs_mask(self, sliding_window: int) -> bool:
        """A kernel's own window counts slots, which is right if they are consecutive positions, or all within reach."""
        if self.masked or not sliding_window:
            return self.masked
        keys = self.key_positions
        within_reach = max(len(keys) - 1, keys[-1] - keys.min()) < sliding_window
        return not (within_reach or (np.diff(keys) == 1).all())


def visible_slots(positions: Array, key_positions: Array, sliding_window: float) -> Array:
    """bool [..., rows, filled]"""
    visible = key_positions <= positions[..., None]
    return visible & (key_positions > positions[..., None] - sliding_window) if sliding_window else visible


class SlotIndex:
    """The slots of one stage's layers, which always hold the same tokens in the same order.

    Keys are stored after rotation, so their order is free: a revived token is appended like any other.
    """

    def __init__(self, positions: NDArray[np.float32]) -> None:
        """`positions` are those of every token that may come."""
        self._positions = positions
        self._token_in_slot = np.empty(len(positions), np.int64)
        self.slot_of_token = np.empty(len(positions), np.int64)
        self.filled = 0

    @property
    def tokens(self) -> Indices:
        """[filled] The token in each slot."""
        return self._token_in_slot[: self.filled]

    def append(self, tokens: Indices, selected: NDArray[np.bool_]) -> AttentionMetadata:
        """Give slots to `tokens`, which may see the `selected` ones ([every token so far])."""
        first_slot, self.filled = self.filled, self.filled + len(tokens)
        self._token_in_slot[first_slot : self.filled] = tokens
        self.slot_of_token[tokens] = np.arange(first_slot, self.filled)
        cached, positions = self.tokens, self._positions[tokens]
        key_positions = np.where(selected[cached], self._positions[cached], HIDDEN)
        masked = bool((key_positions[:first_slot] > positions[0]).any())
        return AttentionMetadata(tokens, positions, first_slot, key_positions, masked)
