"""What the engine asks of a back end. A back end knows no sequence: every call names the caches that it works on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_runtime.backends.batch import ForwardBatch, QueryWindow, Segment, States, row_slices
from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.kv_cache import ArrayCache, KVCache
from lazyllm_runtime.backends.memory import Array, Indices, Memory, round_up, shaped
from lazyllm_runtime.backends.paged.slot_pool import SlotPool
from lazyllm_runtime.backends.pixels import normalised
from lazyllm_runtime.backends.state_pool import StatePool
from lazyllm_runtime.bundle.manifest import ENCODER, Manifest, importance_names, queries_name

Graph = Callable[..., None]
"""Takes its inputs and outputs by the names in docs/architecture.md, and writes the outputs in place."""


@dataclass(frozen=True)
class Tuning:
    """The defaults suit a CPU."""

    chunk_rows: int = 1024
    """The most rows in one call. It bounds activations, whatever the prompt's length."""
    mask_size: int = 2**21
    """The most rows x slots in the attention mask of a batch, or of revived tokens."""
    prefill_rows: int = 128
    """Between two decode passes, prefill does as much work as this many rows through the whole model."""
    row_cost: float = 0.15
    """The share of a decode step's time that one more row adds."""


GPU_TUNING = Tuning(chunk_rows=4096, mask_size=2**27, prefill_rows=4096, row_cost=0.05)


def working_rows(chunk_rows: int) -> int:
    """The height of `states`, which stored engines have fixed."""
    return 2 * round_up(chunk_rows, 128)


class Backend(ABC):
    """A subclass supplies the bundle's graphs, and runs layers on the rows that are in `_states`."""

    batches = False
    """Whether one call takes several sequences."""
    mixes_steps = False
    """Whether decode rows can share a call with a prefill's at no cost to either."""
    joins_head = False
    """Whether it has `run_to_logits`."""
    slot_pool: SlotPool | None = None
    """If its caches are paged. It then scores attention itself, with no graph."""

    def __init__(self, manifest: Manifest, memory: Memory, tuning: Tuning) -> None:
        """Call it once `_open` works."""
        shape, zeros = manifest.shape, memory.zeros
        self.manifest, self.memory, self.cache_rows = manifest, memory, CacheRows(manifest)
        self.tuning = replace(tuning, chunk_rows=(chunk := min(tuning.chunk_rows, shape.max_context)))
        self.head_rows = min(manifest.head_rows, chunk)
        importance = importance_names(manifest.attention)
        self._importance_names = [importance[kind] for kind in manifest.attention]
        scoring = () if self.slot_pool else importance.values()
        names = "embedding", "top_k", "merge", *scoring, *[ENCODER] * bool(manifest.vision)
        with memory.active():
            self._graphs = {name: self._open(name) for name in names}
            # Working buffers. Nothing in them outlasts a call, but CUDA graphs need addresses that do not change.
            self._states = zeros((working_rows(chunk), shape.hidden_size), manifest.dtype)
            self._queries = zeros((chunk, manifest.query_width), manifest.dtype)
            self._positions, self._aux_rows = zeros((chunk,), "float32"), zeros((chunk,), "int64")
            self._every_row = memory.array(np.arange(chunk))
            self.state_pool = StatePool(memory, manifest)

    def new_kv_cache(self) -> KVCache:
        return ArrayCache(self.memory, self.cache_rows)

    @property
    def cache_dtypes(self) -> tuple[str, ...]:
        return (self.manifest.dtype,)

    def hold_caches_as(self, dtype: str) -> None:  # noqa: B027 - most have no choice
        """One of `cache_dtypes`, while no cache is in use."""

    def cache_capacity(self, slots: int) -> int:
        return min(round_up(slots, PAGE_SLOTS), self.manifest.shape.max_context)

    def can_batch(self, segments: Sequence[Segment]) -> bool:
        return self.batches and sum(map(len, segments)) <= self.tuning.chunk_rows

    def embed(self, token_ids: Indices, positions: NDArray[np.float32], into: States) -> None:
        self.scatter(self._embed(token_ids, positions), into)

    def run_layers(self, layers: range, batch: ForwardBatch) -> Array:
        """Takes the states from the Aux Caches and puts them back. Returns the last layer's queries, in a buffer."""
        self._load(layers, batch)
        hidden = self._forward(layers, batch)
        for segment, rows in zip(batch.segments, batch.rows, strict=True):
            self.scatter(hidden[rows], segment.states)
        return self._queries_of(layers[-1], len(batch))

    def run_to_logits(self, layers: range, batch: ForwardBatch) -> tuple[Array, NDArray[np.float32]]:
        """The last layers and the head in one call: the queries, and logits [rows, vocab]. No state is put back."""
        raise NotImplementedError

    def encode_tile(self, pixels: NDArray[np.uint8]) -> Array:
        """[tokens, hidden]"""
        vision = self.manifest.vision
        assert vision
        features = self.memory.zeros((vision.tile_tokens, self.manifest.shape.hidden_size), self.manifest.dtype)
        self._graphs[ENCODER](pixels=self.memory.array(normalised(pixels, vision)), features=features)
        return features

    def logits(self, parts: Sequence[States]) -> NDArray[np.float32]:
        """[rows, vocab] For up to `head_rows` tokens that have passed the last layer."""
        for states, rows in zip(parts, row_slices(parts), strict=True):
            self.gather(states, self._states[rows])
        return self.head(sum(map(len, parts)), finished=False)

    def importance(self, layer: int, windows: Sequence[QueryWindow]) -> list[Array]:
        """For each, [heads, filled]: the mean of its rows' attention probabilities."""
        memory, found = self.memory, []
        for each in windows:
            key_positions = each.segment.metadata.key_positions
            found.append(memory.zeros((self.manifest.heads_of(layer).heads, len(key_positions)), "float32"))
            self._graphs[self._importance_names[layer]](
                queries=each.queries,
                positions=memory.array(each.positions),
                key_cache=each.segment.kv_cache.pair(layer)[0],
                key_positions=memory.array(key_positions),
                scores=found[-1],
            )
        return self._for_every_head(found)

    def top_k(self, scores: Array, slots: Indices, count: int) -> Array:
        """The indices into `slots`, rising, of the `count` best scores averaged over heads. Ties go to the lower."""
        candidates, chosen = self.memory.array(slots), self.memory.zeros((count,), "int64")
        self._graphs["top_k"](scores=scores, slots=candidates, places=candidates[:count], chosen=chosen)
        return chosen

    # The rest is for work that goes a layer at a time, on the first rows of `working_states`. `run_layers` may leave
    # the end of its last layer, the MLP, to the next call. States that have had it are called finished.

    def working_states(self, count: int) -> Array:
        """[count, hidden]"""
        return self._states[:count]

    def finish_layer(self, layer: int, positions: NDArray[np.float32]) -> None:  # noqa: B027 - optional
        pass

    def run_layer(self, layer: int, batch: ForwardBatch, finish: bool) -> tuple[Array, Array]:
        """From finished states, to (states, queries). Without `finish` it stops where `run_layers` would."""
        return self._forward(range(layer, layer + 1), batch), self._queries_of(layer, len(batch))

    def queries_for(self, layer: int, positions: NDArray[np.float32]) -> Array:
        """Those that the layer will have, from finished states. Few requests ask, so each graph opens on first use."""
        if (name := queries_name(layer)) not in self._graphs:
            self._graphs[name] = self._open(name)
        count, positions = len(positions), self.memory.upload(self._positions, positions)
        queries = self._queries_of(layer, count)
        self._graphs[name](states=self._states, rows=self._every_row[:count], positions=positions, queries=queries)
        return queries

    @abstractmethod
    def head(self, count: int, finished: bool) -> NDArray[np.float32]:
        """The logits [count, vocab]."""

    def gather(self, states: States, into: Array) -> None:
        rows, none, aux = self.memory.upload(self._aux_rows, states.rows), self._every_row[:0], states.buffer
        self._graphs["merge"](
            aux=aux, hidden=into[:0], dropped=none, dropped_rows=none, revived_rows=rows, aux_out=aux, revived=into
        )

    def scatter(self, hidden: Array, states: States) -> None:
        rows, every, aux = self.memory.upload(self._aux_rows, states.rows), self._every_row, states.buffer
        self._graphs["merge"](
            aux=aux,
            hidden=hidden,
            dropped=every[: len(rows)],
            dropped_rows=rows,
            revived_rows=every[:0],
            aux_out=aux,
            revived=hidden[:0],
        )

    @abstractmethod
    def _open(self, name: str) -> Graph: ...

    @abstractmethod
    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        """From the first rows of `_states`. Writes `_queries`, and returns the states [rows, hidden]."""

    def _for_every_head(self, scores: list[Array]) -> list[Array]:
        """A layer with fewer heads than another gets zeros for the rest, which change no ranking."""
        heads = self.manifest.shape.heads
        if not scores or len(scores[0]) == heads:
            return scores
        padded = [self.memory.zeros((heads, each.shape[1]), "float32") for each in scores]
        for room, each in zip(padded, scores, strict=True):
            room[: len(each)] = each
        return padded

    def _queries_of(self, layer: int, count: int) -> Array:
        heads, _, head_size = self.manifest.heads_of(layer)
        return shaped(self._queries, count, heads, head_size)

    def _load(self, layers: range, batch: ForwardBatch) -> None:
        """Into the first rows of `_states`."""
        if (token_ids := batch.ids_to_embed(layers)) is not None:
            self._embed(token_ids, batch.positions)
            return
        for segment in batch.segments:
            if segment.token_ids is not None and layers.start == 0:
                self.embed(segment.token_ids, segment.metadata.positions, segment.states)
        for segment, rows in zip(batch.segments, batch.rows, strict=True):
            self.gather(segment.states, self._states[rows])

    def _embed(self, token_ids: Indices, positions: NDArray[np.float32]) -> Array:
        hidden = self._states[: len(token_ids)]
        positions = self.memory.upload(self._positions, positions)
        self._graphs["embedding"](token_ids=self.memory.array(token_ids), positions=positions, hidden=hidden)
        return hidden
