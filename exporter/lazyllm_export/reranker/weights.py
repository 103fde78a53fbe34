"""Give a traced cross-encoder its weights: W8A8 matrices, as the layers have, and an int8 embedding table."""

from importlib.resources import files

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor

from lazyllm_export.reranker.cross_encoder import CrossEncoder
from lazyllm_export.smoothing import Smoothing
from lazyllm_export.tracing import Traced
from lazyllm_export.w8a8_matmuls import matrix_groups, with_w8a8_matmuls
from lazyllm_runtime.bundle import w8a8
from lazyllm_runtime.bundle.quantisation import CODES, SCALES

_QUESTION = "What does the text say, and when did it happen?"


@torch.no_grad()
def with_int8_weights(encoder: CrossEncoder, traced: Traced) -> ir.Model:
    weights: dict[str, Tensor] = dict(encoder.model.named_parameters())
    factors = _smoothing_factors(encoder, traced)
    traced = with_w8a8_matmuls(traced, factors)
    for name, smoothing in factors.items():
        parts = w8a8.quantise(weights[name], smoothing) | {w8a8.SMOOTHING: smoothing.flatten()}
        weights |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    table = encoder.model.get_input_embeddings().weight
    for name, value in traced.weights.items():
        if weights[name] is table:
            _look_up_in_int8(traced.model.graph, value, table)
        else:
            value.const_value = _tensor(weights[name], name)
            traced.model.graph.register_initializer(value)
    NameFixPass()(traced.model)
    return traced.model


def _smoothing_factors(encoder: CrossEncoder, traced: Traced) -> dict[str, Tensor]:
    """By matrix. The head's, which are Gemms on one row, cost nothing and stay in float32."""
    of_head = {each.name for node in traced.model.graph if node.op_type == "Gemm" for each in node.inputs if each}
    groups = [group for group in matrix_groups(traced) if not any(each.name in of_head for each in group)]
    text = files("lazyllm_export").joinpath("smoothing_text.txt").read_text(encoding="utf-8")
    pair = encoder.tokenizer(_QUESTION, text, truncation=True, max_length=encoder.window, return_tensors="pt")
    smoothing = Smoothing()
    smoothing.watch(encoder.model, groups, encoder.model.get_parameter)
    encoder.model(**pair)
    return smoothing.factors


def _look_up_in_int8(graph: ir.Graph, weight: ir.Value, table: Tensor) -> None:
    """With a scale for each token."""
    scales = torch.maximum(table.amax(1, True), -table.amin(1, True)).clamp(1e-20) / 127
    parts = {CODES: (table / scales).round_().to(torch.int8), SCALES: scales}
    stored = [ir.val(name := f"{weight.name}.{part}", const_value=_tensor(parts[part], name)) for part in parts]
    graph.initializers.pop(weight.name or "", None)
    for value in stored:
        graph.register_initializer(value)
    for lookup in weight.consumers():
        tape = ir.tape.Tape()
        codes, own_scales = (tape.op("Gather", [each, lookup.inputs[1]]) for each in stored)
        rows = tape.op("Mul", [tape.op("Cast", [codes], {"to": int(ir.DataType.FLOAT)}), own_scales])
        ir.convenience.replace_nodes_and_values(graph, lookup, [lookup], tape.nodes, lookup.outputs, [rows])


def _tensor(tensor: Tensor, name: str) -> ir.TensorProtocol:
    return ir.tensor(tensor.detach().contiguous().numpy(), name=name)
