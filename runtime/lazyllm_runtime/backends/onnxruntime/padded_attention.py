"""Replace a stored layer's attention, which takes one sequence, by ONNX Runtime's own for a batch of lanes.

Rows are flat everywhere else. Here they are padded to [lanes, rows], and the kernel skips the padding.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, parser

from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.onnxruntime.lanes import MOST_PADDED_ROWS
from lazyllm_runtime.backends.onnxruntime.nodes import branches, substitute
from lazyllm_runtime.backends.slot_index import visible_slots
from lazyllm_runtime.bundle.manifest import DTYPES, Manifest

# The bias input cannot be left empty at run time, so there are two kernels. The plain one takes a single lane.
_ATTENTION = """
context, key_cache_out, value_cache_out = If(plain_{window}) <
    then_branch = causal () => (causal_context, causal_keys, causal_values) {{
        causal_context, causal_keys, causal_values = com.microsoft.GroupQueryAttention
            <{settings}, local_window_size = {local_window}>
            (QUERY, KEY, VALUE, key_cache, value_cache, last_slots, most_slots, "", "", "", "", SINKS)
    }},
    else_branch = padded () => (flat_context, padded_keys, padded_values) {{
        padded_query = GatherND(QUERY, padded_rows)
        padded_key = GatherND(KEY, padded_rows)
        padded_value = GatherND(VALUE, padded_rows)
        padded_context, padded_keys, padded_values = com.microsoft.GroupQueryAttention <{settings}> (
            padded_query, padded_key, padded_value, key_cache, value_cache, last_slots, most_slots,
            "", "", "", bias_{window}, SINKS, "", "", "", "", row_counts
        )
        flat_context = GatherND(padded_context, flat_rows)
    }}
>"""


class PaddedAttention:
    def __init__(self, manifest: Manifest, mask_size: int) -> None:
        self._manifest, self._dtype, self._mask_size = manifest, DTYPES[manifest.dtype], mask_size
        self._windows = frozenset(kind.sliding_window for kind in manifest.attention)

    def replace_stored(self, layer: GraphProto, index: int) -> None:
        kind, (heads, kv_heads, _) = self._manifest.attention[index], self._manifest.heads_of(index)
        (stored,) = (node for node in layer.node if "key_cache_out" in node.output)
        query, key, value, *_, last = branches(stored)[0].node[-1].input
        settings = (
            f"num_heads = {heads}, kv_num_heads = {kv_heads}, "
            f"scale: float = {kind.scale}, softcap: float = {kind.softcap}"
        )
        window = kind.sliding_window
        node = parser.parse_node(_ATTENTION.format(settings=settings, window=window, local_window=window or -1))
        substitute([node], {"QUERY": query, "KEY": key, "VALUE": value, "SINKS": last if kind.sinks else ""})
        node.output[:] = stored.output
        stored.CopyFrom(node)

    def inputs(self) -> list[ValueInfoProto]:
        describe, element_type = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(self._dtype)
        return [
            describe("last_slots", TensorProto.INT32, [None]),
            describe("row_counts", TensorProto.INT32, [None]),
            describe("most_slots", TensorProto.INT32, [1]),
            describe("padded_rows", TensorProto.INT64, [None, None, 2]),
            describe("flat_rows", TensorProto.INT64, [1, None, 2]),
            *(describe(f"plain_{window}", TensorProto.BOOL, [1]) for window in self._windows),
            *(describe(f"bias_{window}", element_type, [None, 1, None, None]) for window in self._windows),
        ]

    def takes(self, segments: Sequence[Segment], lanes: Sequence[int]) -> bool:
        height, filled = max(map(len, segments)), max(len(segment.metadata.key_positions) for segment in segments)
        mask_size = (max(lanes) - min(lanes) + 1) * height * filled
        return (
            len(set(lanes)) == len(lanes)
            and height <= MOST_PADDED_ROWS
            and (height == 1 or mask_size <= self._mask_size)
        )

    def feeds(self, batch: ForwardBatch, lanes: Sequence[int]) -> dict[str, NDArray[np.generic]]:
        """`lanes` has each segment's, counted from the first that is bound. A lane with no segment stays as it is."""
        windows, dtype = self._windows, self._dtype
        span, height, first = max(lanes) + 1, max(map(len, batch.segments)), batch.segments[0].metadata
        if span == 1 and not any(map(first.needs_mask, windows)):
            filled = np.array([len(first.key_positions)], np.int32)
            return {**_plain_feeds(windows, dtype), "last_slots": filled - 1, "most_slots": filled}
        last_slots, row_counts = np.zeros((2, span), np.int32)
        padded_rows, flat_rows = np.zeros((span, height, 2), np.int64), np.empty((1, len(batch), 2), np.int64)
        for lane, segment, rows in zip(lanes, batch.segments, batch.rows, strict=True):
            last_slots[lane], row_counts[lane] = len(segment.metadata.key_positions) - 1, len(segment)
            padded_rows[lane, : len(segment), 1] = np.arange(rows.start, rows.stop)
            flat_rows[0, rows, 0], flat_rows[0, rows, 1] = lane, np.arange(len(segment))
        most_slots = last_slots.max(keepdims=True) + 1
        feeds = {
            "last_slots": last_slots,
            "row_counts": row_counts,
            "most_slots": most_slots,
            "padded_rows": padded_rows,
            "flat_rows": flat_rows,
        }
        for window in windows:
            plain = span == 1 and not first.needs_mask(window)
            bias = np.zeros((1, 1, 1, 1) if plain else (span, 1, height, most_slots[0]), dtype)
            for lane, segment in zip(lanes, batch.segments, strict=True):
                if not plain and (window or segment.metadata.masked):
                    hidden = ~visible_slots(segment.metadata.positions, segment.metadata.key_positions, window)
                    # Finite, because a whole block of keys can be hidden.
                    np.copyto(bias[lane, 0, : len(segment), : hidden.shape[1]], np.finfo(dtype).min / 2, where=hidden)
            feeds |= {f"plain_{window}": np.array([plain]), f"bias_{window}": bias}
        return feeds


@cache
def _plain_feeds(windows: frozenset[int], dtype: np.dtype[np.floating]) -> dict[str, NDArray[np.generic]]:
    """Always the same arrays, so that they stay bound. The plain kernel reads none but the flags."""
    no_rows = np.zeros((1, 1, 2), np.int64)
    feeds: dict[str, NDArray[np.generic]] = {
        "row_counts": np.ones(1, np.int32),
        "padded_rows": no_rows,
        "flat_rows": no_rows,
    }
    for window in windows:
        feeds |= {f"plain_{window}": np.array([True]), f"bias_{window}": np.zeros((1, 1, 1, 1), dtype)}
    return feeds
