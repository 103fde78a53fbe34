"""Turn a W8A8 graph's Q/DQ pairs into the CPU's integer kernels."""

from onnx import GraphProto, NodeProto, TensorProto, helper

from lazyllm_plugins.cpu_operators import DOMAIN, ROTATION_BLOCK

_SMOOTHING = ".smoothing"


def use_integer_matmuls(graph: GraphProto, native: bool) -> None:
    """With `native`, our operator rounds the inputs. Nodes that are no longer needed stay."""
    producers = {name: node for node in graph.node for name in node.output}
    for smoothing in [tensor for tensor in graph.initializer if tensor.name.endswith(_SMOOTHING)]:
        wide, steps, codes, levels, one, zero = (
            f"{smoothing.name}/{name}" for name in ("wide", "steps", "codes", "levels", "one", "zero")
        )
        # The kernels want unsigned inputs.
        producers[zero].attribute[0].t.CopyFrom(helper.make_tensor(zero, TensorProto.UINT8, [], [128]))
        if native and smoothing.dims[0] % ROTATION_BLOCK == 0:
            rounding = helper.make_node("QuantiseRows", [wide, smoothing.name], [codes, steps], domain=DOMAIN)
            producers[steps].CopyFrom(rounding)
            graph.node.remove(producers[codes])
        for matmul in [node for node in graph.node if levels in node.input and node.op_type == "MatMul"]:
            weight, scales = producers[matmul.input[1]].input
            matmul.CopyFrom(_integer_matmul([codes, weight, one, scales, zero], matmul.output[0]))


def _integer_matmul(inputs: list[str], output: str) -> NodeProto:
    return helper.make_node("MatMulIntegerToFloat", inputs, [output], domain="com.microsoft")
