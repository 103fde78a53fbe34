"""Trace a cross-encoder's own code for one pair of any length, with fused attention and no work that is not used."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from lazyllm_export.reranker.cross_encoder import CrossEncoder
from lazyllm_export.tracing import Traced, trace
from lazyllm_runtime.planning.reranker import SCORE

_IMPLEMENTATION = "lazyllm_encoder"
_ATTENTION = "MultiHeadAttention"
_ROW_WISE = {"Add", "Mul", "Gelu", "Relu", "LayerNormalization", "MatMul", _ATTENTION}
_HIDDEN = -1e30


class _UnboundedSlices(TorchFunctionMode):
    """`positions[:, :tokens]` would make the trace demand a bound on `tokens`. The runtime keeps to the window."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and len(args[1]) == 2:
            rows, part = args[1]
            if rows == slice(None) and isinstance(part, slice) and isinstance(part.stop, torch.SymInt):
                stop: Any = part.stop
                return args[0].index_select(1, torch.arange(part.start or 0, stop, part.step or 1))
        return func(*args, **kwargs or {})


def trace_cross_encoder(encoder: CrossEncoder) -> Traced:
    """A model that does not use transformers' attention interface is traced with the attention that it has."""

    def score(token_ids: Tensor, type_ids: Tensor) -> Tensor:
        with _UnboundedSlices():
            return encoder.score(token_ids, type_ids)

    model = encoder.model
    usual = model.config._attn_implementation
    token_ids, type_ids = ((torch.zeros(7, dtype=torch.int64), "tokens") for _ in range(2))
    model.set_attn_implementation(_IMPLEMENTATION)
    try:
        traced = trace(model, score, dict(model.named_parameters()), SCORE, token_ids=token_ids, type_ids=type_ids)
    finally:
        model.set_attn_implementation(usual)
    graph = traced.model.graph
    traced.model.opset_imports["com.microsoft"] = 1
    _remove_idle_reshapes(graph)
    _finish_with_the_first_token(graph)
    if not graph.inputs[1].uses():
        graph.inputs.pop()
    for tidy in RemoveUnusedNodesPass(), NameFixPass():
        tidy(traced.model)
    return traced


def _attend(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head_size] -> [1, tokens, heads, head_size]. With no padding, the one mask is a window."""
    _batch, heads, tokens, head_size = query.shape
    inputs: list[Tensor | None] = [part.transpose(1, 2).flatten(2) for part in (query, key, value)]
    if window := options.get("sliding_window"):
        distances = (torch.arange(tokens)[:, None] - torch.arange(tokens)).abs()
        inputs += [None, None, torch.where(distances < window, 0.0, _HIDDEN)[None, None]]
    context = torch.onnx.ops.symbolic(
        f"com.microsoft::{_ATTENTION}",
        inputs,
        {"num_heads": heads, "scale": float(options.get("scaling") or head_size**-0.5)},
        dtype=query.dtype,
        shape=(1, tokens, heads * head_size),
        version=1,
    )
    return torch.unflatten(context, 2, (heads, head_size)), None


AttentionInterface.register(_IMPLEMENTATION, _attend)


def _remove_idle_reshapes(graph: ir.Graph) -> None:
    """Splitting into heads and joining them again leaves some."""
    for node in graph:
        if node.op_type == "Reshape" and (given := node.inputs[0]) and given.shape:
            result = node.outputs[0]
            if not given.shape.has_unknown_dim() and given.shape == result.shape and not result.is_graph_output():
                result.replace_all_uses_with(given)
                graph.remove(node, safe=True)


def _finish_with_the_first_token(graph: ir.Graph) -> None:
    """Where the head reads only the first token, the last layer needs the others only as keys and values."""
    narrowed: dict[ir.Node, list[int]] = {}
    """The inputs of each node of which only the first token matters."""
    for node in reversed(graph):
        uses = [use for output in node.outputs for use in output.uses()]
        if _takes_first_token(node):
            narrowed[node] = [0]
        elif uses and _is_row_wise(node) and all(use.idx in narrowed.get(use.node, ()) for use in uses):
            by_token = [index for index, each in enumerate(node.inputs) if _is_by_token(each)]
            narrowed[node] = [0] if node.op_type == _ATTENTION else by_token
    for node, indices in narrowed.items():
        for index in indices:
            if (given := node.inputs[index]) and given.producer() not in narrowed:
                tape = ir.tape.Tape()
                first = tape.op("Gather", [given, tape.op("Constant", [], {"value_ints": [0]})], {"axis": 1})
                graph.insert_before(node, tape.nodes)
                node.replace_input_with(index, first)
        if (result := node.outputs[0]).shape and _is_by_token(result):
            result.shape = ir.Shape([1, 1, result.shape[2]])


def _takes_first_token(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis") != 1 or not _is_by_token(node.inputs[0]):
        return False
    index = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
    return index is not None and index.numpy().tolist() == 0


def _is_row_wise(node: ir.Node) -> bool:
    has_mask = node.op_type == _ATTENTION and len(node.inputs) > 3
    return node.op_type in _ROW_WISE and _is_by_token(node.outputs[0]) and not has_mask


def _is_by_token(value: ir.Value | None) -> bool:
    """[1, tokens, width]"""
    shape = value.shape if value else None
    return shape is not None and len(shape) == 3 and shape[0] == 1 and shape.is_dynamic(1) and shape.is_static(2)
