"""The forms of the operations that are not kernels: the ONNX function bodies, and those in torch or NumPy."""

import onnx_ir as ir
import onnxruntime
import pytest
import torch

from lazyllm_plugins.graphs import importance_graph, merge_graph, top_k_graph
from lazyllm_plugins.operations import Importance, TopK
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.paged.tiles import TiledAttention
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.backends.torch.selection import TorchSelection
from tests.plugins.attention_cases import check_attention
from tests.plugins.kernel_cases import CASES, CHECKS, DTYPES, check_importance


def with_one_head(inputs):
    """The top_k graph wraps its node in a mean over heads and a gather; these inputs pass through both unchanged."""
    values, places = inputs
    return [values[None], torch.arange(len(values)).numpy(), places]


def run_onnx(operation, inputs, outputs):
    dtype = inputs[0].dtype.name
    if isinstance(operation, Importance):
        model = importance_graph(dtype, inputs[0].shape[1], *inputs[2].shape[1:], operation)
    elif isinstance(operation, TopK):
        model, inputs = top_k_graph(1), with_one_head(inputs)
    else:
        model = merge_graph(dtype, *inputs[0].shape)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {value.name: array for value, array in zip(session.get_inputs(), inputs, strict=True)}
    for output, result in zip(outputs, session.run(None, feed), strict=True):
        output[...] = result


def run_torch(operation, inputs, outputs):
    if isinstance(operation, TopK):
        function, inputs = TorchSelection().top_k, with_one_head(inputs)
    else:
        function = TorchSelection().merge
    function(*map(torch.from_numpy, [*inputs, *outputs]))


@pytest.mark.parametrize("run", [run_onnx, run_torch])
@pytest.mark.parametrize(("check", "dtype"), [case for case in CASES if "bfloat16" not in case])
def test_references_match_numpy(run, check, dtype):
    CHECKS[check](run, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_importance_graph_matches_numpy(dtype):
    check_importance(run_onnx, dtype)


@pytest.mark.parametrize("memory", [Memory(), TorchMemory(torch.device("cpu"))], ids=["numpy", "torch"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_tiled_attention_matches_plain_attention(memory, dtype):
    check_attention(memory, TiledAttention(memory), dtype)
