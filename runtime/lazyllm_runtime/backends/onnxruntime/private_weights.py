"""Keep ONNX Runtime from leaving a bundle's files mapped, where a copy over them would change or end the process."""

import os
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper
from onnxruntime import OrtValue

from lazyllm_runtime.backends.base import Graph
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.backends.onnxruntime.native_experts import EXPERT_NODES
from lazyllm_runtime.backends.onnxruntime.nodes import branches, external_span
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import weights_role

_REPACKING = "FusedMatMul", "MatMul", "Gemm", "MatMulNBits", "MatMulIntegerToFloat"
_REPACKED_TYPES = TensorProto.FLOAT, TensorProto.UINT8, TensorProto.INT8
_CACHE_LINE = 64


def unpacked_weights(folder: Path, graph: GraphProto) -> dict[str, OrtValue]:
    """Read into memory. The others are matrices, which ONNX Runtime repacks into memory of its own."""
    other_uses = Counter(
        name
        for node in _every_node(graph)
        for place, name in enumerate(node.input)
        if place != 1 or node.op_type not in _REPACKING
    )
    found = {}
    for tensor in graph.initializer:
        if tensor.external_data and (other_uses[tensor.name] or tensor.data_type not in _REPACKED_TYPES):
            if tensor.data_type == TensorProto.INT4:  # No array has that layout.
                content = _read(folder, tensor).tobytes()
                tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, content, raw=True))
            else:
                found[tensor.name] = OrtValue.ortvalue_from_numpy(read_tensor(folder, tensor))
    return found


def experts_weights(graph: GraphProto) -> set[str]:
    return {name for node in _every_node(graph) if node.op_type in EXPERT_NODES for name in node.input[3:]}


def read_tensor(folder: Path, tensor: TensorProto) -> Array:
    return _read(folder, tensor).view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """From the start of a cache line, since a kernel may read them where they lie."""
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size]


def _read(folder: Path, tensor: TensorProto) -> NDArray[np.uint8]:
    (location,) = (entry.value for entry in tensor.external_data if entry.key == "location")
    content = aligned_bytes(len(span := external_span(tensor)))
    with (folder / location).open("rb") as file:
        file.seek(span.start)
        return content[: file.readinto(content.data)]


class EmbeddingTable:
    """Its rows are read from the file as they are needed, since the whole can be a third of a quantised model."""

    def __init__(self, bundle: Bundle, graph: GraphProto, table: TensorProto) -> None:
        """It makes the table an input of the graph."""
        self._bundle, self._role, self._name = bundle, weights_role("embedding"), table.name
        self._start, self._width = external_span(table).start, table.dims[1]
        self._dtype = helper.tensor_dtype_to_np_dtype(table.data_type)
        location = bundle.weights_location(self._role)
        with bundle.readable_weights([location]) as folder:
            self._file = (folder / location).open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        graph.input.append(helper.make_tensor_value_info(table.name, table.data_type, [None, self._width]))
        for values in graph.initializer, graph.value_info:
            for value in [value for value in values if value.name == self._name]:
                values.remove(value)

    @classmethod
    def taken_from(cls, bundle: Bundle, graph: GraphProto) -> "EmbeddingTable | None":
        """None unless the token ids only look up rows in a table that has no other use."""
        readers = [node for node in graph.node if "token_ids" in node.input and node.op_type != "Shape"]
        while len(readers) == 1 and readers[0].op_type in ("Unsqueeze", "Reshape"):
            readers = [node for node in graph.node if readers[0].output[0] in node.input and node.op_type != "Shape"]
        if len(readers) != 1 or readers[0].op_type != "Gather":
            return None
        tables = [each for each in graph.initializer if each.name == readers[0].input[0] and each.external_data]
        is_sole_use = sum(readers[0].input[0] in node.input for node in graph.node) == 1
        return cls(bundle, graph, tables[0]) if tables and is_sole_use and hasattr(os, "preadv") else None

    def feeding(self, embed: Graph) -> Graph:
        def with_rows(token_ids: Array, **arrays: Array) -> None:
            distinct, places = np.unique(token_ids, return_inverse=True)
            rows = np.empty((len(distinct), self._width), self._dtype)
            for row, token in zip(rows, distinct.tolist(), strict=True):
                # Not seek and read: a forked process shares the file's position.
                os.preadv(self._file.fileno(), [row.data], self._start + token * row.nbytes)
            if not self._bundle.has_palettes:  # Their expansion is ours alone.
                self._bundle.require_unchanged(self._role, self._file.fileno())
            embed(token_ids=places, **arrays, **{self._name: rows})

        return with_rows


def _every_node(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for branch in branches(node):
            yield from _every_node(branch)
