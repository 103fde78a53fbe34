"""Attention for the few rows that each of many sequences has in a decode step, with our CUDA kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from lazyllm_plugins.operations import Launch, Launcher
from lazyllm_plugins.paging import (
    TABLE_COUNT,
    LayerSettings,
    Span,
    Tables,
    Windows,
    attention_launches,
    decode_tables,
    part_floats,
)
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.backends.paged.slot_pool import SlotPool

Attend = Callable[[int, LayerSettings, Array, Array, Array, Array], None]
"""(the layer's place in the call, its settings, queries, keys, values, context), all [rows, its heads, head_size].

It stores the keys and values, and writes the context.
"""


class DecodeAttention(ABC):
    """Its operations are as many for any number of sequences."""

    is_replayable = False
    """Whether a CUDA graph of one call serves any other with as many rows. If so, rows past the spans' are padding."""

    @abstractmethod
    def prepare(self, pool: SlotPool, spans: Sequence[Span], rows: int) -> Attend:
        """Each span's rows go to its last slots. The result holds until the next is prepared."""

    @abstractmethod
    def scores(self, pool: SlotPool, layer: LayerSettings, spans: Sequence[Span], queries: Array) -> list[Array]:
        """For each span, float32 [heads, filled]: the mean of its rows' attention probabilities."""


class KernelAttention(DecodeAttention):
    is_replayable = True

    def __init__(self, memory: Memory, launcher: Launcher, spare_parts: int) -> None:
        """Long rows are split, into `spare_parts` more parts than there are rows, so that the whole GPU has work."""
        self._memory, self._launcher, self._spare_parts = memory, launcher, spare_parts
        self._addresses = memory.zeros((TABLE_COUNT,), "int64")
        """Of the pool and the tables. This is all that a CUDA graph points to, so those may move and grow."""
        self._tables: Array = None

    def prepare(self, pool: SlotPool, spans: Sequence[Span], rows: int) -> Attend:
        self._tables = self._upload(pool, decode_tables(spans, rows, rows + self._spare_parts), self._addresses)
        return partial(self._attend, spans[0].pages.shape[1], pool.width)

    def scores(self, pool: SlotPool, layer: LayerSettings, spans: Sequence[Span], queries: Array) -> list[Array]:
        memory, windows = self._memory, Windows(layer, spans)
        addresses = memory.empty((TABLE_COUNT,), "int64")
        _tables = self._upload(pool, windows.tables, addresses)
        logits, scores = (memory.empty((size,), "float32") for size in (windows.logit_floats, windows.score_floats))
        arrays = {"windows": memory.array(windows.table), "queries": queries, "logits": logits, "scores": scores}
        self._launch(partial(windows.launches, pool.width), tables=addresses, sinks=layer.sinks, **arrays)
        return [
            scores[start : start + layer.heads * len(span.key_positions)].reshape(layer.heads, -1)
            for start, span in zip(windows.first_scores.tolist(), spans, strict=True)
        ]

    def _attend(
        self,
        columns: int,
        width: int,
        column: int,
        layer: LayerSettings,
        queries: Array,
        keys: Array,
        values: Array,
        context: Array,
    ) -> None:
        parts = len(queries) + self._spare_parts
        # torch's allocator reuses this block in stream order, so freeing it before the kernels have run is safe.
        workspace = self._memory.empty((part_floats(layer, parts),), "float32")
        launches = partial(attention_launches, layer, column, columns, width, len(queries), parts)
        arrays = {"queries": queries, "keys": keys, "values": values, "context": context, "workspace": workspace}
        self._launch(launches, tables=self._addresses, sinks=layer.sinks, **arrays)

    def _upload(self, pool: SlotPool, tables: Tables, addresses: Array) -> Array:
        """The result must outlive the launches that read it."""
        memory = self._memory
        content = memory.array(tables.content)
        memory.upload(addresses, tables.addresses(memory.address(pool.slots), memory.address(content)))
        return content

    def _launch(self, launches: Callable[..., list[Launch]], **arrays: Array) -> None:
        at = {name: 0 if array is None else self._memory.address(array) for name, array in arrays.items()}
        for launch in launches(**at):
            self._launcher(launch, self._memory.stream_handle)
