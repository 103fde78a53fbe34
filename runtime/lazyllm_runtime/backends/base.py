"""What a back end supplies: buffers, and a way to run each of the bundle's graphs on them."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.bundle import DTYPES

Array = Any
"""A numpy array or a torch tensor. Shared code only slices and reshapes it."""


class Graph(Protocol):
    def __call__(self, **arrays: Array) -> None:
        """Run on inputs and outputs named as in docs/formats.md. Outputs are written in place."""


class Memory(Protocol):
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def upload(self, buffer: Array, values: NDArray[Any]) -> Array:
        """Copy `values` to the start of `buffer`, and return that part of it. This does not wait for the device."""

    def download(self, array: Array) -> NDArray[Any]:
        """A copy on the host. This waits for the device."""

    def address(self, array: Array) -> int: ...


class Backend(Protocol):
    memory: Memory
    chunk_rows: int
    """The most rows in one call of a layer. It bounds activations and masks, whatever the prompt's length."""

    def graph(self, name: str) -> Graph: ...


class HostMemory:
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, DTYPES.get(dtype, dtype))

    def upload(self, buffer: Array, values: NDArray[Any]) -> Array:
        part = buffer[: len(values)]
        part[:] = values
        return part

    def download(self, array: Array) -> NDArray[Any]:
        return np.array(array)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)
