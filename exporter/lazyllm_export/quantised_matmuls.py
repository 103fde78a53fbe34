"""Make a traced graph multiply by block-wise integer weights."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lazyllm_export.expert_nodes import never_quantised, nodes_by_stack, replace_stack
from lazyllm_export.tracing import Traced
from lazyllm_runtime.backends.onnxruntime.native_experts import IN_BLOCKS
from lazyllm_runtime.bundle.quantisation import BLOCK, CODES, SCALES, part_shapes

_INT8_ACTIVATIONS = 4
"""MatMulNBits's `accuracy_level`. At any other, a CPU multiplies in floating point and gains no speed."""


def quantise_matmuls(traced: Traced, bits: int, target: str) -> tuple[list[str], list[str]]:
    """Returns the parameters that became parts, named `parameter.part`, and the matrices that could not."""
    quantised, kept, exempt, stacks = [], [], never_quantised(traced), nodes_by_stack(traced)
    for name, weight in list(traced.weights.items()):
        shape = weight.shape.numpy() if weight.shape else ()
        if len(shape) < 2 or name in exempt:
            continue
        matmuls = _matmuls_with(weight) if len(shape) == 2 else []
        if not (matmuls or name in stacks) or shape[-1] % BLOCK:
            kept.append(name)
            continue
        parts = {
            part: ir.val(f"{name}.{part}", weight.dtype if part == SCALES else ir.DataType.UINT8, part_shape)
            for part, part_shape in part_shapes(shape, bits, symmetric=target == "tensorrt").items()
        }
        if node := stacks.get(name):
            replace_stack(node, IN_BLOCKS, node.inputs[0], list(parts.values()), N=shape[1], K=shape[2], bits=bits)
        elif target == "tensorrt":
            _dequantise_first(weight, parts, bits)
        else:
            for matmul in matmuls:
                _multiply_in_integers(matmul, parts, shape, bits)
        del traced.weights[name]
        traced.weights.update({f"{name}.{part}": value for part, value in parts.items()})
        quantised.append(name)
    RemoveUnusedNodesPass()(traced.model)
    return quantised, kept


def _matmuls_with(weight: ir.Value) -> list[ir.Node]:
    """The nodes `rows @ weight.T`, if the weight has no other use."""
    transposes = weight.consumers()
    if all(_is_linear(node) and node.inputs[1] is weight for node in transposes):
        return list(transposes)
    if any(node.op_type != "Transpose" for node in transposes):
        return []
    uses = [use for node in transposes for use in node.outputs[0].uses()]
    return [node for node, _ in uses] if all((node.op_type, place) == ("MatMul", 1) for node, place in uses) else []


def _is_linear(node: ir.Node) -> bool:
    """What a linear layer becomes if its rows have no batch axis, as a shared expert's."""
    settings = {"transA": 0, "alpha": 1, "beta": 1} | {name: each.value for name, each in node.attributes.items()}
    return node.op_type == "Gemm" and settings == {"transA": 0, "transB": 1, "alpha": 1, "beta": 1}


def _multiply_in_integers(matmul: ir.Node, parts: dict[str, ir.Value], shape: tuple[int, ...], bits: int) -> None:
    settings = {"N": shape[0], "K": shape[1], "bits": bits, "block_size": BLOCK, "accuracy_level": _INT8_ACTIVATIONS}
    node = ir.node("MatMulNBits", [matmul.inputs[0], *parts.values()], settings, domain="com.microsoft")
    nodes = [node, *(ir.node("Add", [node.outputs[0], bias]) for bias in filter(None, matmul.inputs[2:]))]
    assert matmul.graph is not None
    ir.convenience.replace_nodes_and_values(matmul.graph, matmul, [matmul], nodes, matmul.outputs, nodes[-1].outputs)


def _dequantise_first(weight: ir.Value, parts: dict[str, ir.Value], bits: int) -> None:
    """TensorRT fuses this into the matmul, so the weight stays small in the engine."""
    parts[CODES].shape, parts[CODES].dtype = weight.shape, ir.DataType[f"INT{bits}"]
    node = ir.node("DequantizeLinear", list(parts.values()), {"axis": 1, "block_size": BLOCK})
    graph = weight.consumers()[0].graph
    assert graph is not None
    graph.insert_before(graph[0], node)
    weight.replace_all_uses_with(node.outputs[0])
