"""Write and read the rows of cpu/cache_rows.h. Their words are held in float32 arrays, which are only ever copied."""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

NARROW_DTYPES = "float16", "int8"

Floats = NDArray[np.float32]


def row_words(head_size: int, dtype: str) -> int:
    return {"float32": head_size, "float16": head_size // 2, "int8": head_size // 4 + -(-head_size // 32) + 1}[dtype]


class RowCodec:
    def __init__(self, library: Path, head_size: int, dtype: str) -> None:
        """The library is the one built for that head size."""
        self._library, self._head_size, self.words = ctypes.CDLL(str(library)), head_size, row_words(head_size, dtype)
        count, address, number = ctypes.c_int64, ctypes.c_void_p, ctypes.c_float
        self._library.write_rows.argtypes = self._library.read_rows.argtypes = [count, address, count, address]
        self._library.importance.argtypes = [*[address] * 5, number, number, address, address]

    def narrowed(self, heads: Floats) -> Floats:
        heads, rows = _rows_of(heads, self._head_size), np.empty((*heads.shape[:-1], self.words), np.float32)
        self._library.write_rows(self.words, heads.ctypes.data, math.prod(heads.shape[:-1]), rows.ctypes.data)
        return rows

    def widened(self, rows: Floats) -> Floats:
        rows, heads = _rows_of(rows, self.words), np.empty((*rows.shape[:-1], self._head_size), np.float32)
        self._library.read_rows(self.words, rows.ctypes.data, math.prod(rows.shape[:-1]), heads.ctypes.data)
        return heads

    def importance(
        self,
        queries: Floats,
        positions: Floats,
        keys: Floats,
        key_positions: Floats,
        scale: float,
        sliding_window: int,
        sinks: Sequence[float],
    ) -> Floats:
        """queries [rows, heads, head_size], keys [kv_heads, capacity, words] -> the mean attention [heads, filled]"""
        (rows, heads, _), (kv_heads, capacity, _), filled = queries.shape, keys.shape, len(key_positions)
        if heads % kv_heads or not 0 < rows <= filled <= capacity:
            raise ValueError("the queries and keys do not fit each other")
        given: list[NDArray[np.generic]] = [
            np.array([rows, heads, kv_heads, capacity, self.words, filled], np.int64),
            *map(_rows_of, (queries, positions, keys, key_positions), (self._head_size, rows, self.words, filled)),
        ]
        own_sinks, means = _rows_of(sinks, heads if sinks else 0), np.zeros((heads, filled), np.float32)
        settings = scale, sliding_window, own_sinks.ctypes.data if sinks else None
        self._library.importance(*(each.ctypes.data for each in given), *settings, means.ctypes.data)
        return means


def _rows_of(values: ArrayLike, width: int) -> Floats:
    """The kernels trust their sizes."""
    if (array := np.ascontiguousarray(values, np.float32)).shape[-1] != width:
        raise ValueError(f"rows of {array.shape[-1]} numbers were given for {width}")
    return array
