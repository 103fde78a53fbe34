"""Where a back end's arrays live."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.bundle.manifest import DTYPES

Array = Any
"""A numpy array or a torch tensor. Shared code only indexes, reshapes and fills it."""

Indices = NDArray[np.int64]


class Memory:
    """Arrays on the host. TorchMemory puts them on a device."""

    module: Any = np
    """For the functions that NumPy and torch both have."""
    widest_float = "float64"
    stream_handle = 0

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, DTYPES.get(dtype, dtype))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.empty(shape, DTYPES.get(dtype, dtype))

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def upload(self, buffer: Array, values: Array) -> Array:
        """Copy `values` to the start of `buffer`, and return that part of it. This does not wait for the device."""
        part = buffer[: len(values)]
        part[:] = values
        return part

    def array(self, values: NDArray[Any]) -> Array:
        """A copy on the device."""
        return self.upload(self.empty(values.shape, values.dtype.name), values)

    def download(self, array: Array) -> NDArray[Any]:
        """A copy on the host. It waits for the device."""
        return np.array(array)

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """They have one dtype. It waits once."""
        joined = self.download(self.module.concatenate([array.reshape(-1) for array in arrays]))
        parts = np.split(joined, np.cumsum([math.prod(array.shape) for array in arrays[:-1]], dtype=np.int64))
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def extremes(self, array: Array, axis: int) -> NDArray[np.float64]:
        """The minima and the maxima, stacked, on the host. It waits for the device too."""
        return np.stack([array.min(axis), array.max(axis)]).astype(np.float64)

    def free_bytes(self) -> int | None:
        """Of a GPU. None on the host, which backs an array only as it fills."""
        return None

    def active(self) -> AbstractContextManager[None]:
        """Wraps all work on the arrays."""
        return nullcontext()


def shaped(buffer: Array, *shape: int) -> Array:
    """A contiguous view of the start of a buffer, whatever that one's shape."""
    return buffer.reshape(-1)[: math.prod(shape)].reshape(shape)


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
