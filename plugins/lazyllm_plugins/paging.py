"""The tables that the paged kernels read, as kernels/common.cuh lays them out, and those kernels' launches."""

from collections.abc import Sequence
from ctypes import c_float
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.operations import Launch, arguments, threads_for

PAGE_SLOTS = 16
TABLE_COUNT = 5
"""The addresses in `Tables`."""

_ROW = np.dtype(
    [*((name, "i4") for name in ("first_page", "first_key", "filled", "first_part", "parts")), ("position", "f4")]
)
_WINDOW = np.dtype([("first_row", "i4"), ("rows", "i4"), ("first_logit", "i8"), ("first_score", "i8")])
_PACK, _WARP, _THREADS = 8, 32, 128
_FEWEST_SLOTS_A_PART, _MOST_PARTS_A_ROW = 64, 128
"""Beyond these, joining the parts costs more than sharing out the keys gains."""
_ALIGNMENT = 64
"""In floats. TensorRT takes a window's scores only at a multiple of 256 bytes."""


class Span(NamedTuple):
    """Rows of one sequence, and the slots that they may see."""

    pages: NDArray[np.int32]
    """[pages, layers] Where each PAGE_SLOTS of those lie in the pool."""
    positions: NDArray[np.float32]
    """[rows]"""
    key_positions: NDArray[np.float32]
    """[filled]"""


class LayerSettings(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float = 0.0
    sliding_window: int = 0
    sinks: Any = None
    """None, or float32 [heads], where the pool is."""

    @property
    def heads_a_block(self) -> int:
        """As attention.cu has them. More would not fit in registers."""
        return 2 if self.head_size > _WARP * _PACK else min(4, 1 << (self.heads // self.kv_heads - 1).bit_length())

    @property
    def blocks_a_part(self) -> int:
        return self.kv_heads * -(-self.heads // self.kv_heads // self.heads_a_block)


class Tables(NamedTuple):
    """All but the pool, in one array, so that they reach the device in one copy."""

    content: NDArray[np.int32]
    starts: NDArray[np.int64]

    def addresses(self, pool: int, content: int) -> NDArray[np.int64]:
        """What a kernel is given, on the device too."""
        return np.append(pool, content + self.content.itemsize * self.starts)


def decode_tables(spans: Sequence[Span], rows: int, parts: int) -> Tables:
    """A span's rows have its last slots. The `parts`, at least one a row, are shared out by the rows' lengths.

    Rows past those of the spans are padding. They write and read only the first slot of page 0, which nobody owns.
    """
    table = np.zeros(rows, _ROW)
    real = _describe_rows(spans, table)
    counts = _lengths(spans, "positions")
    real["filled"] -= np.repeat(counts.cumsum(), counts) - 1 - np.arange(len(real))
    table["filled"][len(real) :] = 1
    lengths = table["filled"].astype(np.int64)
    fair_share = 1 + (parts - rows) * lengths // lengths.sum()
    table["parts"] = np.minimum(fair_share, -(-lengths // _FEWEST_SLOTS_A_PART)).clip(max=_MOST_PARTS_A_ROW)
    table["first_part"] = first_indices(table["parts"])
    row_of_part = np.full(parts, -1, np.int32)
    row_of_part[: table["parts"].sum()] = np.repeat(np.arange(rows), table["parts"])
    return _joined(table, row_of_part, spans)


def attention_launches(
    layer: LayerSettings, column: int, columns: int, width: int, rows: int, parts: int, **at: int
) -> list[Launch]:
    """The layer's pages are in `column` of the spans' `columns`. A slot has room for `width` keys.

    `at` has the addresses of the tables, queries, keys, values, sinks, context, and a workspace of `part_floats`.
    """
    used, packs = layer.kv_heads * layer.head_size, -(-layer.head_size // _PACK)
    lanes = min(_WARP, 1 << (packs - 1).bit_length())
    store = arguments([at["tables"], at["keys"], at["values"]], [column, columns, width, used])
    sizes = [column, columns, width, layer.heads, layer.kv_heads, layer.head_size, lanes]
    attend = arguments([at["tables"], at["queries"], at["workspace"]], sizes) + _logit_arguments(layer)
    join = arguments([at["tables"], at["workspace"], at["sinks"], at["context"]], [layer.head_size])
    return [
        Launch("store_keys", (rows, 1), threads_for(used // _PACK), store),
        Launch(f"attend_{layer.heads_a_block}_{-(-packs // lanes)}", (layer.blocks_a_part, parts), _THREADS, attend),
        Launch("join_parts", (rows, layer.heads), threads_for(layer.head_size), join),
    ]


def part_floats(layer: LayerSettings, parts: int) -> int:
    return parts * layer.heads * (layer.head_size + 2)


class Windows:
    """Spans of one layer, each of whose rows' attention probabilities are averaged."""

    def __init__(self, layer: LayerSettings, spans: Sequence[Span]) -> None:
        self._layer = layer
        counts, self._filled = _lengths(spans, "positions"), _lengths(spans, "key_positions")
        _describe_rows(spans, rows := np.zeros(counts.sum(), _ROW))
        self.tables = _joined(rows, np.zeros(0, np.int32), spans)
        logits, scores = layer.heads * counts * self._filled, -(-layer.heads * self._filled // _ALIGNMENT) * _ALIGNMENT
        self.logit_floats, self.score_floats = int(logits.sum()), int(scores.sum())
        self.first_scores = first_indices(scores)
        """Of each one's [heads, filled]."""
        table = np.zeros(len(spans), _WINDOW)
        table["first_row"], table["rows"] = first_indices(counts), counts
        table["first_logit"], table["first_score"] = first_indices(logits), self.first_scores
        self.table = table.view(np.int64)

    def launches(self, width: int, **at: int) -> list[Launch]:
        """`at` has the addresses of the tables, `table` as windows, the queries, sinks, logits and scores."""
        layer, count, longest = self._layer, len(self._filled), int(self._filled.max())
        blocks, shared = -(-longest // _THREADS), [at["tables"], at["windows"]]
        logits = arguments([*shared, at["queries"], at["logits"]], [blocks, width, layer.heads, layer.head_size])
        softmax = arguments([*shared, at["logits"], at["sinks"], at["scores"]], [])
        return [
            Launch("attention_logits", (count * blocks, layer.kv_heads), _THREADS, logits + _logit_arguments(layer)),
            Launch("mean_softmax", (count, layer.heads), threads_for(longest), softmax),
        ]


def first_indices(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Where each of several runs starts, once they are joined."""
    starts: NDArray[np.int64] = lengths.cumsum(dtype=np.int64) - lengths
    return starts


def _lengths(spans: Sequence[Span], field: str) -> NDArray[np.int64]:
    return np.array([len(getattr(span, field)) for span in spans])


def _describe_rows(spans: Sequence[Span], table: NDArray[Any]) -> NDArray[Any]:
    """In the first rows of `table`, which it returns. The first page and key position are the padding's."""
    counts, filled = _lengths(spans, "positions"), _lengths(spans, "key_positions")
    real = table[: counts.sum()]
    real["first_page"] = np.repeat(1 + first_indices(_lengths(spans, "pages")), counts)
    real["first_key"], real["filled"] = np.repeat(1 + first_indices(filled), counts), np.repeat(filled, counts)
    real["position"] = np.concatenate([span.positions for span in spans])
    return real


def _joined(rows: NDArray[Any], row_of_part: NDArray[np.int32], spans: Sequence[Span]) -> Tables:
    pages = np.concatenate([np.zeros_like(spans[0].pages[:1]), *(span.pages for span in spans)])
    key_positions = np.concatenate([np.zeros(1, np.float32), *(span.key_positions for span in spans)], dtype=np.float32)
    tables = [each.ravel().view(np.int32) for each in (rows, row_of_part, pages, key_positions)]
    return Tables(np.concatenate(tables), first_indices(np.array([len(each) for each in tables])))


def _logit_arguments(layer: LayerSettings) -> list[Any]:
    return [*map(c_float, (layer.scale, layer.softcap, layer.sliding_window))]
