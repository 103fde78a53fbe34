"""Find a traced layer's experts, and what belongs to them."""

from collections.abc import Sequence

import onnx_ir as ir

from lazyllm_export.recurrences import recurrence_nodes
from lazyllm_export.tracing import Traced
from lazyllm_runtime.backends.onnxruntime.native_experts import EXPERTS_DOMAIN
from lazyllm_runtime.bundle.manifest import Experts


def expert_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.domain == EXPERTS_DOMAIN]


def describe_experts(layers: Sequence[ir.Model]) -> Experts | None:
    firsts = [nodes[0] for nodes in map(expert_nodes, layers) if nodes]
    if not firsts:
        return None
    count, a_token = (max(_size(node.inputs[place], axis) for node in firsts) for place, axis in ((3, 0), (1, 1)))
    return Experts(count, a_token, len(firsts))


def nodes_by_stack(traced: Traced) -> dict[str, ir.Node]:
    """For the stacks that are still in floating point."""
    stacks = ((node.inputs[3], node) for node in expert_nodes(traced.model))
    return {str(stack.name): node for stack, node in stacks if stack is not None and stack.name in traced.parameters}


def replace_stack(node: ir.Node, op_type: str, rows: ir.Value | None, parts: list[ir.Value], **settings: int) -> None:
    assert node.graph is not None
    new = ir.node(op_type, [rows, *node.inputs[1:3], *parts], settings, domain=EXPERTS_DOMAIN)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [new], node.outputs, new.outputs)


def never_quantised(traced: Traced) -> set[str]:
    """The experts' biases, and the routers' weights, whose rounding would send tokens to other experts.

    Likewise a recurrence's taps, and small matrices that only its gates use, whose errors would add up over tokens.
    """
    names: set[str] = set()
    for node in recurrence_nodes(traced.model):
        inputs, *others = (_sources(each) for each in node.inputs if each is not None)
        names |= set().union(*others) - inputs
    for node in expert_nodes(traced.model):
        rows, experts, _, stack = (each for each in node.inputs[:4] if each is not None)
        names |= _sources(experts) - _sources(rows) | {f"{str(stack.name).removesuffix('.codes')}_bias"}
    return names.intersection(traced.parameters)


def _sources(value: ir.Value) -> set[str]:
    """The names of the weights and inputs that it is computed from."""
    seen, waiting = {value}, [value]
    while waiting:
        node = waiting.pop().producer()
        new = {each for each in node.inputs if each is not None} - seen if node else set()
        seen |= new
        waiting += new
    return {str(each.name) for each in seen if not each.producer()}


def _size(value: ir.Value | None, axis: int) -> int:
    assert value is not None and value.shape is not None
    return int(value.shape[axis])  # type: ignore[arg-type]
