"""Run a reranker's ONNX graph on a GPU, a batch of pairs at a time.

ONNX Runtime's usual package has no GPU provider, and every GPU back end has torch. So each node becomes a torch call,
and `vmap` turns the graph for one pair into one for a padded batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from lazyllm_runtime.backends.onnxruntime.nodes import needed_for
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.bundle import w8a8
from lazyllm_runtime.bundle.quantisation import CODES, SCALES
from lazyllm_runtime.planning.reranker_pairs import Pair

_ATTENTION = "MultiHeadAttention"
_IS_PADDING = "is_padding"


def _attend(query: Tensor, key: Tensor, value: Tensor, is_padding: Tensor, num_heads: int, scale: float) -> Tensor:
    """[1, tokens, width]. It is spelt out, as `vmap` would run the fused kernel once for each pair."""
    query, key, value = (torch.unflatten(each, 2, (num_heads, -1)).transpose(1, 2) for each in (query, key, value))
    weights = (query * scale @ key.mT).masked_fill(is_padding, -torch.inf).softmax(-1)
    return (weights @ value).transpose(1, 2).flatten(2)


def _gather(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return values[(slice(None),) * (axis % values.ndim) + (indices,)]


def _gemm(a: Tensor, b: Tensor, c: Tensor | int = 0, **how: float) -> Tensor:
    return how["alpha"] * (a.T if how["transA"] else a) @ (b.T if how["transB"] else b) + how["beta"] * c


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, epsilon: float, **_: int) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, epsilon)


def _torch_dtype(onnx_type: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(onnx_type).name)
    return dtype


# What the BERT and RoBERTa families need. No operator that pools over tokens may be added, as it would read padding.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    _ATTENTION: _attend,
    "Add": torch.add,
    "Cast": lambda x, to: x.to(_torch_dtype(to)),
    "CumSum": lambda x, axis, **_: x.cumsum(int(axis)),
    "Equal": torch.eq,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis: x.gather(axis, indices),
    "Gelu": lambda x, approximate: functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Not": torch.logical_not,
    "Range": lambda *bounds, device: torch.arange(*map(int, bounds), device=device),
    "Relu": torch.relu,
    "Reshape": lambda x, shape, allowzero: x.reshape(shape.tolist()),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Tanh": torch.tanh,
    "Unsqueeze": lambda x, axes: x.unsqueeze(int(axes)),
}


class UnknownOperatorError(Exception):
    pass


class GpuGraph:
    batch_size = 16
    """Attention then takes 200 MB at most, twice over, with 12 heads and a window of 512."""

    def __init__(self, graph: onnx.GraphProto, output: str, device: torch.device) -> None:
        """`graph` is altered."""
        self._memory, self._output = TorchMemory(device), output
        constants = _constants(graph)
        _fold_rounding_into_weights(graph, constants)
        nodes, read = needed_for([output], [node for node in graph.node if node.op_type != "Constant"], "token_ids")
        self._steps = [(self._call(node), _inputs(node), node.output[0]) for node in nodes]
        self._last_reader = {name: step for step, (_, inputs, _) in enumerate(self._steps) for name in inputs}
        with self._memory.active():
            # Shapes and axes stay on the host, so that reading them does not wait for the device.
            self._constants = {
                name: value if value.dtype == torch.int64 and value.ndim < 2 else value.to(device)
                for name, value in constants.items()
                if name in read
            }

    def scores(self, pairs: Sequence[Pair]) -> list[float]:
        with self._memory.active():
            found: list[float] = self.on_device(pairs).tolist()
        return found

    def on_device(self, pairs: Sequence[Pair]) -> Tensor:
        """[pairs]"""
        lengths = np.array([len(pair["token_ids"]) for pair in pairs])
        is_padding = np.arange(lengths.max()) >= lengths[:, None]
        batch = {name: np.zeros(is_padding.shape, np.int64) for name in pairs[0]}
        for name, rows in batch.items():
            rows[~is_padding] = np.concatenate([pair[name] for pair in pairs])
        inputs = {name: torch.from_numpy(rows) for name, rows in (*batch.items(), (_IS_PADDING, is_padding))}
        scores: Tensor = torch.vmap(self._run)({name: rows.to(self._memory.device) for name, rows in inputs.items()})
        return scores.flatten()

    def _run(self, inputs: dict[str, Tensor]) -> Tensor:
        values = self._constants | inputs
        for step, (call, names, output) in enumerate(self._steps):
            values[output] = call(*(values[name] for name in names))
            for name in names:
                if self._last_reader[name] == step:
                    values.pop(name, None)
        return values[self._output]

    def _call(self, node: onnx.NodeProto) -> Callable[..., Tensor]:
        if node.op_type not in _OPERATORS or (node.op_type == _ATTENTION and len(node.input) > 3):
            raise UnknownOperatorError(node.op_type)
        settings: dict[str, Any] = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Range":
            settings["device"] = self._memory.device
        return partial(_OPERATORS[node.op_type], **settings)


def _inputs(node: onnx.NodeProto) -> list[str]:
    return [*node.input, *[_IS_PADDING] * (node.op_type == _ATTENTION)]


def _constants(graph: onnx.GraphProto) -> dict[str, Tensor]:
    values: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            values[node.output[0]] = onnx.helper.get_attribute_value(node.attribute[0])
    return {
        name: torch.tensor(onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)
        for name, value in values.items()
    }


def _fold_rounding_into_weights(graph: onnx.GraphProto, constants: dict[str, Tensor]) -> None:
    """A GPU's time goes on launching kernels, and rounding an input takes ten. So matrices run in float32."""
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[0].endswith(f".{w8a8.SMOOTHING}/levels"):
            smoothing, (codes, scales) = node.input[0].removesuffix("/levels"), producers[node.input[1]].input
            parts = {CODES: constants[codes], SCALES: constants[scales], w8a8.SMOOTHING: constants[smoothing][:, None]}
            constants[matrix := f"{codes}/float"] = w8a8.dequantise(parts)
            node.input[:] = f"{smoothing}/wide", matrix
        elif node.op_type == "Mul" and node.input[1].endswith(f".{w8a8.SMOOTHING}/steps"):
            node.op_type = "Identity"
            del node.input[1]
