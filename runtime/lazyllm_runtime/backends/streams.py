"""Speculative Streaming (Bhendawade et al., 2024), lossless: extra rows in the top layers guess the tokens to come.

Stream j of the token at t starts as that token's state plus a learned vector, at position t + j, and predicts token
t + 1 + j. It passes the ordinary layers and head, with a low-rank adapter before each. No main row sees it.
"""

from dataclasses import replace

import numpy as np

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.batch import Segment
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.cache.slot_index import HIDDEN, AttentionMetadata


class Streams(Adapters):
    """A vector for each stream. There is an adapter before each top layer, and one before the head."""

    @property
    def layer_count(self) -> int:
        return len(self.down) - 1

    def started(self, states: Array, count: int) -> Array:
        """[tokens, hidden] -> [tokens x count, hidden]"""
        return (states[:, None] + self.vectors[:count]).reshape(-1, states.shape[1])


def stream_segments(main: Segment, tokens: int, count: int) -> list[Segment]:
    """For each of the last `tokens` rows. They borrow the slots after those that are filled."""
    metadata, segments = main.metadata, []
    filled, states = len(metadata.key_positions), replace(main.states, rows=np.arange(count))
    for index in range(tokens):
        positions = metadata.positions[index - tokens] + np.arange(1, count + 1, dtype=np.float32)
        key_positions = np.full(filled + (index + 1) * count, HIDDEN)
        visible = filled - tokens + index + 1
        key_positions[:visible], key_positions[-count:] = metadata.key_positions[:visible], positions
        own = AttentionMetadata(metadata.tokens[:0], positions, filled + index * count, key_positions, masked=True)
        segments.append(Segment(states, main.kv_cache, own, decoding=True))
    return segments
