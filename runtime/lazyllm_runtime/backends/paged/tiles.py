"""Decode attention where our kernels do not run, in what NumPy and torch share. It too takes a batch in one call."""

from collections.abc import Sequence

import numpy as np

from lazyllm_plugins.paging import PAGE_SLOTS, LayerSettings, Span, first_indices
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.backends.paged.decode import Attend, DecodeAttention
from lazyllm_runtime.backends.paged.slot_pool import SlotPool
from lazyllm_runtime.backends.paged.softmax import attention_probabilities
from lazyllm_runtime.backends.slot_index import HIDDEN, visible_slots

_TILE = 64


class TiledAttention(DecodeAttention):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def prepare(self, pool: SlotPool, spans: Sequence[Span], rows: int) -> Attend:
        return _Tiles(self._memory, pool, spans).attend

    def scores(self, pool: SlotPool, layer: LayerSettings, spans: Sequence[Span], queries: Array) -> list[Array]:
        tiles = _Tiles(self._memory, pool, spans)
        scores = tiles.mean_probabilities(layer, queries)
        starts = (_TILE * tiles.first_tiles).tolist()
        return [scores[:, start : start + len(span.key_positions)] for start, span in zip(starts, spans, strict=True)]


class _Tiles:
    """Each sequence's slots are cut into tiles of one size, so a short sequence is not padded to the longest.

    A tile's padding repeats a slot or a row of its own sequence.
    """

    def __init__(self, memory: Memory, pool: SlotPool, spans: Sequence[Span]) -> None:
        self._pool, self._xp, array = pool, memory.module, memory.array
        page_counts, counts, filled = np.array([[*map(len, span)] for span in spans]).T
        pages, positions, key_positions = (np.concatenate(parts) for parts in zip(*spans, strict=True))

        def places(span: Array, slots: Array) -> Array:
            own = pages.T[:, first_indices(page_counts)[span] + slots // PAGE_SLOTS]
            return array(own.astype(np.int64) * PAGE_SLOTS + slots % PAGE_SLOTS)

        tile_counts = -(-filled // _TILE)
        self.first_tiles, owner = first_indices(tile_counts), np.repeat(np.arange(len(spans)), tile_counts)
        slots = (np.arange(len(owner)) - self.first_tiles[owner])[:, None] * _TILE + np.arange(_TILE)
        is_filled = slots < filled[owner, None]
        slots *= is_filled
        self._owner, self._places = array(owner), places(owner[:, None], slots)
        """[tiles] and [layers, tiles, _TILE]"""
        self._key_positions = array(
            np.where(is_filled, key_positions[first_indices(filled)[owner, None] + slots], HIDDEN)
        )

        rows, is_row = _padded_runs(counts)
        self._rows, self._positions = array(rows[owner]), array(positions[rows[owner]])
        """[tiles, the most rows]"""
        self._row_shares = array((is_row / counts[:, None]).astype(np.float32)[owner])
        self._real_rows, (span_of_row, in_span) = array(np.flatnonzero(is_row)), is_row.nonzero()
        self._new_places = places(span_of_row, (filled - counts)[span_of_row] + in_span)
        self._span_tiles, self._is_tile = map(array, _padded_runs(tile_counts))

    def attend(
        self, column: int, layer: LayerSettings, queries: Array, keys: Array, values: Array, context: Array
    ) -> None:
        pool, new = self._pool.by_head(layer.kv_heads, layer.head_size), self._new_places[column]
        pool[:, 0][new], pool[:, 1][new] = keys, values
        weights = self._probabilities(column, layer, queries)
        tiles, kv_heads, rows, group, _ = weights.shape
        parts = weights.reshape(tiles, kv_heads, -1, _TILE) @ self._wide(pool[:, 1][self._places[column]]).swapaxes(
            1, 2
        )
        by_row = self._span_sums(parts).reshape(-1, kv_heads, rows, group, layer.head_size).swapaxes(1, 2)
        context[:] = by_row.reshape(-1, layer.heads, layer.head_size)[self._real_rows]

    def mean_probabilities(self, layer: LayerSettings, queries: Array) -> Array:
        """[heads, tiles x _TILE]"""
        means = (self._probabilities(0, layer, queries) * self._row_shares[:, None, :, None, None]).sum(2)
        return means.reshape(-1, layer.heads, _TILE).swapaxes(0, 1).reshape(layer.heads, -1)

    def _probabilities(self, column: int, layer: LayerSettings, queries: Array) -> Array:
        """[tiles, kv_heads, rows, group, _TILE]"""
        xp, (tiles, rows), kv_heads, head_size = self._xp, self._rows.shape, layer.kv_heads, layer.head_size
        keys = self._wide(self._pool.by_head(kv_heads, head_size)[:, 0][self._places[column]])
        by_group = self._wide(queries[self._rows]).reshape(tiles, rows, kv_heads, -1, head_size).swapaxes(1, 2)
        logits = layer.scale * (by_group.reshape(tiles, kv_heads, -1, head_size) @ keys.swapaxes(1, 2).mT)
        return attention_probabilities(
            xp,
            logits.reshape(tiles, kv_heads, rows, -1, _TILE),
            visible_slots(self._positions, self._key_positions[:, None], layer.sliding_window)[:, None, :, None],
            layer.softcap,
            None if layer.sinks is None else layer.sinks.reshape(kv_heads, 1, -1),
            lambda peaks: xp.amax(peaks[self._span_tiles], 1)[self._owner],
            lambda sums: self._span_sums(sums)[self._owner],
        )

    def _span_sums(self, by_tile: Array) -> Array:
        """Of an array with four axes. A product with a 0/1 matrix would spread one sequence's NaN to all."""
        return self._xp.where(self._is_tile[..., None, None, None], by_tile[self._span_tiles], 0).sum(1)

    def _wide(self, array: Array) -> Array:
        return self._xp.asarray(array, dtype=self._xp.float32)


def _padded_runs(lengths: Array) -> tuple[Array, Array]:
    """[runs, the longest] The indices of consecutive runs, each padded with its last; and which are not padding."""
    steps = np.arange(lengths.max())
    return first_indices(lengths)[:, None] + np.minimum(steps, lengths[:, None] - 1), steps < lengths[:, None]
