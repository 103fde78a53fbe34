"""The keys and values of all sequences and layers, in one array of pages."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.bundle.manifest import DTYPES

Pages = NDArray[np.int32]

NO_PAGE = 0
"""Nobody owns it. Rows that only pad a batch write there."""
_GROWTH = 8
"""The array's sizes are the limit, an eighth of it, and so on. So the last copy needs only an eighth more."""


class SlotPool:
    """A page has PAGE_SLOTS tokens of one layer. Any layer takes any page, so what pruning saves serves others.

    A page is written only by the sequence that took it, and only past the slots that others read.
    The budgets are kept by the KV pool and the prefix cache, which say here what they are.
    """

    def __init__(self, memory: Memory, width: int, dtype: str) -> None:
        """`width` is the widest layer's kv_heads x head_size."""
        self._memory, self._dtype, self.width = memory, dtype, width
        self.page_bytes = PAGE_SLOTS * 2 * width * DTYPES[dtype].itemsize
        self.sequences_budget = self.prefixes_budget = 0
        self.slots: Array = memory.zeros((PAGE_SLOTS, 2, width), dtype)
        """[slots, 2, width] Keys, then values. Ask again after any cache has grown."""
        self.readers, self.keepers = np.zeros((2, 1), np.int32)
        """By page: how many sequences have it, and how many entries of the prefix cache."""
        self._free, self._free_count = np.zeros(1, np.int32), 0
        """A stack, so that pages that were never used stay untouched."""
        self.shared_bytes = 0
        """What sequences would take besides, if each had a copy of what it shares with another."""

    @property
    def used_pages(self) -> int:
        return len(self._free) - 1 - self._free_count

    def by_head(self, kv_heads: int, head_size: int) -> Array:
        """A layer's view: [slots, 2, kv_heads, head_size]"""
        return self.slots[..., : kv_heads * head_size].reshape(-1, 2, kv_heads, head_size)

    def take(self, count: int) -> Pages:
        if count > self._free_count:
            self._grow(1 + self.used_pages + count)
        self._free_count -= count
        pages = self._free[self._free_count :][:count][::-1].copy()
        self.readers[pages] = 1
        return pages

    def join(self, pages: Pages) -> None:
        """One more sequence reads them. Here and below, no page is named twice."""
        self.shared_bytes += self.page_bytes * int(np.count_nonzero(self.readers[pages]))
        self.readers[pages] += 1

    def leave(self, pages: Pages) -> None:
        self.readers[pages] -= 1
        self.shared_bytes -= self.page_bytes * int(np.count_nonzero(self.readers[pages]))
        self._free_unused(pages)

    def keep(self, pages: Pages) -> None:
        self.keepers[pages] += 1

    def forget(self, pages: Pages) -> None:
        self.keepers[pages] -= 1
        self._free_unused(pages)

    def copy(self, sources: Pages, targets: Pages, slots: int) -> None:
        """The first `slots` of each page."""
        pages = np.array([sources, targets], np.int64)
        read, written = self._memory.array(pages[..., None] * PAGE_SLOTS + np.arange(slots))
        self.slots[written] = self.slots[read]

    def _free_unused(self, pages: Pages) -> None:
        unused = pages[(self.readers[pages] == 0) & (self.keepers[pages] == 0)]
        self._free[self._free_count :][: len(unused)] = unused[::-1]
        self._free_count += len(unused)

    def _grow(self, needed: int) -> None:
        limit = 1 + (self.sequences_budget + self.prefixes_budget) // self.page_bytes
        size, old_size = max(needed, limit), len(self._free)
        while size // _GROWTH >= needed:
            size //= _GROWTH
        slots = self._memory.empty((size * PAGE_SLOTS, 2, self.width), self._dtype)
        slots[: len(self.slots)] = self.slots
        free = np.concatenate([np.arange(size - 1, old_size - 1, -1), self._free], dtype=np.int32)
        self.readers, self.keepers = np.pad([self.readers, self.keepers], [(0, 0), (0, size - old_size)])
        self.slots, self._free, self._free_count = slots, free, self._free_count + size - old_size
