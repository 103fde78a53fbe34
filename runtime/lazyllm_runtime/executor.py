"""The KV caches, the Aux Cache and the working buffers, and the graph calls that move states among them."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Array, Backend
from lazyllm_runtime.bundle import Manifest, importance_names
from lazyllm_runtime.cache_index import HIDDEN, Batch, Indices

_NO_TOKENS = np.empty(0, np.int64)


def working_rows(chunk_rows: int) -> int:
    """Room for a chunk in flight, and one of revived states that starts on the 256-byte boundary TensorRT requires."""
    return 2 * _round_up(chunk_rows, 128)


class Executor:
    """Every buffer is allocated here, once.

    A token's state is in one of two places. The tokens that ran last are "in flight" in a working buffer, and pass from
    layer to layer there. All others wait in the Aux Cache, each in its own row, at whatever depth it has reached.
    """

    def __init__(self, backend: Backend, manifest: Manifest) -> None:
        self.shape = shape = manifest.shape
        self.chunk_rows = min(backend.chunk_rows, shape.max_context)
        self._backend, self._memory = backend, backend.memory
        self._embedding, self._head = backend.graph("embedding"), backend.graph("head")
        scorers = {kind: backend.graph(name) for kind, name in importance_names(manifest.attention).items()}
        self._importance = [scorers[kind] for kind in manifest.attention]
        self._top_k, self._merge = backend.graph("top_k"), backend.graph("merge")
        self._stretch = backend.stretch(shape.layers)

        zeros, dtype, capacity, chunk = self._memory.zeros, manifest.dtype, shape.max_context, self.chunk_rows
        cache_shape = (1, shape.kv_heads, capacity, shape.head_size)
        self._keys, self._values = ([zeros(cache_shape, dtype) for _ in range(shape.layers)] for _ in range(2))
        self._caches = list(zip(self._keys, self._values, strict=True))
        self._aux = zeros((capacity, shape.hidden_size), dtype)
        # Layers read one of the two and write the other.
        self._working = [zeros((working_rows(chunk), shape.hidden_size), dtype) for _ in range(2)]
        self._queries = zeros((chunk, shape.heads, shape.head_size), dtype)
        self._scores = zeros((shape.heads * capacity,), "float32")
        self._logits = zeros((shape.vocab_size,), "float32")
        self._positions, self._key_positions = zeros((chunk,), "float32"), zeros((capacity,), "float32")
        self._token_ids, self._rows, self._dropped, self._dropped_rows, self._revived_rows = (
            zeros((chunk,), "int64") for _ in range(5)
        )
        self._window_positions = zeros((chunk,), "float32")
        self._first_slot = zeros((1,), "int64")
        self._slots, self._chosen = zeros((capacity,), "int64"), zeros((capacity,), "int64")
        self._every_row = self._memory.upload(zeros((chunk,), "int64"), np.arange(chunk))

        self._side = 0
        self._in_flight = _NO_TOKENS
        self._last_batch: Batch

    def reset(self) -> None:
        """Forget the last request, which may have been interrupted."""
        self._in_flight = _NO_TOKENS

    def wipe_caches(self) -> None:
        """A mask hides a stale slot by giving it no weight, which does not hide NaN."""
        if self._backend.slot_bucket > 1:
            for cache in *self._keys, *self._values:
                cache[:] = 0

    def embed(self, token_ids: Indices, tokens: Indices) -> None:
        self._bring_in_flight(_NO_TOKENS)
        self._side = 0
        hidden = self._working[0][: len(tokens)]
        positions = self._memory.upload(self._positions, tokens.astype(np.float32))
        self._embedding(token_ids=self._memory.upload(self._token_ids, token_ids), positions=positions, hidden=hidden)
        self._in_flight = tokens

    def run_layers(self, layers: range, batch: Batch) -> None:
        upload, count = self._memory.upload, len(batch.tokens)
        key_positions, masked = batch.key_positions, batch.masked
        if count == 1 and self._backend.slot_bucket > 1:
            padded = min(_round_up(len(key_positions), self._backend.slot_bucket), self.shape.max_context)
            key_positions, masked = np.append(key_positions, np.full(padded - len(key_positions), HIDDEN)), True
        upload(self._rows, self._bring_in_flight(batch.tokens))
        upload(self._positions, batch.positions)
        upload(self._first_slot, np.array([batch.first_slot]))
        upload(self._key_positions, key_positions)

        shapes = self._side, count, len(key_positions), masked
        if count == 1:
            self._backend.run_single_row(layers, shapes, partial(self._call_layers, layers, *shapes))
        else:
            self._call_layers(layers, *shapes)
        self._side = (self._side + len(layers)) % 2
        self._in_flight = batch.tokens if layers.stop < self.shape.layers else _NO_TOKENS  # No layer needs them again.
        self._last_batch = batch

    def importance(self, layer: int, window: int) -> Array:
        """[heads, filled] The mean attention of the last `window` rows in `layer`, which has just run."""
        batch, heads = self._last_batch, self.shape.heads
        scores = self._scores[: heads * len(batch.key_positions)].reshape(heads, -1)
        self._importance[layer](
            queries=self._queries[: len(batch.tokens)],
            positions=self._memory.upload(self._window_positions, batch.positions[-window:]),
            key_cache=self._keys[layer],
            key_positions=self._key_positions[: len(batch.key_positions)],
            scores=scores,
        )
        return scores

    def attention(self, layer: int, window: int) -> NDArray[np.float32]:
        """`importance`, on the host."""
        return self._memory.download(self.importance(layer, window))

    def top_k(self, scores: Array, slots: Indices, count: int) -> Indices:
        """The indices into `slots`, rising, of the `count` best scores averaged over heads. Ties go to the lower."""
        candidates, chosen = self._memory.upload(self._slots, slots), self._chosen[:count]
        self._top_k(scores=scores, slots=candidates, places=candidates[:count], chosen=chosen)
        return self._memory.download(chosen)

    def logits(self) -> NDArray[np.float32]:
        """[vocab] From the last row that the last layer computed."""
        row = self._memory.upload(self._rows, np.array([len(self._last_batch.tokens) - 1]))
        self._head(states=self._working[self._side], rows=row, logits=self._logits)
        return self._memory.download(self._logits)

    def newest_states(self, count: int) -> NDArray[Any]:
        """[count, hidden] A copy of what the embedding or layer that ran last gave."""
        return self._memory.download(self._working[self._side][:count])

    def _call_layers(self, layers: range, side: int, count: int, filled: int, masked: bool) -> None:
        """Reads only buffers and these arguments, so that a back end may record and replay it."""
        self._stretch(
            layers,
            (self._working[side], self._working[1 - side]),
            self._rows[:count],
            self._every_row[:count],
            self._caches,
            positions=self._positions[:count],
            first_slot=self._first_slot,
            key_positions=self._key_positions[:filled],
            masked=np.array([masked]),
            queries=self._queries[:count],
        )

    def _bring_in_flight(self, tokens: Indices) -> Indices:
        """Park the other tokens in the Aux Cache, fetch those of `tokens` that wait there, and return their rows."""
        flying = self._in_flight
        if np.array_equal(tokens, flying):
            return np.arange(len(tokens))
        dropped = np.flatnonzero(~np.isin(flying, tokens))
        waiting = ~np.isin(tokens, flying)
        upload, working = self._memory.upload, self._working[self._side]
        first_revived = len(working) // 2
        self._merge(
            aux=self._aux,
            hidden=working[: len(flying)],
            dropped=upload(self._dropped, dropped),
            dropped_rows=upload(self._dropped_rows, flying[dropped]),
            revived_rows=upload(self._revived_rows, tokens[waiting]),
            aux_out=self._aux,
            revived=working[first_revived : first_revived + np.count_nonzero(waiting)],
        )
        return np.where(waiting, first_revived + np.cumsum(waiting) - 1, np.searchsorted(flying, tokens))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
