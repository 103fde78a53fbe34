"""A layer's attention probabilities, which the fused kernels never store, computed again for the newest rows."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import Segment
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.cache.slot_index import SlotIndex


class AttentionView:
    """`queries` is in the back end's buffer, so this holds only until the next layer runs."""

    def __init__(self, backend: Backend, layer: int, segment: Segment, queries: Array, slots: SlotIndex) -> None:
        self.layer, self.tokens = layer, slots.tokens
        self._backend, self._segment, self._queries, self._slots = backend, segment, queries, slots
        self._on_host: dict[int, NDArray[np.float32]] = {}

    def on_host(self, window: int) -> NDArray[np.float32]:
        """[heads, filled] The mean attention of the last `window` rows."""
        if window not in self._on_host:
            self._on_host[window] = self._backend.memory.download(self._on_device(window))
        return self._on_host[window]

    def top_k(self, tokens: Indices, count: int) -> Indices:
        """Those of `tokens` that the newest row attends to most, over all heads. Ties go to the earlier."""
        return tokens[self._backend.top_k(self._on_device(1), self._slots.slot_of_token[tokens], count)]

    def _on_device(self, window: int) -> Array:
        return self._backend.importance(self.layer, self._segment, self._queries, window)
