"""Run one written graph in float32, whatever its dtype and target, so that a check of it can be strict."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, helper, numpy_helper

_HALVES = TensorProto.FLOAT16, TensorProto.BFLOAT16


class WidenedGraph:
    """It takes caches of any length. Its weights are mapped, and never copied for longer than a call."""

    def __init__(self, path: Path, load_as_written: bool) -> None:
        model = onnx.load_from_string(path.read_bytes())
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.enable_cpu_mem_arena = False
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        if load_as_written:  # Widening would hide a mix of types.
            ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        _widen(model.graph)
        self._session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, **inputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        results = self._session.run(None, {each.name: inputs[each.name] for each in self._session.get_inputs()})
        return {each.name: result for each, result in zip(self._session.get_outputs(), results, strict=True)}


def _widen(graph: GraphProto) -> None:
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.ClearField("shape")
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    codes = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    for node in graph.node:
        if codes & {*node.input, *node.output}:  # W8A8 rounds its inputs with a scale of 1.
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen(attribute.g)
            elif attribute.t.data_type in _HALVES:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
            elif attribute.name == "to" and attribute.i in _HALVES:
                attribute.i = TensorProto.FLOAT
            elif attribute.name == "accuracy_level":
                attribute.i = 1
    for tensor in graph.initializer:
        if tensor.data_type in _HALVES:
            graph.node.insert(0, helper.make_node("Cast", [f"{tensor.name}/half"], [tensor.name], to=TensorProto.FLOAT))
            tensor.name += "/half"
