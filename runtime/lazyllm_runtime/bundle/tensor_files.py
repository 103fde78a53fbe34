"""Lay out a safetensors file, to be filled a piece at a time. The library's own writer needs every tensor at once."""

import json
import math
from collections.abc import Mapping
from typing import Any

_KINDS = {"float64": ("F64", 8), "float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}
_KINDS |= {"int8": ("I8", 1), "uint8": ("U8", 1)}
DTYPE_NAMES = {kind: (name, size) for name, (kind, size) in _KINDS.items()}
_ALIGNMENT = 4096

Layout = tuple[tuple[int, ...], str]
"""A shape, and the name of a dtype."""


def lay_out(tensors: Mapping[str, Layout], metadata: Mapping[str, str] | None = None) -> tuple[bytes, dict[str, range]]:
    """The file's opening bytes, and where each tensor lies in it. They follow one another in the order given."""
    described: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    spans, end = {}, 0
    for name, (shape, dtype) in tensors.items():
        kind, size = _KINDS[dtype]
        start, end = spans[name] = end, end + math.prod(shape) * size
        described[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(described).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    opening = len(header).to_bytes(8, "little") + header
    return opening, {name: range(len(opening) + start, len(opening) + end) for name, (start, end) in spans.items()}
