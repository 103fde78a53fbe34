"""The three custom operations: their shapes, and how each launches its kernels. Every GPU back end goes through here.

Inputs and outputs are in the order of the ONNX functions in graphs.py.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

MAX_WINDOW = 32
"""The most query rows that an engine scores at once."""

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MAX_THREADS = 1024


class Buffer(NamedTuple):
    address: int
    shape: tuple[int, ...]


class Launch(NamedTuple):
    kernel: str
    blocks: tuple[int, int]
    threads: int
    arguments: list[c_void_p | c_int | c_float]

    def argument_pointers(self) -> "ctypes.Array[c_void_p]":
        """The `void**` that a launch takes. It points into `arguments`, so this object must outlive it."""
        return (c_void_p * len(self.arguments))(*map(ctypes.addressof, self.arguments))


Launcher = Callable[[Launch, int], None]
"""Enqueues a launch on a CUDA stream."""


@dataclass(frozen=True)
class Operation:
    """Its dataclass fields are the ONNX node's attributes."""

    name: ClassVar[str]
    aliases: ClassVar[dict[int, int]] = {}
    """Output index -> the input that it updates in place."""

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """Only picks among the inputs' dimensions, so it serves for TensorRT's symbolic ones too."""
        raise NotImplementedError

    def workspace_bytes(self, inputs: Sequence[Sequence[int]]) -> int:
        return 0

    def launches(self, dtype: str, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: int) -> list[Launch]:
        """`dtype` is that of the first input."""
        raise NotImplementedError


@dataclass(frozen=True)
class Importance(Operation):
    name = "LazyImportance"
    scale: float
    softcap: float = 0.0
    sliding_window: float = 0.0

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return ["float32"]

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        queries, _, _, key_positions = inputs
        return [[queries[1], key_positions[0]]]

    def workspace_bytes(self, inputs: Sequence[Sequence[int]]) -> int:
        (_, heads, _), (window,), _, (filled,) = inputs
        return 4 * heads * window * filled

    def launches(self, dtype: str, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: int) -> list[Launch]:
        queries, positions, key_cache, key_positions = inputs
        (count, heads, head_size), (window,), (_, kv_heads, capacity, _), (filled,) = (each.shape for each in inputs)
        newest = queries.address + (count - window) * heads * head_size * _ELEMENT_BYTES[dtype]
        pointers = [newest, positions.address, key_cache.address, key_positions.address, workspace]
        sizes = [window, heads, capacity, head_size, filled]
        threads = 128
        return [
            Launch(
                "attention_logits",
                (math.ceil(filled / threads), kv_heads),
                threads,
                [*_arguments(pointers, sizes), *map(c_float, (self.scale, self.softcap, self.sliding_window))],
            ),
            Launch(
                "mean_softmax",
                (heads, 1),
                _threads(filled),
                _arguments([workspace, outputs[0].address], [window, filled]),
            ),
        ]


@dataclass(frozen=True)
class TopK(Operation):
    name = "LazyTopK"

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return ["int64"]

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        _, places = inputs
        return [[places[0]]]

    def launches(self, dtype: str, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: int) -> list[Launch]:
        (values, _), (chosen,) = inputs, outputs
        (count,), (k,) = values.shape, chosen.shape
        return [Launch("top_k", (1, 1), _threads(count), _arguments([values.address, chosen.address], [count, k]))]


@dataclass(frozen=True)
class Merge(Operation):
    name = "LazyMerge"
    aliases: ClassVar[dict[int, int]] = {0: 0}

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return [inputs[0], inputs[0]]

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        aux, *_, revived_rows = inputs
        return [[aux[0], aux[1]], [revived_rows[0], aux[1]]]

    def launches(self, dtype: str, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: int) -> list[Launch]:
        (_, hidden, dropped, dropped_rows, revived_rows), (aux, revived) = inputs, outputs
        (capacity, width), (leaving,), (returning,) = aux.shape, dropped.shape, revived_rows.shape
        pointers = [each.address for each in (aux, hidden, dropped, dropped_rows, revived_rows, revived)]
        arguments = _arguments(pointers, [capacity, hidden.shape[0], width, leaving])
        return [Launch("merge", (leaving + returning, 1), _threads(width), arguments)] if leaving + returning else []


OPERATIONS: tuple[type[Operation], ...] = (Importance, TopK, Merge)


def _threads(items: int) -> int:
    """A power of two, from one warp up."""
    return min(_MAX_THREADS, max(32, 1 << (items - 1).bit_length()))


def _arguments(addresses: list[int], sizes: list[int]) -> list[c_void_p | c_int | c_float]:
    return [*map(c_void_p, addresses), *map(c_int, sizes)]
