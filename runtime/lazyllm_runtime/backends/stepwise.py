"""Back ends that make a call for each layer, and may record a decode step to replay it."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lazyllm_runtime.backends.base import Backend, Tuning
from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.memory import Array, Memory, round_up
from lazyllm_runtime.bundle.manifest import Manifest, layer_name
from lazyllm_runtime.cache.slot_index import HIDDEN


@dataclass(frozen=True)
class DeviceSegment:
    """A segment's attention metadata, on the device."""

    rows: slice
    first_slot: Array
    key_positions: Array
    masked: bool
    caches: dict[int, tuple[Array, Array]]
    """By layer."""


class StepwiseBackend(Backend):
    replays: Callable[[range, Hashable, Callable[[], None]], None] | None = None
    """(layers, shapes and addresses, run). It calls `run`, or repeats what `run` did with the same arguments."""

    def __init__(self, manifest: Manifest, memory: Memory, tuning: Tuning) -> None:
        super().__init__(manifest, memory, tuning)
        with memory.active():
            self._first_slot = memory.zeros((1,), "int64")
            self._key_positions = memory.zeros((manifest.shape.max_context,), "float32")
        self._has_windows = any(kind.sliding_window for kind in manifest.attention)

    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        positions = self.memory.upload(self._positions, batch.positions)
        segments = [self._on_device(layers, *each) for each in zip(batch.segments, batch.rows, strict=True)]
        run = partial(self._call_layers, layers, positions, segments)
        if self.replays and len(batch) == 1:
            caches = [cache for pair in segments[0].caches.values() for cache in pair]
            places = tuple((cache.data_ptr(), cache.shape[2]) for cache in caches)
            self.replays(layers, (len(segments[0].key_positions), places), run)
        else:
            run()
        return self._output(layers)[: len(batch)]

    @abstractmethod
    def _call_layers(self, layers: range, positions: Array, segments: Sequence[DeviceSegment]) -> None:
        """It takes no value from the host that a replay would miss."""

    def _output(self, layers: range) -> Array:
        """The buffer that `_call_layers` leaves the states in."""
        return self._states

    def _on_device(self, layers: range, segment: Segment, rows: slice) -> DeviceSegment:
        metadata, memory = segment.metadata, self.memory
        caches = {layer: segment.kv_cache.pair(layer) for layer in layers}
        first_slot, key_positions = np.array([metadata.first_slot]), metadata.key_positions
        # Where tokens share positions, a kernel's window, which counts slots, is wrong. The graphs see to gaps.
        masked = metadata.masked or (self._has_windows and len(key_positions) > metadata.positions[-1] + 1)
        if len(segment) == 1 and self.tuning.slot_bucket > 1:
            padded = min(round_up(len(key_positions), self.tuning.slot_bucket), caches[layers[0]][0].shape[2])
            key_positions, masked = np.append(key_positions, np.full(padded - len(key_positions), HIDDEN)), True
        if rows.start:
            return DeviceSegment(rows, memory.array(first_slot), memory.array(key_positions), masked, caches)
        uploaded = memory.upload(self._first_slot, first_slot), memory.upload(self._key_positions, key_positions)
        return DeviceSegment(rows, *uploaded, masked, caches)


class StoredGraphsBackend(StepwiseBackend):
    """Runs each layer's graph or engine as it is stored, so it takes one sequence a call."""

    def __init__(self, manifest: Manifest, memory: Memory, tuning: Tuning) -> None:
        super().__init__(manifest, memory, tuning)
        with memory.active():
            self._layers = [self._open(layer_name(index)) for index in range(manifest.shape.layers)]
            self._head_graph = self._open("head")
            # Layers read one of the two and write the other.
            self._sides = self._states, memory.zeros(tuple(self._states.shape), manifest.dtype)

    def _call_layers(self, layers: range, positions: Array, segments: Sequence[DeviceSegment]) -> None:
        (segment,), count = segments, len(positions)
        hidden = [side[:count] for side in self._sides]
        shared = {
            "rows": self._every_row[:count],
            "positions": positions,
            "first_slot": segment.first_slot,
            "key_positions": segment.key_positions,
            "masked": np.array([segment.masked]),
            "queries": self._queries[:count],
        }
        for turn, layer in enumerate(layers):
            keys, values = segment.caches[layer]
            self._layers[layer](
                states=self._sides[turn % 2],
                hidden=hidden[1 - turn % 2],
                key_cache=keys,
                value_cache=values,
                key_cache_out=keys,
                value_cache_out=values,
                **shared,
            )

    def _head(self, count: int, logits: Array) -> None:
        self._head_graph(states=self._states, rows=self._every_row[:count], logits=logits)

    def _output(self, layers: range) -> Array:
        return self._sides[len(layers) % 2]
