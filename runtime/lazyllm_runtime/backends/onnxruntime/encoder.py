"""The vision encoder on the CPU, with the integer matmuls and the attention that the layers have."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, helper

from lazyllm_plugins.cpu_operators import DOMAIN, operator_library
from lazyllm_runtime.backends.base import Graph
from lazyllm_runtime.backends.onnxruntime.integer_matmuls import use_integer_matmuls
from lazyllm_runtime.backends.onnxruntime.nodes import needed_for
from lazyllm_runtime.backends.onnxruntime.sessions import CPU_PROVIDER, BoundSession, open_model, read_graph
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import ENCODER


def open_encoder(bundle: Bundle, threads: int | None) -> Graph:
    model, manifest = read_graph(bundle, ENCODER), bundle.manifest
    graph, shapes = model.graph, _attention_shapes(model.graph)
    operators = operator_library(shapes[0][2]) if len(shapes) == 1 else None
    use_integer_matmuls(graph, operators is not None)
    feeds = {}
    if operators and manifest.dtype == "float32":
        feeds = _use_native_attention(graph, *shapes[0], in_integers=manifest.quantisation is not None)
    nodes = needed_for(["features"], graph.node, "pixels")[0]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    session = open_model(bundle, model, ENCODER, threads, CPU_PROVIDER, None, [operators])
    return partial(BoundSession(session, ENCODER), **feeds)


def _attention_shapes(graph: GraphProto) -> list[tuple[int, int, int, float]]:
    """The distinct rows, heads, head sizes and scales."""
    shapes, found = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}, set()
    for node in graph.node:
        if node.op_type == "MultiHeadAttention":
            settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            _, rows, width = (size.dim_value for size in shapes[node.output[0]])
            found.add((rows, settings["num_heads"], width // settings["num_heads"], settings["scale"]))
    return list(found)


def _use_native_attention(
    graph: GraphProto, rows: int, heads: int, head_size: int, scale: float, in_integers: bool
) -> dict[str, NDArray[np.generic]]:
    """Returns the inputs that it adds. Rows at one position all see each other. The layers share a scratch cache."""
    feeds: dict[str, NDArray[np.generic]] = {
        "key_cache": np.zeros((1, heads, rows, head_size), np.float32),
        "value_cache": np.zeros((1, heads, rows, head_size), np.float32),
        "positions": np.zeros(rows, np.float32),
        "key_positions": np.zeros(rows, np.float32),
        "settings": np.array([scale, 0, in_integers], np.float32),
        "segments": np.array([[0, 0, rows, 0, 0]]),
    }
    for name, array in feeds.items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
    for node in graph.node:
        if node.op_type == "MultiHeadAttention":
            node.CopyFrom(helper.make_node("Attend", [*node.input, *feeds], node.output, domain=DOMAIN))
    return feeds
