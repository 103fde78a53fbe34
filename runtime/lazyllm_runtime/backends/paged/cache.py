"""One sequence's pages of the slot pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.memory import Array, Indices, Memory
from lazyllm_runtime.backends.paged.slot_pool import NO_PAGE, Pages, SlotPool
from lazyllm_runtime.bundle.manifest import Manifest


@dataclass(frozen=True)
class SharedSlots:
    """Filled slots of a sequence, for others to read where they lie."""

    pages: Pages
    """[pages, layers] From the one that has the first slot. That page's earlier slots are filled too."""
    slots: range

    def first(self, count: int) -> Self:
        return replace(self, slots=self.slots[:count])


class PagedCache(KVCache):
    def __init__(self, memory: Memory, pool: SlotPool, manifest: Manifest) -> None:
        super().__init__(memory)
        self._pool, self._manifest = pool, manifest
        self._pages = np.full((0, manifest.shape.layers), NO_PAGE, np.int32)

    def pages(self, layers: Sequence[int], slots: int) -> Pages:
        """[pages, layers] A copy of those that hold the first `slots`."""
        return self._pages[: -(-slots // PAGE_SLOTS)].take(layers, 1)

    @property
    def shared_bytes(self) -> int:
        return self._pool.page_bytes * int(np.count_nonzero(self._pool.readers[self._pages] > 1))

    def pair(self, layer: int) -> tuple[Array, Array]:
        raise TypeError("a paged cache has no arrays of its own")

    def grow(self, layers: Sequence[int], slots: int) -> None:
        if (more := -(-slots // PAGE_SLOTS) - len(self._pages)) > 0:
            self._pages = np.concatenate([self._pages, np.full((more, self._pages.shape[1]), NO_PAGE, np.int32)])
        own = self.pages(layers, slots)
        missing = own == NO_PAGE
        own[missing] = self._pool.take(int(missing.sum()))
        self._pages[: len(own), layers] = own

    def release(self) -> None:
        pages, self._pages = self._pages, self._pages[:0]
        self._pool.leave(pages[pages != NO_PAGE])

    def shared(self, layers: Sequence[int], slots: range) -> SharedSlots:
        return SharedSlots(self.pages(layers, slots.stop)[slots.start // PAGE_SLOTS :], slots)

    def share(self, layers: Sequence[int], shared: SharedSlots) -> None:
        """In place of pages that it has reserved. A page that is not full is copied, since both will write in it."""
        own = self.pages(layers, shared.slots.stop)[(first := shared.slots.start // PAGE_SLOTS) :]
        whole = len(own) - bool(rest := shared.slots.stop % PAGE_SLOTS)
        if rest:
            self._pool.copy(shared.pages[whole], own[whole], rest)
        self._pool.join(shared.pages[:whole])
        self._pool.leave(own[:whole])
        self._pages[first : first + whole, layers] = shared.pages[:whole]

    def start_from(self, other: KVCache, layers: Sequence[int], slots: int) -> None:
        assert isinstance(other, PagedCache)
        self.share(layers, other.shared(layers, range(slots)))

    def load(self, layer: int, slots: range) -> tuple[Array, Array]:
        both = self._by_head(layer)[self._places(layer, np.arange(slots.start, slots.stop))]
        return both[:, 0].swapaxes(0, 1), both[:, 1].swapaxes(0, 1)

    def store(self, layer: int, first_slot: int, keys: Array, values: Array) -> None:
        pool, places = self._by_head(layer), self._places(layer, first_slot + np.arange(keys.shape[1]))
        pool[:, 0][places], pool[:, 1][places] = keys.swapaxes(0, 1), values.swapaxes(0, 1)

    def select(self, layer: int, slots: Indices) -> tuple[Array, Array]:
        pool, where = self._by_head(layer), (self._places(layer, slots), self._memory.array(np.indices(slots.shape)[0]))
        return pool[:, 0][where], pool[:, 1][where]

    def read(self, layers: Sequence[int], slots: range, into: Array) -> None:
        for layer, pair in zip(layers, into, strict=True):
            both = self._pool.slots[self._places(layer, np.arange(slots.start, slots.stop))]
            _, kv_heads, head_size = self._manifest.heads_of(layer)
            both[..., kv_heads * head_size :] = 0  # An earlier owner of the page left it.
            pair[:] = both.reshape(len(slots), 2, pair.shape[1], -1).swapaxes(0, 1).swapaxes(1, 2)

    def write(self, layers: Sequence[int], first_slot: int, keys_and_values: Array) -> None:
        memory, count = self._memory, keys_and_values.shape[3]
        for layer, pair in zip(layers, keys_and_values, strict=True):
            both = memory.upload(memory.empty(tuple(pair.shape), self._manifest.dtype), pair)
            by_slot = both.swapaxes(1, 2).swapaxes(0, 1).reshape(count, 2, -1)
            self._pool.slots[self._places(layer, first_slot + np.arange(count))] = by_slot

    def _by_head(self, layer: int) -> Array:
        _, kv_heads, head_size = self._manifest.heads_of(layer)
        return self._pool.by_head(kv_heads, head_size)

    def _places(self, layer: int, slots: Indices) -> Array:
        """In the pool, on the device."""
        pages = self._pages[slots // PAGE_SLOTS, layer].astype(np.int64)
        return self._memory.array(pages * PAGE_SLOTS + slots % PAGE_SLOTS)
