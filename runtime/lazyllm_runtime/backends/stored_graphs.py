"""A back end that runs each layer's graph as it is stored, and so takes one sequence a call."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend, Tuning
from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.backends.state_pool import other_copy
from lazyllm_runtime.bundle.manifest import Manifest, layer_name


class StoredGraphsBackend(Backend):
    def __init__(self, manifest: Manifest, memory: Memory, tuning: Tuning) -> None:
        super().__init__(manifest, memory, tuning)
        self._has_windows = any(kind.sliding_window for kind in manifest.attention)
        with memory.active():
            self._layers = [self._open(layer_name(index)) for index in range(manifest.shape.layers)]
            self._head_graph = self._open("head")
            # Layers read one of the two and write the other.
            self._sides = self._states, memory.zeros(tuple(self._states.shape), manifest.dtype)

    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        (segment,), count = batch.segments, len(batch)
        metadata = segment.metadata
        # Where tokens share positions, a kernel's window, which counts slots, is wrong. The graphs see to gaps.
        masked = metadata.masked or (self._has_windows and len(metadata.key_positions) > metadata.positions[-1] + 1)
        hidden = [side[:count] for side in self._sides]
        shared = {
            "rows": self._every_row[:count],
            "positions": batch.positions,
            "first_slot": np.array([metadata.first_slot]),
            "key_positions": metadata.key_positions,
            "masked": np.array([masked]),
        }
        for turn, layer in enumerate(layers):
            own = self._carried(layer, segment)
            self._layers[layer](states=self._sides[turn % 2], hidden=hidden[1 - turn % 2], **own, **shared)
        return hidden[len(layers) % 2]

    def _carried(self, layer: int, segment: Segment) -> dict[str, Array]:
        if self.manifest.recurrence_of(layer):
            states = self.state_pool.states[:, None, self.state_pool.columns(range(layer, layer + 1))]
            starts, row = np.array([0, len(segment)], np.int32), segment.state_row
            return {"starts": starts, "recurrent_state": states[row], "recurrent_state_out": states[other_copy(row)]}
        keys, values = segment.kv_cache.pair(layer)
        caches = {"key_cache": keys, "value_cache": values, "key_cache_out": keys, "value_cache_out": values}
        return {"queries": self._queries_of(layer, len(segment)), **caches}

    def head(self, count: int, finished: bool) -> NDArray[np.float32]:
        logits = self.memory.zeros((count * self.manifest.shape.vocab_size,), "float32")
        self._head_graph(states=self._states, rows=self._every_row[:count], logits=logits)
        return self.memory.download(logits).reshape(count, -1)
