"""Lay out quantised matrices as the operators of cpu/panels.h read them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.cpu_operators import ROTATION_BLOCK

MATMUL_NODES = {8: "MatMulW8A8", 4: "MatMulInt4"}
"""By bits."""
MOST_PRODUCTS, MOST_INPUTS, INT4_BLOCK = 6, 2**16, 32

Parts = Sequence[NDArray[Any]]
"""A matrix as a bundle stores it: codes, scales, and at four bits zero points."""


@cache
def has_faster_stock_matmuls() -> bool:
    """ONNX Runtime can use AMX, and VNNI without AVX-512. Our operators are built for neither."""
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), "").split()
    return "amx_int8" in flags or ("avx_vnni" in flags and "avx512_vnni" not in flags)


class Packer:
    """A `width` is a matrix's outputs. If negative, it is that of a gated pair: SiLU(first's product) x second's."""

    def __init__(self, library: Path) -> None:
        loaded, count, address = ctypes.CDLL(str(library)), ctypes.c_int64, ctypes.c_void_p
        self._pack, self._pack_expert = loaded.pack, loaded.pack_expert
        self._pack_expert.argtypes = [address, address, count, count, address]
        self._pack.argtypes, self._pack.restype = [count, address, count, count, address], count

    def size(self, bits: int, inputs: int, width: int) -> int:
        return int(self._pack(bits, None, inputs, width, None))

    def pack(self, bits: int, inputs: int, width: int, matrices: Sequence[Parts], into: NDArray[np.uint8]) -> None:
        """`into` starts on a cache line."""
        found = [[(part.dtype, part.shape, part.flags.c_contiguous) for part in parts] for parts in matrices]
        expected = [(np.dtype(dtype), shape, True) for dtype, shape in _layouts(bits, inputs, abs(width))]
        whole_blocks = inputs % (ROTATION_BLOCK if bits == 8 else INT4_BLOCK) == 0
        if found != [expected] * (1 + (width < 0)) or not whole_blocks or len(into) != self.size(bits, inputs, width):
            raise ValueError("the parts of a quantised matrix do not fit each other")
        addresses = np.array([[*(part.ctypes.data for part in parts), 0][:3] for parts in matrices], np.uint64)
        self._pack(bits, addresses.ctypes.data, inputs, width, into.ctypes.data)

    def pack_experts(self, codes: NDArray[np.int8], scales: NDArray[np.float32], into: NDArray[np.uint8]) -> None:
        """W8A8's codes [experts, outputs, inputs] and scales [experts, outputs]"""
        (count, outputs, inputs), codes, scales = codes.shape, np.ascontiguousarray(codes), np.ascontiguousarray(scales)
        found = codes.dtype, scales.dtype, scales.shape, len(into), inputs % ROTATION_BLOCK
        size = count * self.size(8, inputs, outputs)
        if found != (np.dtype(np.int8), np.dtype(np.float32), (count, outputs), size, 0):
            raise ValueError("the parts of a stack of experts do not fit each other")
        for own_codes, own_scales, own in zip(codes, scales, into.reshape(count, -1), strict=True):
            self._pack_expert(own_codes.ctypes.data, own_scales.ctypes.data, inputs, outputs, own.ctypes.data)


def _layouts(bits: int, inputs: int, outputs: int) -> list[tuple[type, tuple[int, ...]]]:
    if bits == 8:
        return [(np.int8, (inputs, outputs)), (np.float32, (outputs,))]
    blocks = inputs // INT4_BLOCK
    codes, zero_points = (outputs, blocks, INT4_BLOCK // 2), (outputs, (blocks + 1) // 2)
    return [(np.uint8, codes), (np.float32, (outputs, blocks)), (np.uint8, zero_points)]
