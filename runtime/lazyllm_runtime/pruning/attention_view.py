"""A layer's attention probabilities, which the fused kernels never store, computed again for the newest rows."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import Segment
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.backends.slot_index import SlotIndex


class AttentionView:
    """`queries` is in the back end's buffer, so this holds only until the next layer runs."""

    def __init__(
        self, backend: Backend, layer: int, segment: Segment, queries: Array, slots: SlotIndex, drafted: int
    ) -> None:
        self.layer, self.tokens, self.drafted = layer, slots.tokens, drafted
        self._backend, self._segment, self._queries, self._slots = backend, segment, queries, slots
        self._computed: dict[tuple[int, int], Array] = {}

    def on_device(self, window: int, drafts: int = 0) -> Array:
        """[heads, filled] The mean attention of the last `window` rows, were only the first `drafts` drafts there."""
        if (window, drafts) not in self._computed:
            queries = self._queries[: len(self._queries) - self.drafted + drafts]
            self._computed[window, drafts] = self._backend.importance(self.layer, self._segment, queries, window)
        return self._computed[window, drafts]

    def on_host(self, window: int) -> NDArray[np.float32]:
        return self._backend.memory.download(self.on_device(window))

    def top_k(self, tokens: Indices, count: int) -> Indices:
        """Those of `tokens` that the newest row attends to most, over all heads. Ties go to the earlier."""
        return tokens[self._backend.top_k(self.on_device(1), self._slots.slot_of_token[tokens], count)]
