"""The KV caches, the Aux Cache and the working buffers, and the graph calls that move states among them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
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
        self._backend, self.memory = backend, backend.memory
        self._embedding, self._head = backend.graph("embedding"), backend.graph("head")
        scorers = {kind: backend.graph(name) for kind, name in importance_names(manifest.attention).items()}
        self._importance = [scorers[kind] for kind in manifest.attention]
        self._top_k, self._merge = backend.graph("top_k"), backend.graph("merge")
        self._stretch, self._ask = backend.stretch(shape.layers), backend.queries()
        self.sliding_windows = [kind.sliding_window for kind in manifest.attention]
        self._between_layers: Callable[[], None] = _go_on
        self._dtype, self._head_rows = manifest.dtype, min(manifest.head_rows, self.chunk_rows)

        zeros, dtype, capacity, chunk = self.memory.zeros, manifest.dtype, shape.max_context, self.chunk_rows
        cache_shape = (1, shape.kv_heads, capacity, shape.head_size)
        self._keys, self._values = ([zeros(cache_shape, dtype) for _ in range(shape.layers)] for _ in range(2))
        self._caches = dict(enumerate(zip(self._keys, self._values, strict=True)))
        self._aux = zeros((capacity, shape.hidden_size), dtype)
        # Layers read one of the two and write the other.
        self._working = [zeros((working_rows(chunk), shape.hidden_size), dtype) for _ in range(2)]
        self._queries = zeros((chunk, shape.heads, shape.head_size), dtype)
        self._scores = zeros((shape.heads * capacity,), "float32")
        self._logits = zeros((self._head_rows * shape.vocab_size,), "float32")
        self._positions, self._key_positions = zeros((chunk,), "float32"), zeros((capacity,), "float32")
        self._token_ids, self._rows, self._dropped, self._dropped_rows, self._revived_rows = (
            zeros((chunk,), "int64") for _ in range(5)
        )
        self._window_positions = zeros((chunk,), "float32")
        self._first_slot = zeros((1,), "int64")
        self._slots, self._chosen = zeros((capacity,), "int64"), zeros((capacity,), "int64")
        self._every_row = self.memory.upload(zeros((chunk,), "int64"), np.arange(chunk))

        self._side = 0
        self._in_flight = _NO_TOKENS
        self._last_batch: Batch

    def reset(self) -> None:
        """Forget the last request, which may have been interrupted."""
        self._in_flight = _NO_TOKENS

    @contextmanager
    def checking(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` is called between layers. It may raise, which abandons the request."""
        self._between_layers = check
        try:
            yield
        finally:
            self._between_layers = _go_on

    def release(self) -> None:
        """Let go of the buffers and the back end, though an unfinished stream may still point here."""
        for name in vars(self).keys() - {"shape"}:
            vars(self).pop(name, None)

    def wipe_caches(self) -> None:
        """A mask hides a stale slot by giving it no weight, which does not hide NaN."""
        if self._backend.slot_bucket > 1:
            for cache in *self._keys, *self._values:
                cache[:] = 0

    def embed(self, token_ids: Indices, tokens: Indices, positions: NDArray[np.float32]) -> None:
        self._bring_in_flight(_NO_TOKENS)
        self._side = 0
        hidden = self._working[0][: len(tokens)]
        positions = self.memory.upload(self._positions, positions)
        self._embedding(token_ids=self.memory.upload(self._token_ids, token_ids), positions=positions, hidden=hidden)
        self._in_flight = tokens

    def run_layers(self, layers: range, batch: Batch) -> None:
        upload, count = self.memory.upload, len(batch.tokens)
        key_positions, masked = batch.key_positions, batch.masked
        if len(key_positions) > batch.positions[-1] + 1:  # Tokens share positions, and a kernel's window counts slots.
            masked = masked or any(self.sliding_windows)
        if count == 1 and self._backend.slot_bucket > 1:
            padded = min(_round_up(len(key_positions), self._backend.slot_bucket), self.shape.max_context)
            key_positions, masked = np.append(key_positions, np.full(padded - len(key_positions), HIDDEN)), True
        self._load(batch)
        upload(self._first_slot, np.array([batch.first_slot]))
        upload(self._key_positions, key_positions)

        shapes = self._side, count, len(key_positions), masked
        if count == 1:
            self._backend.run_single_row(layers, shapes, partial(self._call_layers, layers, self._caches, *shapes))
        else:
            self._call_layers(layers, self._caches, *shapes)
        self._passed(layers, batch)

    def run_on_chosen_slots(self, layer: int, batch: Batch, choose: Callable[[Array, Array], Indices]) -> None:
        """The rows attend to each other, and to the [kv_heads, kept] earlier slots that `choose(queries, keys)` gives.

        Those are gathered into a spare cache, on which the layer runs as it always does.
        """
        upload, count, shape = self.memory.upload, len(batch.tokens), self.shape
        self._load(batch)
        queries, positions = self._queries[:count], self._positions[:count]
        self._ask(
            layer,
            self._sides(self._side),
            self._rows[:count],
            self._every_row[:count],
            positions=positions,
            queries=queries,
        )
        slots = choose(queries, self._keys[layer][0])
        kept, spare, flat_slots = slots.shape[1], *self._spare
        flat_slots = upload(flat_slots, (slots + shape.max_context * np.arange(shape.kv_heads)[:, None]).ravel())
        for cache, gathered in zip(self._caches[layer], spare, strict=True):
            gathered[0, :, :kept] = cache.reshape(-1, shape.head_size)[flat_slots].reshape(shape.kv_heads, kept, -1)
        upload(self._first_slot, np.array([kept]))
        upload(self._key_positions, np.append(np.zeros(kept, np.float32), batch.positions))  # All lie in the past.
        self._call_layers(range(layer, layer + 1), {layer: spare}, self._side, count, kept + count, False, asked=True)
        for cache, gathered in zip(self._caches[layer], spare, strict=True):
            cache[0, :, batch.first_slot : batch.first_slot + count] = gathered[0, :, kept : kept + count]
        self._passed(range(layer, layer + 1), batch)

    def importance(self, layer: int, window: int) -> Array:
        """[heads, filled] The mean attention of the last `window` rows in `layer`, which has just run."""
        batch, heads = self._last_batch, self.shape.heads
        scores = self._scores[: heads * len(batch.key_positions)].reshape(heads, -1)
        self._importance[layer](
            queries=self._queries[: len(batch.tokens)],
            positions=self.memory.upload(self._window_positions, batch.positions[-window:]),
            key_cache=self._keys[layer],
            key_positions=self._key_positions[: len(batch.key_positions)],
            scores=scores,
        )
        return scores

    def attention(self, layer: int, window: int) -> NDArray[np.float32]:
        """`importance`, on the host."""
        return self.memory.download(self.importance(layer, window))

    def top_k(self, scores: Array, slots: Indices, count: int) -> Indices:
        """The indices into `slots`, rising, of the `count` best scores averaged over heads. Ties go to the lower."""
        candidates, chosen = self.memory.upload(self._slots, slots), self._chosen[:count]
        self._top_k(scores=scores, slots=candidates, places=candidates[:count], chosen=chosen)
        return self.memory.download(chosen)

    def logits(self) -> NDArray[np.float32]:
        """[vocab] From the last row that the last layer computed."""
        logits: NDArray[np.float32] = self._logits_of(np.array([len(self._last_batch.tokens) - 1]))[0]
        return logits

    def log_probabilities(self, next_ids: Indices) -> list[float]:
        """Of the token after each of the first rows that the last layer computed. Instead of `logits`, not as well."""
        found: list[float] = []
        for start in range(0, len(next_ids), self._head_rows):
            wanted = next_ids[start : start + self._head_rows]
            logits = self._logits_of(start + np.arange(len(wanted)))
            logits -= logits.max(1, keepdims=True)
            found += (logits[np.arange(len(wanted)), wanted] - np.log(np.exp(logits).sum(1))).tolist()
        return found

    def save_caches(self, layers: range, slots: range, saved: Array = None) -> Array:
        """[layers, 2, kv_heads, slots, head_size] A copy of keys and values on the device, in `saved` if given."""
        if saved is None:
            shape = len(layers), 2, self.shape.kv_heads, len(slots), self.shape.head_size
            saved = self.memory.zeros(shape, self._dtype)
        for layer, pair in zip(layers, saved, strict=True):
            pair[0], pair[1] = (cache[0, :, slots.start : slots.stop] for cache in self._caches[layer])
        return saved

    def restore_caches(self, layers: range, first_slot: int, saved: Array) -> None:
        for layer, pair in zip(layers, saved, strict=True):
            for cache, part in zip(self._caches[layer], pair, strict=True):
                cache[0, :, first_slot : first_slot + part.shape[1]] = part

    def save_states(self, tokens: range, saved: Array = None) -> Array:
        """[tokens, hidden] Likewise."""
        self._bring_in_flight(_NO_TOKENS)
        self._in_flight = _NO_TOKENS
        if saved is None:
            saved = self.memory.zeros((len(tokens), self.shape.hidden_size), self._dtype)
        saved[:] = self._aux[tokens.start : tokens.stop]
        return saved

    def restore_states(self, first_token: int, saved: Array) -> None:
        self._aux[first_token : first_token + len(saved)] = saved

    def newest_states(self, count: int) -> NDArray[Any]:
        """[count, hidden] A copy of what the embedding or layer that ran last gave."""
        return self.memory.download(self._working[self._side][:count])

    @cached_property
    def _spare(self) -> tuple[tuple[Array, Array], Array]:
        """One more pair of caches, and room for the slots to gather into it."""
        zeros, shape = self.memory.zeros, tuple(self._keys[0].shape)
        return (zeros(shape, self._dtype), zeros(shape, self._dtype)), zeros((shape[1] * shape[2],), "int64")

    def _logits_of(self, rows: Indices) -> NDArray[np.float32]:
        logits = self._logits[: len(rows) * self.shape.vocab_size]
        self._head(states=self._working[self._side], rows=self.memory.upload(self._rows, rows), logits=logits)
        return self.memory.download(logits).reshape(len(rows), -1)

    def _load(self, batch: Batch) -> None:
        self.memory.upload(self._rows, self._bring_in_flight(batch.tokens))
        self.memory.upload(self._positions, batch.positions)

    def _passed(self, layers: range, batch: Batch) -> None:
        self._side = (self._side + len(layers)) % 2
        self._in_flight = batch.tokens if layers.stop < self.shape.layers else _NO_TOKENS  # No layer needs them again.
        self._last_batch = batch

    def _sides(self, side: int) -> tuple[Array, Array]:
        return self._working[side], self._working[1 - side]

    def _call_layers(
        self,
        layers: range,
        caches: Mapping[int, tuple[Array, Array]],
        side: int,
        count: int,
        filled: int,
        masked: bool,
        asked: bool = False,
    ) -> None:
        """Reads only buffers and these arguments, so that a back end may record and replay it."""
        self._stretch(
            layers,
            self._sides(side),
            self._rows[:count],
            self._every_row[:count],
            caches,
            self._between_layers if count > 1 else _go_on,  # A recording must not be broken off.
            asked,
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
        upload, working = self.memory.upload, self._working[self._side]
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


def _go_on() -> None:
    pass


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
