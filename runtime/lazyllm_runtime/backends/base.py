"""What a back end supplies: buffers, and a way to run each of the bundle's graphs on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.bundle import DTYPES, layer_name, queries_name

Array = Any
"""A numpy array or a torch tensor. Shared code only indexes, reshapes and fills it."""

Graph = Callable[..., None]
"""Takes its inputs and outputs by the names in docs/formats.md, and writes the outputs in place."""


class Memory:
    """Buffers on the host. TorchMemory puts them on a device."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, DTYPES.get(dtype, dtype))

    def upload(self, buffer: Array, values: NDArray[Any]) -> Array:
        """Copy `values` to the start of `buffer`, and return that part of it. This does not wait for the device."""
        part = buffer[: len(values)]
        part[:] = values
        return part

    def download(self, array: Array) -> NDArray[Any]:
        """A copy on the host. It waits for the device."""
        return np.array(array)

    def extremes(self, array: Array, axis: int) -> NDArray[np.float64]:
        """The minima and the maxima, stacked, on the host. It waits for the device too."""
        return np.stack([array.min(axis), array.max(axis)]).astype(np.float64)

    def active(self) -> AbstractContextManager[None]:
        """Wraps all work on the buffers."""
        return nullcontext()


class Backend(ABC):
    memory: Memory
    chunk_rows: int
    """The most rows in one call of a layer. It bounds activations and masks, whatever the prompt's length."""
    slot_bucket = 1
    """For a single row, the cache's length is padded to a multiple of this, so that shapes repeat."""
    _replays: Callable[[range, Hashable, Callable[[], None]], None] | None = None

    @abstractmethod
    def graph(self, name: str) -> Graph: ...

    def stretch(self, layer_count: int) -> Graph:
        """Runs consecutive layers on `working[0][rows]`. They take turns to write `working[1]` and `working[0]`.

        `between_layers` may raise. `asked` says that the graph from `queries` has just run on the same rows.
        """
        graphs = [self.graph(layer_name(index)) for index in range(layer_count)]

        def run(
            layers: range,
            working: Sequence[Array],
            rows: Array,
            every_row: Array,
            caches: Mapping[int, tuple[Array, Array]],
            between_layers: Callable[[], None],
            asked: bool,
            **shared: Array,
        ) -> None:
            hidden = [each[: len(rows)] for each in working]
            for turn, layer in enumerate(layers):
                between_layers()
                keys, values = caches[layer]
                graphs[layer](
                    states=working[turn % 2],
                    rows=every_row if turn else rows,
                    hidden=hidden[1 - turn % 2],
                    key_cache=keys,
                    value_cache=values,
                    key_cache_out=keys,
                    value_cache_out=values,
                    **shared,
                )

        return run

    def queries(self) -> Graph:
        """Gives the queries that a layer is about to have. Only CritiPrefill asks, so each graph opens on first use."""
        graph = cache(self.graph)

        def run(layer: int, working: Sequence[Array], rows: Array, every_row: Array, **shared: Array) -> None:
            graph(queries_name(layer))(states=working[0], rows=rows, **shared)

        return run

    def run_single_row(self, layers: range, shapes: Hashable, run: Callable[[], None]) -> None:
        """Call `run`. While `layers` and `shapes` stay the same, it makes the same calls on the same addresses."""
        if self._replays:
            self._replays(layers, shapes, run)
        else:
            run()


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")
