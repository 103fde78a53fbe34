"""Replace W8A8 and four-bit matmuls by our own, which round an input and take all its products in one call."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from lazyllm_plugins.cpu_operators import DOMAIN
from lazyllm_plugins.panels import (
    INT4_BLOCK,
    MATMUL_NODES,
    MOST_INPUTS,
    MOST_PRODUCTS,
    Packer,
    has_faster_stock_matmuls,
)
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.backends.onnxruntime.native_experts import IN_W8A8
from lazyllm_runtime.backends.onnxruntime.nodes import branches, names_read
from lazyllm_runtime.backends.onnxruntime.private_weights import aligned_bytes

GATED = "/gated"
"""In the name of a node whose one result takes two products, so that a trace can count them."""
_MOST_THREADS = 4
"""Each holds a stored matrix while it packs."""
_Readers = Mapping[str, list[NodeProto]]


@dataclass(frozen=True)
class _Product:
    """Its sizes and matrices are as `Packer` takes them."""

    nodes: list[NodeProto]
    """Those that it replaces. The last gives the result."""
    bits: int
    inputs: int
    width: int
    matrices: list[list[TensorProto]]

    @property
    def result(self) -> str:
        return str(self.nodes[-1].output[0])


class NativeMatmuls:
    def __init__(self, graph: GraphProto, library: Path) -> None:
        """It rewrites the graph and its branches, after `use_integer_matmuls`. `packed` gives its new inputs."""
        self._graph, self._packer = graph, Packer(library)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._groups: dict[str, list[_Product]] = {}
        self._stacks: dict[str, list[TensorProto]] = {}
        self._sizes: dict[str, int] = {}
        for each in [graph, *(branch for node in graph.node for branch in branches(node))]:
            self._rewrite_experts(each)
            if not has_faster_stock_matmuls():
                self._rewrite(each)

    def packed(self, read: Callable[[TensorProto], Array], threads: int | None) -> dict[str, NDArray[np.uint8]]:
        """In one allocation, which is large enough for numpy to ask for huge pages. The graph loses the originals."""
        sizes = [*self._sizes.values()]
        arrays = dict(zip(self._sizes, _split(aligned_bytes(sum(sizes)), sizes), strict=True))

        def pack(name: str, array: NDArray[np.uint8]) -> None:
            if name in self._stacks:
                codes, scales = map(read, self._stacks[name])
                self._packer.pack_experts(codes, scales, array)
            group = self._groups.get(name, [])
            for product, into in zip(group, _split(array, [self._size([each]) for each in group]), strict=True):
                matrices = [[read(part) for part in parts] for parts in product.matrices]
                self._packer.pack(product.bits, product.inputs, product.width, matrices, into)

        with ThreadPoolExecutor(min(threads or os.cpu_count() or 1, _MOST_THREADS)) as pool:
            list(pool.map(pack, arrays, arrays.values()))
        used, tensors = {name for node in self._graph.node for name in names_read(node)}, self._graph.initializer
        for index in reversed(range(len(tensors))):
            if tensors[index].name not in used:
                del tensors[index]
        return arrays

    def _size(self, products: Sequence[_Product]) -> int:
        return sum(self._packer.size(each.bits, each.inputs, each.width) for each in products)

    def _add_input(self, name: str, size: int) -> None:
        if name not in self._sizes:  # A layer's two halves may share nodes.
            self._sizes[name] = size
            self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.UINT8, [size]))

    def _rewrite_experts(self, graph: GraphProto) -> None:
        """After `use_native_experts`. ONNX Runtime has no kernel to rival this one on any processor."""
        for node in [each for each in graph.node if (each.domain, each.op_type) == (DOMAIN, IN_W8A8)]:
            packed, shape = f"{node.input[3]}/packed", f"{node.output[0]}/stack_shape"
            self._stacks[packed] = [self._stored[name] for name in node.input[3:5]]
            count, outputs, inputs = self._stacks[packed][0].dims
            self._add_input(packed, count * self._packer.size(8, inputs, outputs))
            node.input[3:5] = packed, shape
            graph.node.insert(0, helper.make_node("Constant", [], [shape], value_ints=[count, outputs, inputs]))

    def _rewrite(self, graph: GraphProto) -> None:
        nodes, readers = list(graph.node), defaultdict[str, list[NodeProto]](list)
        for node in nodes:
            for name in dict.fromkeys(names_read(node)):
                readers[name].append(node)
        for output in graph.output:
            readers[output.name].append(NodeProto())
        replaced: dict[int, list[NodeProto]] = {}
        for node in nodes:
            find = {"QuantiseRows": self._in_w8a8, "MatMulNBits": self._in_int4}.get(node.op_type)
            products = _with_gating(find(node, readers), readers) if find and id(node) not in replaced else []
            if 0 < len(products) <= MOST_PRODUCTS and products[0].inputs <= MOST_INPUTS:
                replaced |= {id(old): [] for product in products for old in product.nodes}
                replaced[id(node)] = list(self._new_nodes(node, products))
        if replaced:
            kept = [deepcopy(each) for node in nodes for each in replaced.get(id(node), [node])]
            del graph.node[:]
            graph.node.extend(kept)

    def _in_w8a8(self, rounding: NodeProto, readers: _Readers) -> list[_Product]:
        """None at all, unless they are the only use of the rounded rows."""
        (codes, steps), products = rounding.output, []
        for matmul in readers[codes]:
            parts = [self._stored[name] for name in matmul.input if name in self._stored]
            nodes = [matmul, *readers[matmul.output[0]]]
            if (matmul.op_type, len(parts), len(nodes)) != ("MatMulIntegerToFloat", 2, 2) or steps not in nodes[
                1
            ].input:
                return []
            if len(after := readers[nodes[1].output[0]]) == 1 and _is_cast_to_float(after[0]):
                nodes += after
            products.append(_Product(nodes, 8, parts[0].dims[0], parts[0].dims[1], [parts]))
        return products if len(products) == len(readers[steps]) else []

    def _in_int4(self, first: NodeProto, readers: _Readers) -> list[_Product]:
        products = []
        for matmul in (node for node in readers[first.input[0]] if node.op_type == "MatMulNBits"):
            parts = [self._stored[name] for name in matmul.input if name in self._stored]
            settings = {each.name: each.i for each in matmul.attribute}
            if (settings["bits"], settings["block_size"], len(parts)) != (4, INT4_BLOCK, 3):
                return []
            products.append(_Product([matmul], 4, settings["K"], settings["N"], [parts]))
        return products if all(each.matrices[0][1].data_type == TensorProto.FLOAT for each in products) else []

    def _new_nodes(self, first: NodeProto, products: list[_Product]) -> Iterator[NodeProto]:
        stored = [parts[0] for product in products for parts in product.matrices]
        packed, widths = "+".join(codes.name for codes in stored) + "/packed", f"{products[0].result}/widths"
        self._groups[packed] = products
        self._add_input(packed, self._size(products))
        yield helper.make_node("Constant", [], [widths], value_ints=[product.width for product in products])
        smoothing = first.input[1:] if first.op_type == "QuantiseRows" else []
        inputs, outputs = [first.input[0], packed, widths, *smoothing], [product.result for product in products]
        name = "".join(node.name for product in products for node in product.nodes)
        name += packed + GATED if products[0].width < 0 else ""
        yield helper.make_node(MATMUL_NODES[products[0].bits], inputs, outputs, name, domain=DOMAIN)


def _with_gating(products: list[_Product], readers: _Readers) -> list[_Product]:
    """Two become one if SiLU(one) x other is all their use."""
    for gate, other in (products, products[::-1]) if len(products) == 2 else ():
        nodes = [*readers[gate.result], *readers[other.result]]
        if [node.op_type for node in nodes] == ["Sigmoid", "Mul", "Mul"] and gate.width == other.width:
            sigmoid, silu, gated = nodes
            if readers[sigmoid.output[0]] == [silu] and readers[silu.output[0]] == [gated]:
                nodes, matrices = [*gate.nodes, *other.nodes, *nodes], gate.matrices + other.matrices
                return [replace(gate, nodes=nodes, width=-gate.width, matrices=matrices)]
    return products


def _is_cast_to_float(node: NodeProto) -> bool:
    return node.op_type == "Cast" and any((each.name, each.i) == ("to", TensorProto.FLOAT) for each in node.attribute)


def _split(array: NDArray[np.uint8], sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    return [array[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
