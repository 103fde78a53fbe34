"""What TensorRT-RTX reports as it builds a float16 layer with Llama-3-8B's heads. No engine runs."""

import re
from dataclasses import replace
from functools import partial

import onnx
import pytest
import tensorrt_rtx as trt

from lazyllm_export import engines, export
from lazyllm_runtime.backends.onnxruntime.sessions import read_graph
from lazyllm_runtime.backends.tensorrt import build_worker, building
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import half_names
from tests.checkpoints import make_checkpoint

CONTEXT, MIB = 131072, 2**20


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.lines = []

    def log(self, severity, message):
        self.lines += [message] * (severity == trt.ILogger.INFO)

    def sizes(self, name):
        return [int(size) for size in re.findall(rf"^{name} Memory: (\d+)", "\n".join(self.lines), re.MULTILINE)]


LOG = Log()
"""TensorRT keeps the first logger that it is given."""


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its graphs. The tests build the engines, to read the log."""
    folder = tmp_path_factory.mktemp("wide")
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "hidden_size": 256}
    make_checkpoint(
        folder / "checkpoint", num_hidden_layers=1, max_position_embeddings=CONTEXT, initializer_range=0.02, **heads
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines.building, "build_engines", lambda paths, *_: [path.touch() for path in paths.values()])
        export(folder / "checkpoint", folder / "engines", target="tensorrt")
    return Bundle(folder / "engines")


def built_sizes(bundle, context, package, folder):
    """The weights of a layer's two engines, and the scratch memory that they share."""
    LOG.lines.clear()
    for name in half_names(0):
        onnx.save(building.engine_graph(name, partial(read_graph, bundle)), graph := folder / "graph.onnx")
        builder = trt.Builder(LOG)
        network, _parser = build_worker.parse(trt, builder, LOG, str(graph), str(bundle.folder))
        profiles = building.profiles(name, context, replace(bundle.manifest.engines, package=package))
        assert build_worker.build(trt, builder, network, build_worker.configure(trt, builder, network, profiles))
    return sum(LOG.sizes("Total Weights")), max(LOG.sizes("Total Activation"))


def test_weights_are_stored_once_and_scratch_does_not_grow_with_the_context(wide, tmp_path):
    short, long = (built_sizes(wide, context, "tensorrt_rtx", tmp_path) for context in (2048, CONTEXT))
    with_both_profiles = built_sizes(wide, CONTEXT, "tensorrt", tmp_path)
    assert short == long
    for weights, scratch in long, with_both_profiles:
        assert weights == pytest.approx(wide.path("layer_00.safetensors").stat().st_size, rel=0.02)
        assert 0 < scratch < 36 * MIB


@pytest.mark.parametrize(("name", "count"), [("qkv_00", 3), ("mlp_00", 4), ("head", 1)])
def test_matmuls_accumulate_in_float32(wide, name, count):
    nodes = read_graph(wide, name).graph.node
    upcast = {
        node.output[0] for node in nodes if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT
    }
    assert sum(upcast.issuperset(node.input) for node in nodes if node.op_type == "MatMul") == count
