"""Expand a file of palettes into the W8A8 weights that its graphs read. docs/architecture.md has the layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize

from lazyllm_runtime.bundle.tensor_files import DTYPE_NAMES, lay_out

INDICES, TABLE = "indices", "table"
COLUMNS_A_BYTE = 8
MOST_WEIGHT = 64
"""Without VNNI, x86 adds two products of up to 255 x weight in 16 bits, which a larger weight would saturate."""

_ROWS_AT_ONCE = 64


def pack_indices(indices: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """[rows, columns] -> [rows, bits, columns / 8]"""
    return np.stack([np.packbits(indices >> bit & 1, axis=1) for bit in range(bits)], 1)


def looked_up(indices: NDArray[np.uint8], table: NDArray[Any], transposed: bool = False) -> NDArray[Any]:
    """[rows, columns], or that transposed, from packed indices and a table [rows, 2^bits]."""
    shape = len(table), indices.shape[2] * COLUMNS_A_BYTE
    result = np.empty(shape[::-1] if transposed else shape, table.dtype)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        planes = np.unpackbits(indices[rows], axis=2)
        places = sum(planes[:, bit] * np.uint8(2**bit) for bit in range(indices.shape[1]))
        starts = np.arange(len(planes))[:, None] * table.shape[1]
        (result.T if transposed else result)[rows] = table[rows].take(places + starts)
    return result


def expanded_name(role: str) -> str:
    """The file that the graphs name. No bundle holds it."""
    return role.removesuffix(".safetensors") + ".expanded"


def expand(content: bytes, destination: Path) -> dict[str, range]:
    """Returns where each tensor lies. Raises a ValueError that names a tensor that is not valid."""
    expanded = dict(_expanded(dict(deserialize(content))))
    order = sorted(expanded, key=lambda name: (-expanded[name][1].itemsize, name))
    header, places = lay_out({name: (expanded[name][1].shape, expanded[name][0]) for name in order})
    with destination.open("wb") as file:
        file.write(header)
        for name in order:
            file.write(expanded[name][1].data)
    return places


def _expanded(stored: dict[str, dict[str, Any]]) -> Iterator[tuple[str, tuple[str, NDArray[Any]]]]:
    """Each with the name of its dtype. The arrays hold raw integers, since numpy has no bfloat16."""

    def read(name: str) -> tuple[str, NDArray[Any]]:
        if stored.get(name, {}).get("dtype") not in DTYPE_NAMES:
            raise ValueError(f"{name} is missing, or of an unknown type")
        dtype, size = DTYPE_NAMES[stored[name]["dtype"]]
        return dtype, np.frombuffer(stored[name]["data"], f"i{size}").reshape(stored[name]["shape"])

    for name in stored:
        matrix, _, part = name.rpartition(".")
        if part not in (INDICES, TABLE):
            yield name, read(name)
            continue
        (index_type, indices), (dtype, table) = read(f"{matrix}.{INDICES}"), read(f"{matrix}.{TABLE}")
        if index_type != "uint8" or indices.ndim != 3 or indices.shape[1] not in (3, 4, 5):
            raise ValueError(f"{matrix}.{INDICES} is not three to five planes of bits")
        if table.shape != (len(indices), 2 ** indices.shape[1]):
            raise ValueError(f"{matrix}.{TABLE} has the shape {[*table.shape]}, which does not suit {matrix}.{INDICES}")
        is_codes = dtype == "int8"
        if is_codes and read(f"{matrix}.smoothing")[1].size != indices.shape[2] * COLUMNS_A_BYTE:
            raise ValueError(f"{matrix}.{INDICES} has the wrong number of columns")
        if is_codes and not -MOST_WEIGHT <= table.min() <= table.max() <= MOST_WEIGHT:
            raise ValueError(f"{matrix}.{TABLE} has a code outside -{MOST_WEIGHT}..{MOST_WEIGHT}")
        if part == TABLE:
            yield f"{matrix}.codes" if is_codes else matrix, (dtype, looked_up(indices.view(np.uint8), table, is_codes))
