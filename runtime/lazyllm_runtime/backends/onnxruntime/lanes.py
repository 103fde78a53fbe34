"""KV caches that one GroupQueryAttention node can take as a batch, and that use memory only where they are filled.

A layer's caches are one array [lanes, kv_heads, capacity, head_size], with a lane for each sequence. It is address
space only: the operating system backs a page when it is first written. So the page table does the job of
PagedAttention's block table, and the kernel sees plain arrays.
"""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np

from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.memory import Array, Memory, round_up
from lazyllm_runtime.bundle.manifest import DTYPES

MOST_PADDED_ROWS = 256
"""The kernel wants room in every lane for as many rows as the longest segment of a batch has."""
_SPARE_SLOTS = 512
"""So that an answer of ordinary length moves no cache."""
_MAP_NORESERVE = 0x4000  # Python has a name for it from 3.13.


class _LayerLanes:
    def __init__(self, rows: CacheRows, layer: int, lanes: int, capacity: int) -> None:
        manifest = rows.manifest
        shape = lanes, manifest.heads_of(layer).kv_heads, capacity, rows.width(layer)
        size = 2 * math.prod(shape) * DTYPES[manifest.dtype].itemsize
        self.lanes, self.capacity, self._pages = lanes, capacity, _map_pages(size)
        self.arrays = np.frombuffer(self._pages, DTYPES[manifest.dtype]).reshape(2, *shape)
        self._viewed, self._views = range(0), (self.arrays[0], self.arrays[1])

    def pair(self, lanes: range) -> tuple[Array, Array]:
        """The same objects for the same lanes, which spares ONNX Runtime from binding them again."""
        if lanes != self._viewed:
            keys, values = self.arrays[:, lanes.start : lanes.stop]
            self._viewed, self._views = lanes, (keys, values)
        return self._views

    def give_back(self, lane: int) -> None:
        if sys.platform == "linux":
            size = self.arrays.strides[1]
            for start in lane * size, (self.lanes + lane) * size:
                self._pages.madvise(mmap.MADV_DONTNEED, start, size)


class Lanes:
    def __init__(self, rows: CacheRows) -> None:
        self._rows, self._manifest = rows, rows.manifest
        layers = range(self._manifest.shape.layers)
        self._layers = [_LayerLanes(rows, layer, 1, self._capacity(layer, 0)) for layer in layers]
        self._slots: dict[int, list[int]] = {}
        """For each lane in use, how many each layer has reserved."""

    def take(self) -> int:
        """The lowest, so that a batch spans few idle lanes."""
        lane = next(lane for lane in count() if lane not in self._slots)
        self._slots[lane] = [0] * len(self._layers)
        return lane

    def pair(self, layer: int, lanes: range) -> tuple[Array, Array]:
        return self._layers[layer].pair(lanes)

    def grow(self, lane: int, layer: int, slots: int) -> None:
        old = self._layers[layer]
        if lane >= old.lanes or slots + MOST_PADDED_ROWS > old.capacity:
            lanes, fits = max(old.lanes, 1 << lane.bit_length()), slots + MOST_PADDED_ROWS <= old.capacity
            new = _LayerLanes(self._rows, layer, lanes, old.capacity if fits else self._capacity(layer, slots))
            for each, reserved in self._slots.items():
                if kept := reserved[layer]:
                    new.arrays[:, each, :, :kept] = old.arrays[:, each, :, :kept]
                    old.give_back(each)  # The session may stay bound to it for a while.
            self._layers[layer] = new
        self._slots[lane][layer] = slots

    def release(self, lane: int) -> None:
        for layer, reserved in zip(self._layers, self._slots.pop(lane), strict=True):
            if reserved:
                layer.give_back(lane)

    def _capacity(self, layer: int, slots: int) -> int:
        """With room to grow, and in whole pages for each head."""
        slot_bytes = self._rows.width(layer) * DTYPES[self._manifest.dtype].itemsize
        wanted = min(slots * 3 // 2 + _SPARE_SLOTS, self._manifest.shape.max_context) + MOST_PADDED_ROWS
        return round_up(wanted, mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, slot_bytes))


class LaneCache(KVCache):
    def __init__(self, memory: Memory, lanes: Lanes) -> None:
        super().__init__(memory)
        self._lanes, self.lane = lanes, lanes.take()

    def pair(self, layer: int) -> tuple[Array, Array]:
        return self._lanes.pair(layer, range(self.lane, self.lane + 1))

    def grow(self, layers: Sequence[int], slots: int) -> None:
        for layer in layers:
            self._lanes.grow(self.lane, layer, slots)

    def release(self) -> None:
        self._lanes.release(self.lane)


def _map_pages(size: int) -> mmap.mmap:
    try:
        if sys.platform != "linux":
            return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise MemoryError(f"cannot map a KV cache: {error.strerror}") from None
    with suppress(OSError):  # A kernel without huge pages does not know the advice.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages
