"""Where a back end's arrays live."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.bundle.manifest import DTYPES

Array = Any
"""A numpy array or a torch tensor. Shared code only indexes, reshapes and fills it."""

Indices = NDArray[np.int64]

_DEFAULT_KV_BUDGET = 4 * 2**30


class Memory:
    """Arrays on the host. TorchMemory puts them on a device."""

    widest_float = "float64"

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, DTYPES.get(dtype, dtype))

    def upload(self, buffer: Array, values: Array) -> Array:
        """Copy `values` to the start of `buffer`, and return that part of it. This does not wait for the device."""
        part = buffer[: len(values)]
        part[:] = values
        return part

    def array(self, values: NDArray[Any]) -> Array:
        """A copy on the device."""
        return self.upload(self.zeros(values.shape, values.dtype.name), values)

    def download(self, array: Array) -> NDArray[Any]:
        """A copy on the host. It waits for the device."""
        return np.array(array)

    def extremes(self, array: Array, axis: int) -> NDArray[np.float64]:
        """The minima and the maxima, stacked, on the host. It waits for the device too."""
        return np.stack([array.min(axis), array.max(axis)]).astype(np.float64)

    def default_kv_budget(self) -> int:
        """In bytes, once the model has loaded."""
        return _DEFAULT_KV_BUDGET

    def active(self) -> AbstractContextManager[None]:
        """Wraps all work on the arrays."""
        return nullcontext()


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
