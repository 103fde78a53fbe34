"""Make a traced graph multiply int8 activations by int8 weights, as Q/DQ pairs, which both targets take."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from lazyllm_export.expert_nodes import never_quantised, nodes_by_stack, replace_stack
from lazyllm_export.tracing import Traced
from lazyllm_runtime.backends.onnxruntime.native_experts import IN_W8A8
from lazyllm_runtime.bundle.quantisation import CODES, SCALES
from lazyllm_runtime.bundle.w8a8 import MOST_ACTIVATION, SMOOTHING, rotation

# TensorRT takes only constant scales, so each row is divided by its own step first. The runtime finds `codes`, `levels`
# and `steps` by their names: see integer_matmuls.py.
_ROUNDING = """
<ir_version: 11, opset_import: ["": 23]>
rounding (rows, smoothing, rotation) => (levels, steps) {{
    wide = Cast <to = 1> (rows)
    smoothed = Mul(wide, smoothing)
    block_shape = Constant <value_ints = [-1, {block}]> ()
    blocks = Reshape(smoothed, block_shape)
    rotated_blocks = MatMul(blocks, rotation)
    shape = Shape(smoothed)
    rotated = Reshape(rotated_blocks, shape)
    magnitudes = Abs(rotated)
    last_axis = Constant <value_ints = [-1]> ()
    peaks = ReduceMax(magnitudes, last_axis)
    least = Constant <value_float = 1e-20> ()
    positive_peaks = Max(peaks, least)
    most = Constant <value_float = {most}.0> ()
    steps = Div(positive_peaks, most)
    scaled = Div(rotated, steps)
    one = Constant <value_float = 1.0> ()
    zero = Constant <value = int8 {{0}}> ()
    codes = QuantizeLinear(scaled, one, zero)
    levels = DequantizeLinear(codes, one, zero)
}}
"""


@dataclass(frozen=True)
class Matrix:
    name: str
    transposed: bool
    """Whether it is stored as [inputs, outputs], as GPT-2's are."""


def matrix_groups(traced: Traced) -> list[list[Matrix]]:
    """Those that can be quantised, grouped by their input."""
    return [list(group) for group in _matmuls_by_input(traced).values()]


def with_w8a8_matmuls(traced: Traced, names: Collection[str]) -> Traced:
    """A copy, since layers of one kind may differ in which matrices are quantised."""
    traced = traced.copy()
    for group in _matmuls_by_input(traced).values():
        rounded = None
        for matrix, matmul in group.items():
            if matrix.name in names:
                weight = traced.weights.pop(matrix.name)
                assert weight.shape is not None
                inputs, outputs = weight.shape.numpy()[:: 1 if matrix.transposed else -1]
                rounded = rounded or _round_input(traced, matmul, matrix.name, inputs)
                codes = _add_part(traced, f"{matrix.name}.{CODES}", ir.DataType.INT8, inputs, outputs)
                scales = _add_part(traced, f"{matrix.name}.{SCALES}", ir.DataType.FLOAT, outputs)
                _replace_matmul(matmul, weight, *rounded, codes, scales)
    for name, node in nodes_by_stack(traced).items():
        if name in names:
            shape = (traced.weights.pop(name).shape or ir.Shape([])).numpy()
            levels, steps = _round_input(traced, node, name, shape[2])
            codes = _add_part(traced, f"{name}.{CODES}", ir.DataType.INT8, *shape)
            scales = _add_part(traced, f"{name}.{SCALES}", ir.DataType.FLOAT, *shape[:2])
            replace_stack(node, IN_W8A8, levels, [codes, scales, steps])
    for tidy in RemoveUnusedNodesPass(), NameFixPass():
        tidy(traced.model)
    return traced


def _matmuls_by_input(traced: Traced) -> dict[ir.Value | None, dict[Matrix, ir.Node]]:
    """In the graph's order. A weight with any other use is left out."""
    groups: dict[ir.Value | None, dict[Matrix, ir.Node]] = {}
    eligible = traced.weights.keys() - never_quantised(traced)
    for node in traced.model.graph:
        if node.op_type not in ("MatMul", "FusedMatMul", "Gemm") or (weight := node.inputs[1]) is None:
            continue
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        transposed = not settings.get("transB")
        if (source := weight.producer()) and source.op_type == "Transpose" and len(weight.uses()) == 1:
            weight, transposed = source.inputs[0] or weight, not transposed
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if is_plain and weight.name in eligible and len(weight.shape or ()) == 2 and len(weight.uses()) == 1:
            groups.setdefault(node.inputs[0], {})[Matrix(weight.name, transposed)] = node
    return groups


def _add_part(traced: Traced, name: str, dtype: ir.DataType, *shape: int) -> ir.Value:
    traced.weights[name] = ir.val(name, dtype, shape)
    return traced.weights[name]


def _round_input(traced: Traced, matmul: ir.Node, name: str, inputs: int) -> tuple[ir.Value, ir.Value]:
    smoothing = _add_part(traced, f"{name}.{SMOOTHING}", ir.DataType.FLOAT, inputs)
    matrix = rotation(inputs).numpy()
    constant = ir.node("Constant", [], {"value": ir.tensor(np.ascontiguousarray(matrix))})
    body = ir.from_onnx_text(_ROUNDING.format(block=len(matrix), most=MOST_ACTIVATION)).graph
    (levels, steps), nodes = body.outputs, list(body)
    body.outputs.clear()
    body.remove(nodes)
    for value, given in zip(body.inputs, (matmul.inputs[0], smoothing, constant.outputs[0]), strict=True):
        assert given is not None
        value.replace_all_uses_with(given)
    for node in nodes:
        node.outputs[0].name = f"{smoothing.name}/{node.outputs[0].name}"
    traced.model.graph.insert_before(matmul, [constant, *nodes])
    return levels, steps


def _replace_matmul(
    matmul: ir.Node, weight: ir.Value, levels: ir.Value, steps: ir.Value, codes: ir.Value, scales: ir.Value
) -> None:
    assert matmul.graph is not None and weight.dtype is not None
    tape = ir.tape.Tape()
    product = tape.op("MatMul", [levels, tape.op("DequantizeLinear", [codes, scales], {"axis": 1})])
    result = tape.op("Cast", [tape.op("Mul", [product, steps])], {"to": int(weight.dtype)})
    for bias in filter(None, matmul.inputs[2:]):
        result = tape.op("Add", [result, bias])
    ir.convenience.replace_nodes_and_values(matmul.graph, matmul, [matmul], tape.nodes, matmul.outputs, [result])
