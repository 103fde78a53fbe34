"""Quantised matmuls with the same input become one. For a single row, starting each costs as much as a small one."""

from itertools import pairwise

from onnx import GraphProto, NodeProto, TensorProto, helper

from lazyllm_runtime.backends.onnxruntime.nodes import external_span


def pack_matmuls(graph: GraphProto) -> None:
    """Where their weights lie one after another in the file, as the exporter writes them, so that none is copied."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    by_input: dict[str, list[NodeProto]] = {}
    for node in graph.node:
        if node.op_type == "MatMulNBits":
            by_input.setdefault(node.input[0], []).append(node)
    for group in by_input.values():
        parts = [[weights[name] for name in names] for names in zip(*(node.input[1:] for node in group), strict=True)]
        if len(group) > 1 and all(
            external_span(one).stop == external_span(two).start for part in parts for one, two in pairwise(part)
        ):
            _pack(graph, group, parts)


def _pack(graph: GraphProto, group: list[NodeProto], parts: list[list[TensorProto]]) -> None:
    """The first node and its weights grow to cover the others."""
    first, *others = group
    outputs, widths = [node.output[0] for node in group], [tensor.dims[0] for tensor in parts[0]]
    for part in parts:
        (length,) = (entry for entry in part[0].external_data if entry.key == "length")
        length.value = str(sum(len(external_span(tensor)) for tensor in part))
        part[0].dims[0] = sum(widths)
    (width,) = (attribute for attribute in first.attribute if attribute.name == "N")
    width.i = sum(widths)
    packed = first.output[0] = f"{outputs[0]}/packed"
    for node in others:
        graph.node.remove(node)
    place = list(graph.node).index(first) + 1
    graph.node.insert(place, helper.make_node("Split", [packed, f"{packed}/widths"], outputs, axis=-1))
    graph.initializer.append(helper.make_tensor(f"{packed}/widths", TensorProto.INT64, [len(widths)], widths))
