"""What the back ends with paged attention share. A subclass runs the dense arithmetic on either side of it."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.paging import PAGE_SLOTS, LayerSettings, Span
from lazyllm_runtime.backends.base import Backend, Tuning
from lazyllm_runtime.backends.batch import ForwardBatch, QueryWindow, Segment
from lazyllm_runtime.backends.memory import Array, Memory, round_up
from lazyllm_runtime.backends.paged.cache import PagedCache
from lazyllm_runtime.backends.paged.decode import DecodeAttention
from lazyllm_runtime.backends.paged.prefill import PrefillAttention
from lazyllm_runtime.backends.paged.recurrence import BatchRecurrence
from lazyllm_runtime.backends.paged.slot_pool import SlotPool
from lazyllm_runtime.bundle.manifest import Manifest

AttendInLayer = Callable[[int, Array, Array, Array, Array], None]
"""(layer, queries, keys, values, context), all contiguous [rows, their heads, head_size]."""

ROW_BUCKETS = 1, 8, 16, 32, 64, 128, 256
"""A decode call is padded to one of these, so that its shapes repeat. Past the last, launches no longer cost most."""
_MOST_DECODE_ROWS = 64
"""Of one sequence. The decode kernel reads the keys again for each row, so more go the way of a prefill."""


class Call(NamedTuple):
    """All that a CUDA graph of it fixes. Its inputs and results are in the first rows of the working buffers."""

    layers: range
    rows: int
    embeds: bool
    with_head: bool
    is_padded: bool
    """To one of a few sizes, so that it is worth preparing for."""


class PagedBackend(Backend):
    batches = joins_head = True
    slot_pool: SlotPool
    replays: Callable[[Hashable, Callable[[], None]], None] | None = None
    """(key, run). It calls `run`, or repeats what `run` did for the same key."""

    def __init__(
        self, manifest: Manifest, memory: Memory, tuning: Tuning, decode: DecodeAttention, prefill: PrefillAttention
    ) -> None:
        shape, self.decode_attention, self._prefill = manifest.shape, decode, prefill
        with memory.active():
            self.slot_pool = SlotPool(memory, shape.kv_heads * shape.head_size, manifest.dtype)
            super().__init__(manifest, memory, tuning)
            self._token_ids = memory.zeros((self.tuning.chunk_rows,), "int64")
            self._logits = memory.zeros((self.head_rows * shape.vocab_size,), "float32")
            self._settings = [self._settings_of(layer) for layer in range(shape.layers)]

    def new_kv_cache(self) -> PagedCache:
        return PagedCache(self.memory, self.slot_pool, self.manifest)

    def cache_capacity(self, slots: int) -> int:
        return round_up(slots, PAGE_SLOTS)

    def can_batch(self, segments: Sequence[Segment]) -> bool:
        return super().can_batch(segments) and len(set(map(_is_decode, segments))) == 1

    def run_to_logits(self, layers: range, batch: ForwardBatch) -> tuple[Array, NDArray[np.float32]]:
        self._load(layers, batch)
        self._run(layers, batch, with_head=True)
        return self._queries_of(layers[-1], len(batch)), self._download_logits(len(batch))

    def head(self, count: int, finished: bool) -> NDArray[np.float32]:
        self._run_head(count)
        return self._download_logits(count)

    def importance(self, layer: int, windows: Sequence[QueryWindow]) -> list[Array]:
        spans = [_span(each.segment, range(layer, layer + 1))._replace(positions=each.positions) for each in windows]
        queries = self.memory.module.concatenate([each.queries[-each.window :] for each in windows])
        return self._for_every_head(self.decode_attention.scores(self.slot_pool, self._settings[layer], spans, queries))

    @abstractmethod
    def _compute(self, call: Call, attend: AttendInLayer, recur: BatchRecurrence | None) -> None:
        """From `_token_ids` or `_states`, and `_positions`; to `_queries`, and `_logits` or `_states`."""

    @abstractmethod
    def _run_head(self, count: int) -> None:
        """From `_states` to `_logits`."""

    def _load(self, layers: range, batch: ForwardBatch) -> None:
        if batch.ids_to_embed(layers) is None:  # Otherwise the embedding is part of the call.
            super()._load(layers, batch)

    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        self._run(layers, batch, with_head=False)
        return self._states[: len(batch)]

    def _run(self, layers: range, batch: ForwardBatch, with_head: bool) -> None:
        rows, token_ids, is_decode = len(batch), batch.ids_to_embed(layers), _is_decode(batch.segments[0])
        recurs = len(self.manifest.attending(layers)) < len(layers)  # Then its operations depend on the batch.
        if is_padded := is_decode and self.decode_attention.is_replayable and rows <= ROW_BUCKETS[-1] and not recurs:
            room = self.head_rows if with_head else len(self._positions)
            rows = min(room, next(bucket for bucket in ROW_BUCKETS if bucket >= rows))
        for buffer, values in (self._positions, batch.positions), (self._token_ids, token_ids):
            if values is not None:
                self.memory.upload(buffer, np.concatenate([values, np.zeros(rows - len(values), values.dtype)]))
        if is_decode:
            spans = [_span(segment, layers) for segment in batch.segments]
            attend = self.decode_attention.prepare(self.slot_pool, spans, rows)
        else:
            attend = partial(_attend_by_segment, self._prefill, batch, layers)
        call = Call(layers, rows, token_ids is not None, with_head, is_padded)
        run = partial(
            self._compute,
            call,
            lambda layer, *arrays: attend(layer - layers.start, self._settings[layer], *arrays),
            BatchRecurrence(self.memory, self.manifest, self.state_pool, batch) if recurs else None,
        )
        if is_padded and self.replays:
            self.replays(call, run)
        else:
            run()

    def _settings_of(self, layer: int) -> LayerSettings:
        kind = self.manifest.attention[layer]
        sinks = self.memory.array(np.array(kind.sinks, np.float32)) if kind.sinks else None
        return LayerSettings(*self.manifest.heads_of(layer), kind.scale, kind.softcap, kind.sliding_window, sinks)

    def _download_logits(self, count: int) -> NDArray[np.float32]:
        return self.memory.download(self._logits[: count * self.manifest.shape.vocab_size]).reshape(count, -1)


def _is_decode(segment: Segment) -> bool:
    return segment.decoding and len(segment) <= _MOST_DECODE_ROWS


def _span(segment: Segment, layers: range) -> Span:
    cache, metadata = segment.kv_cache, segment.metadata
    assert isinstance(cache, PagedCache)
    return Span(cache.pages(layers, len(metadata.key_positions)), metadata.positions, metadata.key_positions)


def _attend_by_segment(
    prefill: PrefillAttention, batch: ForwardBatch, layers: range, place: int, layer: LayerSettings, *arrays: Array
) -> None:
    for segment, rows in zip(batch.segments, batch.rows, strict=True):
        prefill(layers[place], layer, segment, *(array[rows] for array in arrays))
