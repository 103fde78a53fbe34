"""One sequence's keys and values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.memory import Array, Indices, Memory


class KVCache(ABC):
    """Each layer has its own length, so a pruned layer's cache is small. It is never given a recurrent layer.

    It holds and gives `CacheRows`, whose width takes the place of `head_size` below if they are narrow.
    A paged cache has no `pair`, and replaces every method that is built on it here.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    @property
    def shared_bytes(self) -> int:
        """Of its slots that another sequence reads too."""
        return 0

    @abstractmethod
    def pair(self, layer: int) -> tuple[Array, Array]:
        """Keys and values, each [1, kv_heads, capacity, head_size]. Ask again after any cache has grown."""

    @abstractmethod
    def grow(self, layers: Sequence[int], slots: int) -> None:
        """Make room for `slots` in each of the layers, and keep what they hold."""

    @abstractmethod
    def release(self) -> None: ...

    def read(self, layers: Sequence[int], slots: range, into: Array) -> None:
        """into [layers, 2, kv_heads, slots, head_size]"""
        for layer, pair in zip(layers, into, strict=True):
            pair[0], pair[1] = (recut(each, pair.shape[1], pair.shape[3]) for each in self.load(layer, slots))

    def load(self, layer: int, slots: range) -> tuple[Array, Array]:
        """Keys and values, each [kv_heads, slots, head_size], to be read only."""
        keys, values = (cache[0, :, slots.start : slots.stop] for cache in self.pair(layer))
        return keys, values

    def store(self, layer: int, first_slot: int, keys: Array, values: Array) -> None:
        for cache, part in zip(self.pair(layer), (keys, values), strict=True):
            cache[0, :, first_slot : first_slot + part.shape[1]] = part

    def select(self, layer: int, slots: Indices) -> tuple[Array, Array]:
        """As `load`, with slots [kv_heads, count] of each head's own."""
        _, kv_heads, capacity, head_size = (pair := self.pair(layer))[0].shape
        flat_slots = self._memory.array(slots + capacity * np.arange(kv_heads)[:, None])
        keys, values = (cache.reshape(-1, head_size)[flat_slots] for cache in pair)
        return keys, values

    def start_from(self, other: "KVCache", layers: Sequence[int], slots: int) -> None:
        """Its first `slots`, which are reserved, become the other's."""
        for layer in layers:
            for own, source in zip(self.pair(layer), other.pair(layer), strict=True):
                own[:, :, :slots] = source[:, :, :slots]

    def write(self, layers: Sequence[int], first_slot: int, keys_and_values: Array) -> None:
        for layer, pair in zip(layers, keys_and_values, strict=True):
            for cache, part in zip(self.pair(layer), pair, strict=True):
                self._memory.upload(
                    cache[0, :, first_slot : first_slot + part.shape[1]], recut(part, *cache.shape[1::2])
                )


class ArrayCache(KVCache):
    """In arrays of its own, which grow by being copied."""

    def __init__(self, memory: Memory, rows: CacheRows) -> None:
        super().__init__(memory)
        self._rows, self._dtype = rows, rows.manifest.dtype
        self._pairs: dict[int, tuple[Array, Array]] = {}

    def pair(self, layer: int) -> tuple[Array, Array]:
        return self._pairs[layer]

    def grow(self, layers: Sequence[int], slots: int) -> None:
        for layer in layers:
            shape = 1, self._rows.manifest.heads_of(layer).kv_heads, slots, self._rows.width(layer)
            grown = self._memory.zeros(shape, self._dtype), self._memory.zeros(shape, self._dtype)
            for old, new in zip(self._pairs.get(layer, ()), grown, strict=False):
                new[:, :, : old.shape[2]] = old
            self._pairs[layer] = grown

    def release(self) -> None:
        self._pairs.clear()


def recut(by_head: Array, kv_heads: int, head_size: int) -> Array:
    """[KV heads, slots, head size], between a layer's own and the model's. A slot's numbers keep their order."""
    if by_head.shape[::2] == (kv_heads, head_size):
        return by_head
    slots, width = by_head.shape[1], kv_heads * head_size
    flat = by_head.swapaxes(0, 1).reshape(slots, len(by_head) * by_head.shape[2])[:, :width]
    return np.pad(flat, ((0, 0), (0, width - flat.shape[1]))).reshape(slots, kv_heads, head_size).swapaxes(0, 1)
