"""Back ends that run each layer's graph or engine as it is stored, and so take one sequence a call."""

from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend, Tuning
from lazyllm_runtime.backends.batch import ForwardBatch
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.bundle.manifest import Manifest, layer_name


class StoredGraphsBackend(Backend):
    replays: Callable[[range, Hashable, Callable[[], None]], None] | None = None
    """(layers, shapes and addresses, run). It calls `run`, or repeats what `run` did with the same arguments."""

    def __init__(self, manifest: Manifest, memory: Memory, tuning: Tuning) -> None:
        super().__init__(manifest, memory, tuning)
        self._has_windows = any(kind.sliding_window for kind in manifest.attention)
        with memory.active():
            self._first_slot = memory.zeros((1,), "int64")
            self._key_positions = memory.zeros((manifest.shape.max_context,), "float32")
            self._mask_switch = memory.zeros((2,), "int64")
            self._layers = [self._open(layer_name(index)) for index in range(manifest.shape.layers)]
            self._head_graph = self._open("head")
            # Layers read one of the two and write the other.
            self._sides = self._states, memory.zeros(tuple(self._states.shape), manifest.dtype)

    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        (segment,), count, memory = batch.segments, len(batch), self.memory
        metadata, caches = segment.metadata, [segment.kv_cache.pair(layer) for layer in layers]
        key_positions = metadata.key_positions
        # Where tokens share positions, a kernel's window, which counts slots, is wrong. The graphs see to gaps.
        masked = metadata.masked or (self._has_windows and len(key_positions) > metadata.positions[-1] + 1)
        if count == 1 and self.tuning.slot_bucket > 1:
            key_positions, masked = metadata.padded_key_positions(self.tuning.slot_bucket, caches[0][0].shape[2]), True
        hidden = [side[:count] for side in self._sides]
        shared = {
            "rows": self._every_row[:count],
            "positions": memory.upload(self._positions, batch.positions),
            "first_slot": memory.upload(self._first_slot, np.array([metadata.first_slot])),
            "key_positions": memory.upload(self._key_positions, key_positions),
            "masked": np.array([masked]),
            "mask_switch": self._mask_switch[: 1 + bool(masked)],
            "queries": self._queries[:count],
        }

        def run() -> None:
            for turn, (layer, (keys, values)) in enumerate(zip(layers, caches, strict=True)):
                self._layers[layer](
                    states=self._sides[turn % 2],
                    hidden=hidden[1 - turn % 2],
                    key_cache=keys,
                    value_cache=values,
                    key_cache_out=keys,
                    value_cache_out=values,
                    **shared,
                )

        if self.replays and count == 1:
            self.replays(layers, (len(key_positions), *(cache.data_ptr() for pair in caches for cache in pair)), run)
        else:
            run()
        return hidden[len(layers) % 2]

    def head(self, count: int, finished: bool) -> NDArray[np.float32]:
        logits = self.memory.zeros((count * self.manifest.shape.vocab_size,), "float32")
        self._head_graph(states=self._states, rows=self._every_row[:count], logits=logits)
        return self.memory.download(logits).reshape(count, -1)
