"""Replace a stored layer's experts, which loop over copies of their matrices, by our own operator."""

from onnx import GraphProto, NodeProto

from lazyllm_plugins.cpu_operators import DOMAIN, EXPERT_INPUTS, EXPERT_OUTPUTS, MOST_EXPERT_INPUTS, ROTATION_BLOCK

EXPERTS_DOMAIN = "lazyllm.experts"
IN_FLOATS, IN_W8A8, IN_BLOCKS = EXPERT_NODES = "ExpertMatMul", "ExpertMatMulW8A8", "ExpertMatMulNBits"
"""Their inputs are the rows, their experts, a factor for each of those, and then the stack or its parts."""


def use_native_experts(graph: GraphProto) -> None:
    """For a float32 graph, after `use_integer_matmuls`. A stack of a size that the kernels do not take stays."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.domain == EXPERTS_DOMAIN and _fits(node, *shapes[node.input[3]][1:3]):
            node.domain = DOMAIN
            node.ClearField("attribute")
            if node.op_type == IN_W8A8:
                node.input[0] = node.input[0].removesuffix("levels") + "codes"


def _fits(node: NodeProto, outputs: int, columns: int) -> bool:
    inputs = next((each.i for each in node.attribute if each.name == "K"), columns)
    multiple = ROTATION_BLOCK if node.op_type == IN_W8A8 else EXPERT_INPUTS
    return outputs % EXPERT_OUTPUTS == inputs % multiple == 0 and inputs <= MOST_EXPERT_INPUTS
