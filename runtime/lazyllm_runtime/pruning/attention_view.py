"""A layer's attention probabilities, which the fused kernels never store, computed again for the newest rows."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import QueryWindow, Segment
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.backends.slot_index import SlotIndex


class AttentionView:
    """`queries` is in the back end's buffer, so this holds only until the next layer runs."""

    def __init__(
        self, backend: Backend, layer: int, segment: Segment, queries: Array, slots: SlotIndex, drafted: int
    ) -> None:
        self.layer, self.tokens, self.drafted = layer, slots.tokens, drafted
        self._backend, self._segment, self._queries, self._slots = backend, segment, queries, slots
        self.known: dict[tuple[int, int], Array] = {}
        """What `on_device` gives, by its arguments."""

    def wanted(self, windows: set[int]) -> dict[tuple[int, int], QueryWindow]:
        """What scorers with these windows will ask for, so that it can be computed with other sequences'."""
        return {key: self._window(*key) for key in product(windows, range(1 + self.drafted))}

    def on_device(self, window: int, drafts: int = 0) -> Array:
        """[heads, filled] The mean attention of the last `window` rows, were only the first `drafts` drafts there."""
        if (manifest := self._backend.manifest).recurrence_of(self.layer):  # It attends to nothing.
            return self._backend.memory.zeros((manifest.shape.heads, len(self.tokens)), "float32")
        if (window, drafts) not in self.known:
            (self.known[window, drafts],) = self._backend.importance(self.layer, [self._window(window, drafts)])
        return self.known[window, drafts]

    def on_host(self, window: int) -> NDArray[np.float32]:
        return self._backend.memory.download(self.on_device(window))

    def top_k(self, tokens: Indices, count: int) -> Array:
        """On the device, indices into `tokens`: those that the newest row attends to most. Ties go to the earlier."""
        return self._backend.top_k(self.on_device(1), self._slots.slot_of_token[tokens], count)

    def _window(self, window: int, drafts: int) -> QueryWindow:
        return QueryWindow(self._segment, self._queries[: len(self._queries) - self.drafted + drafts], window)
