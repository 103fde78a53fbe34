"""A batch's attention metadata on the device, at addresses that repeat, and for decode in shapes that repeat."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lazyllm_runtime.backends.batch import ForwardBatch, row_slices
from lazyllm_runtime.backends.torch.memory import TorchMemory


@dataclass(frozen=True)
class DeviceSegment:
    rows: slice
    key_positions: Tensor
    masked: bool
    caches: dict[int, tuple[Tensor, Tensor]]
    """By layer."""


@dataclass(frozen=True)
class DeviceBatch:
    """A segment is padded by repeating its last row, which then writes the same keys to the same slot again."""

    sources: Tensor
    """[padded rows] The row of the batch that each is."""
    slots: Tensor
    positions: Tensor
    token_ids: Tensor | None
    segments: Sequence[DeviceSegment]

    def shapes_and_addresses(self) -> Hashable:
        tensors = [self.sources, self.positions, self.token_ids]
        for segment in self.segments:
            tensors += segment.key_positions, *(cache for pair in segment.caches.values() for cache in pair)
        places = (None if each is None else (each.data_ptr(), each.shape) for each in tensors)
        return *places, *(segment.rows.stop for segment in self.segments)


class Uploader:
    def __init__(self, memory: TorchMemory) -> None:
        self._memory = memory
        self._buffers: dict[str, Tensor] = {}

    def upload(self, layers: range, batch: ForwardBatch, slot_bucket: int | None) -> DeviceBatch:
        """With `slot_bucket`, each segment's slots are padded to a multiple of it, and its rows to a power of two."""
        sources, slots, key_positions = [], [], []
        for segment, rows in zip(batch.segments, batch.rows, strict=True):
            metadata, count = segment.metadata, len(segment)
            own = np.arange(1 << (count - 1).bit_length() if slot_bucket else count).clip(max=count - 1)
            sources.append(rows.start + own)
            slots.append(metadata.first_slot + own)
            key_positions.append(
                metadata.padded_key_positions(slot_bucket or 1, segment.kv_cache.pair(layers[0])[0].shape[2])
            )
        every_source, token_ids = np.concatenate(sources), batch.ids_to_embed(layers)
        ids = [] if token_ids is None else [token_ids[every_source]]
        on_device, every_slot, *embedded = self._together([every_source, np.concatenate(slots), *ids])
        positions, *keys = self._together([batch.positions[every_source], *key_positions])
        segments = [
            DeviceSegment(
                rows,
                own_keys,
                segment.metadata.masked or slot_bucket is not None,
                {layer: segment.kv_cache.pair(layer) for layer in layers},
            )
            for segment, rows, own_keys in zip(batch.segments, row_slices(sources), keys, strict=True)
        ]
        return DeviceBatch(on_device, every_slot, positions, embedded[0] if embedded else None, segments)

    def _together(self, arrays: Sequence[NDArray[Any]]) -> Sequence[Tensor]:
        """In one copy."""
        joined = np.concatenate(arrays)
        if len(self._buffers.get(dtype := joined.dtype.name, ())) < len(joined):
            self._buffers[dtype] = self._memory.zeros((2 * len(joined),), dtype)
        parts: Sequence[Tensor] = self._memory.upload(self._buffers[dtype], joined).split(list(map(len, arrays)))
        return parts
