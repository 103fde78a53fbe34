"""Cut a stored layer into the two graphs on either side of its attention or recurrence. Neither knows of a cache."""

from collections.abc import Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from lazyllm_runtime.backends.onnxruntime.nodes import branches, needed_for, queries_graph, substitute
from lazyllm_runtime.backends.onnxruntime.stored_recurrence import RECURRENCE_DOMAIN, is_recurrent, recurrence_node


def part_of(stored: ModelProto, name: str) -> ModelProto:
    """The graph `name`, from the one that it is stored in, which is taken apart."""
    cuts = {"queries": queries_graph, "qkv": _qkv_graph, "mlp": _mlp_graph}
    if is_recurrent(stored.graph):
        cuts = {"qkv": _before_recurrence, "mlp": _after_recurrence}
    return cut(stored) if (cut := cuts.get(name.partition("_")[0])) else stored


def _qkv_graph(layer: ModelProto) -> ModelProto:
    """states, rows, positions -> queries, keys, values"""
    projections, _ = _around_attention(layer.graph)
    element, heads, head_size = _layout(layer.graph, "queries")
    kv_heads = _layout(layer.graph, "key_cache")[1]
    nodes = [*layer.graph.node]  # They include a reshape to `queries`.
    outputs = [helper.make_tensor_value_info("queries", element, ["count", heads, head_size])]
    for name, projection in zip(("keys", "values"), projections, strict=True):
        nodes += _reshape(projection, [-1, kv_heads, head_size], name)
        outputs.append(helper.make_tensor_value_info(name, element, ["count", kv_heads, head_size]))
    return _part(layer, nodes, [], outputs)


def _mlp_graph(layer: ModelProto) -> ModelProto:
    """states, rows, context -> hidden. It is the output projection and all that follows."""
    _, result = _around_attention(layer.graph)
    element, heads, head_size = _layout(layer.graph, "queries")
    context = helper.make_tensor_value_info("context", element, ["count", heads, head_size])
    return _after(layer, result, context, heads * head_size)


def _before_recurrence(layer: ModelProto) -> ModelProto:
    """states, rows -> inputs, taps, and any gates"""
    nodes, outputs = [*layer.graph.node], []
    for name, given in zip(("inputs", "taps", "gates"), recurrence_node(layer.graph).input[:-2], strict=False):
        rows, *sizes = _sizes(layer.graph, given)[name != "taps" :]
        nodes += _reshape(given, [-1, *sizes], name)
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows or "count", *sizes]))
    return _part(layer, nodes, [], outputs)


def _after_recurrence(layer: ModelProto) -> ModelProto:
    """states, rows, context -> hidden"""
    result = recurrence_node(layer.graph).output[0]
    width = _sizes(layer.graph, result)[-1]
    return _after(layer, result, helper.make_tensor_value_info("context", TensorProto.FLOAT, ["count", width]), width)


def _after(layer: ModelProto, result: str, context: ValueInfoProto, width: int) -> ModelProto:
    """What follows `result`, with `context` in its place."""
    nodes = [node for node in layer.graph.node if result not in node.output]
    substitute(nodes, {result: "context/flat"})
    nodes = [*_reshape("context", [1, -1, width], "context/flat"), *nodes]
    return _part(layer, nodes, [context], [value for value in layer.graph.output if value.name == "hidden"])


def _sizes(graph: GraphProto, name: str) -> list[int]:
    """0 for the number of rows."""
    (value,) = (value for value in graph.value_info if value.name == name)
    return [size.dim_value for size in value.type.tensor_type.shape.dim]


def _around_attention(graph: GraphProto) -> tuple[Sequence[str], str]:
    """The names of the keys and values that it is given, and of its result. All are [1, count, width]."""
    writers = {name: node for node in graph.node for name in node.output}
    if (attention := writers["key_cache_out"]).op_type == "If":
        return branches(attention)[0].node[-1].input[1:3], attention.output[0]
    # Bundles for TensorRT whose engines held attention spelled it out, under these names.
    return [writers[name].input[0] for name in ("key_rows", "value_rows")], "context"


def _layout(graph: GraphProto, name: str) -> tuple[int, int, int]:
    """The element type, heads and head size of the queries or a cache."""
    (kind,) = (value.type.tensor_type for value in (*graph.input, *graph.output) if value.name == name)
    return kind.elem_type, kind.shape.dim[1].dim_value, kind.shape.dim[-1].dim_value


def _reshape(source: str, shape: list[int], result: str) -> list[NodeProto]:
    constant = helper.make_node("Constant", [], [f"{result}/shape"], value_ints=shape)
    return [constant, helper.make_node("Reshape", [source, *constant.output], [result])]


def _part(
    layer: ModelProto, nodes: list[NodeProto], inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]
) -> ModelProto:
    nodes, read = needed_for([value.name for value in outputs], nodes, "states")
    graph = helper.make_graph(
        nodes,
        "half",
        [value for value in (*layer.graph.input, *inputs) if value.name in read],
        outputs,
        [tensor for tensor in layer.graph.initializer if tensor.name in read],
    )
    functions = [each for each in layer.functions if each.domain != RECURRENCE_DOMAIN]
    return helper.make_model(graph, ir_version=layer.ir_version, opset_imports=layer.opset_import, functions=functions)
