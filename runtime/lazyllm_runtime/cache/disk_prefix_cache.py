"""The prefix cache, with a second tier on disk.

A prefix is written when it is computed, not when it is evicted. The disk gets the same bytes either way, and this way
a prefix outlives a crash, and other processes find it at once.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.memory import Array, Indices, dtype_name
from lazyllm_runtime.bundle.manifest import RERANKER_ROLES
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefix_cache import FEWEST_TOKENS, PrefixCache
from lazyllm_runtime.cache.prefix_files import Block, PrefixFiles, file_bytes, tokens_within
from lazyllm_runtime.cache.prefixes import LayerwisePrefix, Prefix, PrefixStore, Snapshot
from lazyllm_runtime.version import __version__

_BLOCK_BYTES = 2**24
"""About the most in a file. One is read whole, to be checked, however little of it is needed."""
_BLOCK_TOKENS = 256


class _Part(NamedTuple):
    """A layer's keys or its values, or the hidden states: [heads, tokens, width]"""

    heads: int
    width: int
    dtype: str
    item_bytes: int

    @classmethod
    def of(cls, array: Array) -> "_Part":
        return cls(array.shape[0], array.shape[2], dtype_name(array), array.itemsize)

    @property
    def row_bytes(self) -> int:
        return self.heads * self.width * self.item_bytes


class DiskPrefixCache(PrefixCache):
    def __init__(self, store: PrefixStore, backend: Backend, folder: Path, budget_bytes: int) -> None:
        super().__init__(store)
        self._memory, manifest = backend.memory, backend.manifest
        self._states = _Part.of(self._memory.empty((1, 0, manifest.shape.hidden_size), manifest.dtype))
        self._keys_and_values = _cache_layout(backend)
        self.files = PrefixFiles(folder, budget_bytes, _identity(backend, self._keys_and_values))
        self.loaded_tokens = 0
        store.touch(self.files.read_ahead(self.budget_bytes))  # Or the first request would wait for both.

    def clear(self) -> None:
        super().clear()
        self.files.clear()

    def find(self, layers: int, token_ids: Indices) -> Iterator[Prefix | Snapshot]:
        """Each from the disk holds only until the next is taken."""
        in_memory = list(super().find(layers, token_ids))
        return chain(in_memory, self._from_disk(layers, token_ids, sum(map(len, in_memory))))

    def known_length(self, layers: int, token_ids: Indices) -> int:
        links = self.files.chain(layers, token_ids)
        return max(super().known_length(layers, token_ids), links[-1].tokens.stop if links else 0)

    def best_start(self, token_ids: Indices) -> tuple[int, int]:
        depths = range(self._shape.layers, 0, -1)
        return max(((layers, self.known_length(layers, token_ids)) for layers in depths), key=math.prod)

    def holds(self, layers: int, tokens: int) -> bool:
        return super().holds(layers, tokens) or file_bytes(tokens, self._row_bytes(layers)) <= self.files.budget_bytes

    def add(self, layers: int, token_ids: Indices, caches: Allocation) -> None:
        super().add(layers, token_ids, caches)
        links, row_bytes = self.files.chain(layers, token_ids), self._row_bytes(layers)
        room = self.files.budget_bytes - sum(file_bytes(each.stored_tokens, row_bytes) for each in links)
        new = range(links[-1].tokens.stop if links else 0, len(token_ids))
        blocks, count = dict[str, Block](), self._block_tokens(layers)
        if len(new) >= FEWEST_TOKENS and new.start >= caches.aux_cache.first_token and not self.files.is_behind:
            staging = self._memory.empty((count * row_bytes,), "uint8")
            # A prompt that is too long for the budget keeps its start.
            while tokens := new[: min(count, tokens_within(room, row_bytes))]:
                new, room = new[len(tokens) :], room - file_bytes(len(tokens), row_bytes)
                self._gather(staging, layers, tokens, caches)
                rows = self._memory.download(staging[: len(tokens) * row_bytes])
                name = self.files.name(layers, token_ids[: tokens.start + 1])
                blocks[name] = Block(token_ids[tokens.start : tokens.stop], rows)
        self.files.add(links, blocks)

    def _gather(self, staging: Array, layers: int, tokens: range, caches: Allocation) -> None:
        prefix = self._laid_out(staging, layers, len(tokens))
        for layer, (keys, values) in enumerate(prefix.pairs):
            keys[:], values[:] = caches.kv_cache.load(layer, tokens)
        if prefix.states is not None:
            prefix.states[:] = caches.aux_cache.states[tokens.start : tokens.stop]

    def _from_disk(self, layers: int, token_ids: Indices, start: int) -> Iterator[Prefix]:
        """The tokens from `start` on."""
        if not (links := [each for each in self.files.chain(layers, token_ids) if each.tokens.stop > start]):
            return
        size = self._block_tokens(layers) * self._row_bytes(layers)
        buffer, staging = np.empty(size, np.uint8), self._memory.empty((size,), "uint8")
        for link in links:
            block, wanted = self.files.read(link.name, buffer), token_ids[link.tokens.start : link.tokens.stop]
            # Another process may have put another continuation under that name.
            if block is None or not np.array_equal(block.token_ids[: len(wanted)], wanted):
                return
            prefix = self._laid_out(self._memory.upload(staging, block.rows), layers, len(block.token_ids))
            prefix = prefix.within(slice(max(0, start - link.tokens.start), len(wanted)))
            self.loaded_tokens += len(prefix)
            yield prefix

    def _laid_out(self, rows: Array, layers: int, tokens: int) -> LayerwisePrefix:
        """Views of bytes on the device."""
        views, start = [], 0
        for part in self._parts(layers):
            own, start = rows[start : start + tokens * part.row_bytes], start + tokens * part.row_bytes
            views.append(own.view(self._memory.empty((0,), part.dtype).dtype).reshape(part.heads, tokens, part.width))
        states = views.pop(0)[0] if layers < self._shape.layers else None
        return LayerwisePrefix(list(zip(views[::2], views[1::2], strict=True)), states)

    def _parts(self, layers: int) -> list[_Part]:
        """The states come first: their numbers are the widest, so every part is then aligned."""
        return [self._states] * (layers < self._shape.layers) + self._keys_and_values[: 2 * layers]

    def _row_bytes(self, layers: int) -> int:
        return sum(part.row_bytes for part in self._parts(layers))

    def _block_tokens(self, layers: int) -> int:
        return max(1, min(_BLOCK_TOKENS, _BLOCK_BYTES // self._row_bytes(layers)))


def _cache_layout(backend: Backend) -> list[_Part]:
    """Each layer's keys and values, as this back end stores them."""
    cache, layers = backend.new_kv_cache(), range(backend.manifest.shape.layers)
    cache.grow(layers, backend.cache_capacity(1))
    parts = [_Part.of(array) for layer in layers for array in cache.load(layer, range(1))]
    cache.release()
    return parts


def _identity(backend: Backend, layout: list[_Part]) -> bytes:
    """All that decides the rows. Calibrating or moving a bundle leaves it the same."""
    manifest = asdict(backend.manifest)
    files = sorted((role, file["size"], file["crc32"]) for role, file in manifest["files"].items())
    model = [each for each in files if each[0] not in RERANKER_ROLES], manifest["shape"], manifest["attention"]
    return json.dumps([__version__, type(backend).__name__, model, manifest["dtype"], layout]).encode()
