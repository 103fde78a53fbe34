"""The operations that are TensorRT plugins: their shapes, and how each launches its kernels.

Inputs and outputs are in the order of the ONNX functions in graphs.py.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

MAX_WINDOW = 32
"""The most query rows whose attention a scorer averages."""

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
    name: ClassVar[str]
    aliases: ClassVar[dict[int, int]] = {}
    """Output index -> the input that it updates in place."""

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """Only picks among the inputs' dimensions, so it serves for TensorRT's symbolic ones too."""
        raise NotImplementedError

    def launches(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Launch]:
        raise NotImplementedError


@dataclass(frozen=True)
class Importance:
    """The attributes of the importance graph's node, which only ONNX Runtime runs. paging.py has the kernel for it."""

    scale: float
    softcap: float = 0.0
    sliding_window: float = 0.0


@dataclass(frozen=True)
class TopK(Operation):
    name = "LazyTopK"

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return ["int64"]

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        _, places = inputs
        return [[places[0]]]

    def launches(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Launch]:
        (values, _), (chosen,) = inputs, outputs
        (count,), (k,) = values.shape, chosen.shape
        return [Launch("top_k", (1, 1), threads_for(count), arguments([values.address, chosen.address], [count, k]))]


@dataclass(frozen=True)
class Merge(Operation):
    name = "LazyMerge"
    aliases: ClassVar[dict[int, int]] = {0: 0}

    def output_types(self, inputs: Sequence[str]) -> list[str]:
        return [inputs[0], inputs[0]]

    def output_shapes(self, inputs: Sequence[Any]) -> list[list[Any]]:
        aux, *_, revived_rows = inputs
        return [[aux[0], aux[1]], [revived_rows[0], aux[1]]]

    def launches(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Launch]:
        (_, hidden, dropped, dropped_rows, revived_rows), (aux, revived) = inputs, outputs
        (capacity, width), (leaving,), (returning,) = aux.shape, dropped.shape, revived_rows.shape
        pointers = [each.address for each in (aux, hidden, dropped, dropped_rows, revived_rows, revived)]
        given = arguments(pointers, [capacity, hidden.shape[0], width, leaving])
        return [Launch("merge", (leaving + returning, 1), threads_for(width), given)] if leaving + returning else []


OPERATIONS: tuple[type[Operation], ...] = (TopK, Merge)


def threads_for(items: int) -> int:
    """A power of two, from one warp up."""
    return min(_MAX_THREADS, max(32, 1 << (items - 1).bit_length()))


def arguments(addresses: list[int], sizes: list[int]) -> list[c_void_p | c_int | c_float]:
    return [*map(c_void_p, addresses), *map(c_int, sizes)]
