"""Tokens that are kept outside any sequence, and where the prefix cache puts them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.backends.paged.cache import PagedCache, SharedSlots
from lazyllm_runtime.backends.paged.slot_pool import SlotPool
from lazyllm_runtime.bundle.manifest import DTYPES
from lazyllm_runtime.cache.kv_pool import Allocation


@dataclass(frozen=True)
class CachedPrefix:
    """Consecutive prompt tokens that have passed the first stage, kept outside any sequence."""

    keys_and_values: Array
    """[attention layers, 2, kv_heads, tokens, width] as `CacheRows`, on the device or the host."""
    states: Array | None = None
    """[tokens, hidden] None if no layer follows."""

    def __len__(self) -> int:
        return int(self.keys_and_values.shape[3])

    def first(self, count: int) -> "CachedPrefix":
        return CachedPrefix(self.keys_and_values[:, :, :, :count], None if self.states is None else self.states[:count])

    def load_into(self, cache: KVCache, layers: Sequence[int], first_slot: int) -> None:
        cache.write(layers, first_slot, self.keys_and_values)


@dataclass(frozen=True)
class SharedPrefix:
    """Likewise, with its keys and values left in the slot pool."""

    shared: SharedSlots
    states: Array | None

    def __len__(self) -> int:
        return len(self.shared.slots)

    def first(self, count: int) -> "SharedPrefix":
        return SharedPrefix(self.shared.first(count), None if self.states is None else self.states[:count])

    def load_into(self, cache: KVCache, layers: Sequence[int], first_slot: int) -> None:
        assert isinstance(cache, PagedCache) and first_slot == self.shared.slots.start
        cache.share(layers, self.shared)


@dataclass(frozen=True)
class LayerwisePrefix:
    """Likewise, with each layer's keys and values as `KVCache.load` gives them."""

    pairs: list[tuple[Array, Array]]
    states: Array | None

    def __len__(self) -> int:
        return int(self.pairs[0][0].shape[1])

    def first(self, count: int) -> "LayerwisePrefix":
        return self.within(slice(count))

    def within(self, tokens: slice) -> "LayerwisePrefix":
        pairs = [(keys[:, tokens], values[:, tokens]) for keys, values in self.pairs]
        return LayerwisePrefix(pairs, None if self.states is None else self.states[tokens])

    def load_into(self, cache: KVCache, layers: Sequence[int], first_slot: int) -> None:
        for layer, (keys, values) in zip(layers, self.pairs, strict=True):
            cache.store(layer, first_slot, keys, values)


Prefix = CachedPrefix | SharedPrefix | LayerwisePrefix


@dataclass(frozen=True)
class Snapshot:
    """The first stage's recurrent states after some token. They cannot be cut back to an earlier one."""

    numbers: Array
    """In float32."""

    def __len__(self) -> int:
        return 0


class PrefixStore(ABC):
    """The prefix cache decides what is kept, and gives each prefix a place in the budget."""

    page_slots = 1
    """It keeps slots in multiples of this."""

    def __init__(self, backend: Backend, budget_bytes: int) -> None:
        self.manifest, self._memory, self.rows = backend.manifest, backend.memory, backend.cache_rows
        self.size = budget_bytes // DTYPES[backend.manifest.dtype].itemsize
        """In numbers, like a place."""

    def touch(self, size_bytes: int) -> None:  # noqa: B027 - optional
        """Before anything is kept: take now the page faults that the first prefixes would."""

    @abstractmethod
    def keep(self, layers: int, tokens: range, caches: Allocation, place: range) -> Prefix: ...

    def keep_snapshot(self, states: Array, place: range) -> Snapshot:
        numbers = self._floats(len(states), place)
        numbers[:] = states
        return Snapshot(numbers)

    @abstractmethod
    def _floats(self, count: int, place: range) -> Array: ...

    def forget(self, kept: Prefix | Snapshot) -> None:  # noqa: B027 - optional
        pass


class CopyStore(PrefixStore):
    """Copies, in one array of the whole budget, which never fragments the heap. The host backs it only as it fills."""

    def __init__(self, backend: Backend, budget_bytes: int) -> None:
        super().__init__(backend, budget_bytes)
        self._numbers = self._memory.empty((self.size,), self.manifest.dtype)

    def touch(self, size_bytes: int) -> None:
        self._numbers[: size_bytes // self._numbers.itemsize] = 0

    def keep(self, layers: int, tokens: range, caches: Allocation, place: range) -> CachedPrefix:
        shape, numbers, count = self.manifest.shape, self._numbers[place.start : place.stop], len(tokens)
        attending = self.manifest.attending(range(layers))
        in_caches = 2 * len(attending) * shape.kv_heads * count * self.rows.widest
        keys_and_values, states = numbers[:in_caches].reshape(-1, 2, shape.kv_heads, count, self.rows.widest), None
        caches.kv_cache.read(attending, tokens, keys_and_values)
        if layers < shape.layers:
            states = numbers[in_caches:].reshape(count, -1)
            states[:] = caches.aux_cache.states[tokens.start : tokens.stop]
        return CachedPrefix(keys_and_values, states)

    def _floats(self, count: int, place: range) -> Array:
        return self._numbers[place.start : place.stop].view("float32")[:count]


class PageStore(PrefixStore):
    """A prefix keeps the pages of the sequence that made it."""

    page_slots = PAGE_SLOTS

    def __init__(self, backend: Backend, budget_bytes: int, slot_pool: SlotPool) -> None:
        super().__init__(backend, budget_bytes)
        if (free := self._memory.free_bytes()) is not None and budget_bytes > free:
            raise MemoryError
        self._slot_pool, slot_pool.prefixes_budget = slot_pool, budget_bytes

    def keep(self, layers: int, tokens: range, caches: Allocation, place: range) -> SharedPrefix:
        assert isinstance(caches.kv_cache, PagedCache)
        shape, states = self.manifest.shape, None
        shared = caches.kv_cache.shared(self.manifest.attending(range(layers)), tokens)
        if layers < shape.layers:  # The sequence overwrites its own.
            states = self._memory.empty((len(tokens), shape.hidden_size), self.manifest.dtype)
            states[:] = caches.aux_cache.states[tokens.start : tokens.stop]
        self._slot_pool.keep(shared.pages)
        return SharedPrefix(shared, states)

    def _floats(self, count: int, place: range) -> Array:
        return self._memory.empty((count,), "float32")

    def forget(self, kept: Prefix | Snapshot) -> None:
        if isinstance(kept, SharedPrefix):
            self._slot_pool.forget(kept.shared.pages)


def store_for(backend: Backend, budget_bytes: int) -> PrefixStore:
    pool = backend.slot_pool
    return PageStore(backend, budget_bytes, pool) if pool else CopyStore(backend, budget_bytes)
