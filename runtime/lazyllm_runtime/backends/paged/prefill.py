"""Attention for many rows of one sequence, on a copy of its keys and values."""

import numpy as np

from lazyllm_plugins.paging import LayerSettings
from lazyllm_runtime.backends.batch import Segment
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.backends.paged.softmax import attention_probabilities
from lazyllm_runtime.backends.slot_index import AttentionMetadata, visible_slots


class PrefillAttention:
    """In NumPy. The subclass for torch has fused kernels."""

    def __init__(self, memory: Memory, mask_size: int) -> None:
        """`mask_size` bounds heads x rows x slots, wherever those are all computed."""
        self._memory, self._mask_size = memory, mask_size

    def __call__(
        self,
        index: int,
        layer: LayerSettings,
        segment: Segment,
        queries: Array,
        keys: Array,
        values: Array,
        context: Array,
    ) -> None:
        """All four are [rows, their heads, head_size]. It stores the keys and values, and writes the context."""
        metadata, cache = segment.metadata, segment.kv_cache
        queries, keys, values, context = (each.swapaxes(0, 1) for each in (queries, keys, values, context))
        cache.store(index, metadata.first_slot, keys, values)
        first = min(_first_in_reach(metadata, 0, layer.sliding_window), metadata.first_slot)
        if first < metadata.first_slot:
            keys, values = cache.load(index, range(first, len(metadata.key_positions)))
        if self._has_causal_kernel(layer) and _is_plain_causal(metadata, first, layer.sliding_window):
            context[:] = self._causal(layer, queries, keys, values)
            return
        positions, key_positions = map(self._memory.array, (metadata.positions, metadata.key_positions[first:]))
        step = max(1, self._mask_size // (layer.heads * len(key_positions)))
        for start in range(0, len(segment), step):
            rows, stop = slice(start, start + step), metadata.first_slot + start + step
            slots = slice(_first_in_reach(metadata, start, layer.sliding_window) - first, stop - first)
            visible = visible_slots(positions[rows], key_positions[slots], layer.sliding_window)
            context[:, rows] = self._masked(layer, queries[:, rows], keys[:, slots], values[:, slots], visible)

    def _has_causal_kernel(self, layer: LayerSettings) -> bool:
        return False

    def _causal(self, layer: LayerSettings, queries: Array, keys: Array, values: Array) -> Array:
        raise NotImplementedError

    def _masked(self, layer: LayerSettings, queries: Array, keys: Array, values: Array, visible: Array) -> Array:
        """queries [heads, rows, head_size], keys and values [kv_heads, slots, head_size], visible [rows, slots]"""
        grouped = queries.astype(np.float32).reshape(layer.kv_heads, -1, *queries.shape[1:])
        logits = layer.scale * (grouped @ keys.astype(np.float32)[:, None].mT)
        sinks = None if layer.sinks is None else layer.sinks.reshape(layer.kv_heads, -1, 1)
        weights = attention_probabilities(np, logits, visible, layer.softcap, sinks)
        return (weights @ values.astype(np.float32)[:, None]).reshape(queries.shape)


def _first_in_reach(metadata: AttentionMetadata, row: int, sliding_window: int) -> int:
    """Neither that row nor a later one sees an earlier slot."""
    return int((metadata.key_positions > metadata.positions[row] - sliding_window).argmax()) if sliding_window else 0


def _is_plain_causal(metadata: AttentionMetadata, first: int, sliding_window: int) -> bool:
    """Whether each row sees exactly the slots from `first` up to its own."""
    within_reach = not sliding_window or metadata.positions[-1] - metadata.key_positions[first:].min() < sliding_window
    return bool(within_reach) and not metadata.masked
