"""What the engine asks of a back end. A back end knows no sequence: every call names the caches that it works on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.batch import ForwardBatch, Segment, States, row_slices
from lazyllm_runtime.backends.memory import Array, Indices, Memory, round_up
from lazyllm_runtime.backends.streams import Streams, stream_segments
from lazyllm_runtime.bundle.manifest import ENCODER, Manifest, importance_names, queries_name
from lazyllm_runtime.cache.kv_cache import ArrayCache, KVCache
from lazyllm_runtime.cache.slot_index import AttentionMetadata
from lazyllm_runtime.vision.tiling import Pixels, normalised

Graph = Callable[..., None]
"""Takes its inputs and outputs by the names in docs/formats.md, and writes the outputs in place."""

ChooseSlots = Callable[[Array, Array], Indices]
"""(queries [rows, heads, head_size], keys [kv_heads, capacity, head_size]) -> earlier slots [kv_heads, kept]"""


@dataclass(frozen=True)
class Tuning:
    """The defaults suit a CPU."""

    chunk_rows: int = 1024
    """The most rows in one call. It bounds activations, whatever the prompt's length."""
    mask_size: int = 2**21
    """The most rows x slots in the attention mask of a batch, or of revived tokens."""
    prefill_rows: int = 128
    """Between two decode passes, prefill does as much work as this many rows through the whole model."""
    slot_block: int = 16
    """Caches grow by this many slots."""
    slot_bucket: int = 1
    """In decode, the cache's length is padded to a multiple of this, so that shapes repeat."""
    row_cost: float = 0.15
    """The share of a decode step's time that one more row adds."""


GPU_TUNING = Tuning(chunk_rows=4096, mask_size=2**27, prefill_rows=4096, slot_block=256, slot_bucket=256, row_cost=0.05)


def working_rows(chunk_rows: int) -> int:
    """The height of `states`, which stored engines have fixed."""
    return 2 * round_up(chunk_rows, 128)


class Backend(ABC):
    """A subclass supplies the bundle's graphs, and runs layers on the rows that are in `_states`."""

    batches = False
    """Whether one call takes several sequences."""
    joins_head = False
    """Whether it has `run_to_logits`."""

    def __init__(self, manifest: Manifest, memory: Memory, tuning: Tuning) -> None:
        """Call it once `_open` works."""
        shape, zeros = manifest.shape, memory.zeros
        self.manifest, self.memory = manifest, memory
        self.tuning = replace(tuning, chunk_rows=(chunk := min(tuning.chunk_rows, shape.max_context)))
        self.head_rows = min(manifest.head_rows, chunk)
        importance = importance_names(manifest.attention)
        self._importance_names = [importance[kind] for kind in manifest.attention]
        names = "embedding", "top_k", "merge", *importance.values(), *[ENCODER] * bool(manifest.vision)
        with memory.active():
            self._graphs = {name: self._open(name) for name in names}
            # Working buffers. Nothing in them outlasts a call, but CUDA graphs need addresses that do not change.
            self._states = zeros((working_rows(chunk), shape.hidden_size), manifest.dtype)
            self._queries = zeros((chunk, shape.heads, shape.head_size), manifest.dtype)
            self._positions, self._aux_rows = zeros((chunk,), "float32"), zeros((chunk,), "int64")
            self._every_row = memory.array(np.arange(chunk))

    def new_kv_cache(self) -> KVCache:
        return ArrayCache(self.memory, self.manifest)

    def cache_capacity(self, slots: int) -> int:
        return min(round_up(slots, self.tuning.slot_block), self.manifest.shape.max_context)

    def can_batch(self, segments: Sequence[Segment]) -> bool:
        return self.batches and sum(map(len, segments)) <= self.tuning.chunk_rows

    def embed(self, token_ids: Indices, positions: NDArray[np.float32], into: States) -> None:
        self._scatter(self._embed(token_ids, positions), into)

    def run_layers(self, layers: range, batch: ForwardBatch) -> Array:
        """Takes the states from the Aux Caches and puts them back. Returns the last layer's queries, in a buffer."""
        self._load(layers, batch)
        hidden = self._forward(layers, batch)
        for segment, rows in zip(batch.segments, batch.rows, strict=True):
            self._scatter(hidden[rows], segment.states)
        return self._queries[: len(batch)]

    def run_to_logits(self, layers: range, batch: ForwardBatch) -> tuple[Array, NDArray[np.float32]]:
        """The last layers and the head in one call: the queries, and logits [rows, vocab]. No state is put back."""
        raise NotImplementedError

    def run_block_sparse(self, layer: int, segment: Segment, choose: ChooseSlots) -> Array:
        """As `run_layers`, but the rows attend only to each other and to the chosen slots.

        Those are gathered into a spare cache, on which the layer runs as it always does.
        """
        count, metadata, layers = len(segment), segment.metadata, range(layer, layer + 1)
        self._gather(segment.states, self._states[:count])
        self._compute_queries(layer, metadata.positions)
        pair, spare = segment.kv_cache.pair(layer), ArrayCache(self.memory, self.manifest)
        slots = choose(self._queries[:count], pair[0][0])
        (kv_heads, kept), (_, _, capacity, head_size) = slots.shape, pair[0].shape
        spare.grow(layers, self.cache_capacity(kept + count))
        flat_slots = self.memory.array((slots + capacity * np.arange(kv_heads)[:, None]).ravel())
        for cache, gathered in zip(pair, spare.pair(layer), strict=True):
            gathered[0, :, :kept] = cache.reshape(-1, head_size)[flat_slots].reshape(kv_heads, kept, head_size)
        key_positions = np.append(np.zeros(kept, np.float32), metadata.positions)  # All lie in the past.
        sparse = AttentionMetadata(metadata.tokens, metadata.positions, kept, key_positions, masked=False)
        hidden = self._forward_after_queries(layer, ForwardBatch([Segment(segment.states, spare, sparse)]))
        for cache, gathered in zip(pair, spare.pair(layer), strict=True):
            cache[0, :, metadata.first_slot : metadata.first_slot + count] = gathered[0, :, kept : kept + count]
        self._scatter(hidden, segment.states)
        return self._queries[:count]

    def run_with_streams(
        self, layers: range, main: Segment, streams: Streams, tokens: int, count: int
    ) -> NDArray[np.float32]:
        """The top layers and the head, with `count` streams for each of the last `tokens` rows.

        Returns the logits of those rows, and then of each one's streams. No state is put back.
        """
        batch, first = ForwardBatch([main, *stream_segments(main, tokens, count)]), len(main)
        calls = [(batch, slice(None))]
        if not self.can_batch(batch.segments):
            calls = [(ForwardBatch([each]), rows) for each, rows in zip(batch.segments, batch.rows, strict=True)]
        self._gather(main.states, self._states[:first])
        self._finish_layer(layers.start - 1, main.metadata.positions)
        hidden = self.memory.zeros((len(batch), self.manifest.shape.hidden_size), "float32")
        hidden[:first] = self._states[:first]
        hidden[first:] = streams.adapted(0, streams.started(hidden[first - tokens : first], count))
        for place, layer in enumerate(layers, 1):
            for part, rows in calls:
                self._states[: len(part)] = hidden[rows]
                hidden[rows] = self._whole_layer(layer, part)
            hidden[first:] = streams.adapted(place, hidden[first:])
        predicting = hidden[first - tokens :]
        self._states[: len(predicting)] = predicting
        return self._logits_of(len(predicting), self._head_of_finished)

    def run_adapted(self, layers: range, segment: Segment, adapters: Adapters, rows: Indices) -> Array:
        """As `run_layers`, with an adapter for those `rows` before each. The states suit only this method."""
        batch, states, own = ForwardBatch([segment]), self._states[: len(segment)], self.memory.array(rows)
        self._gather(segment.states, states)
        wide = self.memory.zeros((len(rows), states.shape[1]), "float32")
        narrow = self.memory.zeros(tuple(wide.shape), self.manifest.dtype)
        for layer in layers:
            wide[:] = states[own]
            narrow[:] = adapters.adapted(layer, wide)
            states[own] = narrow
            states[:] = self._whole_layer(layer, batch)
        self._scatter(states, segment.states)
        return self._queries[: len(segment)]

    def encode_tile(self, pixels: Pixels) -> Array:
        """[tokens, hidden]"""
        vision = self.manifest.vision
        assert vision
        features = self.memory.zeros((vision.tile_tokens, self.manifest.shape.hidden_size), self.manifest.dtype)
        self._graphs[ENCODER](pixels=self.memory.array(normalised(pixels, vision)), features=features)
        return features

    def logits(self, parts: Sequence[States]) -> NDArray[np.float32]:
        """[rows, vocab] For up to `head_rows` tokens that have passed the last layer."""
        for states, rows in zip(parts, row_slices(parts), strict=True):
            self._gather(states, self._states[rows])
        return self._logits_of(sum(map(len, parts)), self._head)

    def importance(self, layer: int, segment: Segment, queries: Array, window: int) -> Array:
        """[heads, filled] The mean attention of the last `window` of `queries`, which are the segment's first rows."""
        metadata, memory = segment.metadata, self.memory
        scores = memory.zeros((self.manifest.shape.heads, len(metadata.key_positions)), "float32")
        self._graphs[self._importance_names[layer]](
            queries=queries,
            positions=memory.array(metadata.positions[: len(queries)][-window:]),
            key_cache=segment.kv_cache.pair(layer)[0],
            key_positions=memory.array(metadata.key_positions),
            scores=scores,
        )
        return scores

    def top_k(self, scores: Array, slots: Indices, count: int) -> Indices:
        """The indices into `slots`, rising, of the `count` best scores averaged over heads. Ties go to the lower."""
        candidates, chosen = self.memory.array(slots), self.memory.zeros((count,), "int64")
        self._graphs["top_k"](scores=scores, slots=candidates, places=candidates[:count], chosen=chosen)
        return self.memory.download(chosen)

    @abstractmethod
    def _open(self, name: str) -> Graph: ...

    @abstractmethod
    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        """From the first rows of `_states`. Writes `_queries`, and returns the states [rows, hidden]."""

    @abstractmethod
    def _head(self, count: int, logits: Array) -> None:
        """From the first rows of `_states`, into [count x vocab]."""

    def _load(self, layers: range, batch: ForwardBatch) -> None:
        """Into the first rows of `_states`."""
        if (token_ids := batch.ids_to_embed(layers)) is not None:
            self._embed(token_ids, batch.positions)
            return
        for segment, rows in zip(batch.segments, batch.rows, strict=True):
            self._gather(segment.states, self._states[rows])

    def _embed(self, token_ids: Indices, positions: NDArray[np.float32]) -> Array:
        hidden = self._states[: len(token_ids)]
        positions = self.memory.upload(self._positions, positions)
        self._graphs["embedding"](token_ids=self.memory.array(token_ids), positions=positions, hidden=hidden)
        return hidden

    def _compute_queries(self, layer: int, positions: NDArray[np.float32]) -> None:
        """Those that the layer is about to have. Only CritiPrefill needs them, so each graph opens on first use."""
        if (name := queries_name(layer)) not in self._graphs:
            self._graphs[name] = self._open(name)
        count, positions = len(positions), self.memory.upload(self._positions, positions)
        self._graphs[name](
            states=self._states, rows=self._every_row[:count], positions=positions, queries=self._queries[:count]
        )

    def _forward_after_queries(self, layer: int, batch: ForwardBatch) -> Array:
        return self._forward(range(layer, layer + 1), batch)

    # A back end may leave the end of a layer for later. These three work on states that have had it.

    def _finish_layer(self, layer: int, positions: NDArray[np.float32]) -> None:  # noqa: B027 - optional
        pass

    def _whole_layer(self, layer: int, batch: ForwardBatch) -> Array:
        return self._forward(range(layer, layer + 1), batch)

    def _head_of_finished(self, count: int, logits: Array) -> None:
        self._head(count, logits)

    def _logits_of(self, count: int, head: Callable[[int, Array], None]) -> NDArray[np.float32]:
        logits = self.memory.zeros((count * self.manifest.shape.vocab_size,), "float32")
        head(count, logits)
        return self.memory.download(logits).reshape(count, -1)

    def _gather(self, states: States, into: Array) -> None:
        rows, none, aux = self.memory.upload(self._aux_rows, states.rows), self._every_row[:0], states.aux_cache.states
        self._graphs["merge"](
            aux=aux, hidden=into[:0], dropped=none, dropped_rows=none, revived_rows=rows, aux_out=aux, revived=into
        )

    def _scatter(self, hidden: Array, states: States) -> None:
        rows, every, aux = self.memory.upload(self._aux_rows, states.rows), self._every_row, states.aux_cache.states
        self._graphs["merge"](
            aux=aux,
            hidden=hidden,
            dropped=every[: len(rows)],
            dropped_rows=rows,
            revived_rows=every[:0],
            aux_out=aux,
            revived=hidden[:0],
        )
