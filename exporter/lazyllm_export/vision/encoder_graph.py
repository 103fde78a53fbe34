"""Trace a vision encoder and its connector, for one tile. Its weights are still to be bound."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from lazyllm_export.lowering import tune
from lazyllm_export.tracing import MARKER_DOMAIN, Traced, attention_marker, trace
from lazyllm_runtime.backends.torch.delegated_attention import IMPLEMENTATION, attending_with
from lazyllm_runtime.backends.torch.encoder import encoder_parameters, tile_features
from lazyllm_runtime.backends.torch.weightless_model import weightless_model
from lazyllm_runtime.bundle.manifest import Vision


class _AttentionReached(Exception):
    pass


class _OneRealTile(TorchFunctionMode):
    """A tiled model looks for the blank tiles that pad a batch, which no trace can follow."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            return args[0]
        return [1] if func is Tensor.tolist else func(*args, **kwargs or {})


def trace_encoder(config: PreTrainedConfig, vision: Vision, target: str, dtype: str) -> Traced:
    model = weightless_model(config, getattr(torch, dtype), IMPLEMENTATION)
    pixels = torch.ones(1, 3, vision.tile_size, vision.tile_size)
    for table, rows in _looked_up_rows(model, pixels, vision).items():
        table.register_forward_pre_hook(lambda *_, rows=rows: (rows,))

    def features(pixels: Tensor) -> Tensor:
        with attending_with(attention_marker), _OneRealTile():
            return tile_features(model, pixels, vision.layout)

    traced = trace(model, features, encoder_parameters(model), "features", pixels=(pixels, ""))
    tune(traced.model, target)
    for marker in [node for node in traced.model.graph if node.domain == MARKER_DOMAIN]:
        _lower_attention(marker, target)
    traced.model.opset_imports.pop(MARKER_DOMAIN, None)
    NameFixPass()(traced.model)
    return traced


def _looked_up_rows(model: Any, pixels: Tensor, vision: Vision) -> dict[nn.Module, Tensor]:
    """By table of positions. They are the same for every tile, and ONNX has no operators for working them out."""
    found: dict[nn.Module, Tensor] = {}

    def stop(*_: object) -> Tensor:
        raise _AttentionReached

    with ExitStack() as stack, attending_with(stop), suppress(_AttentionReached):
        for table in (each for each in model.modules() if isinstance(each, nn.Embedding)):
            stack.enter_context(table.register_forward_pre_hook(lambda own, given: found.update({own: given[0]})))
        tile_features(model, pixels, vision.layout)
    return found


def _lower_attention(marker: ir.Node, target: str) -> None:
    """Every patch sees every other."""
    assert marker.graph is not None
    settings, tape = {name: each.value for name, each in marker.attributes.items()}, ir.tape.Tape()
    if target != "tensorrt":
        attributes = {"num_heads": settings["heads"], "scale": settings["scale"]}
        context = tape.op("MultiHeadAttention", marker.inputs, attributes, domain="com.microsoft")
    else:
        split, joined = (
            tape.op("Constant", [], {"value_ints": [0, 0, -1, *last]}) for last in ([settings["head_size"]], [])
        )
        swap = {"perm": [0, 2, 1, 3]}
        by_head = [tape.op("Transpose", [tape.op("Reshape", [each, split])], swap) for each in marker.inputs]
        attended = tape.op("Attention", by_head, {"scale": settings["scale"]})
        context = tape.op("Reshape", [tape.op("Transpose", [attended], swap), joined])
    ir.convenience.replace_nodes_and_values(marker.graph, marker, [marker], tape.nodes, marker.outputs, [context])
