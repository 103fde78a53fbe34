"""What TensorRT-RTX reports as it builds a float16 layer with Llama-3-8B's heads. No engine runs."""

import re
from dataclasses import replace

import onnx
import pytest
import tensorrt_rtx as trt

from lazyllm_export import engine_worker, engines, export
from lazyllm_runtime.bundle import Bundle
from tests.checkpoints import make_checkpoint

CONTEXT, MIB = 32768, 2**20
CACHE_BYTES = 2 * 8 * CONTEXT * 128 * 2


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
    folder = tmp_path_factory.mktemp("wide")
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "hidden_size": 256}
    make_checkpoint(
        folder / "checkpoint", num_hidden_layers=1, max_position_embeddings=CONTEXT, initializer_range=0.02, **heads
    )
    export(folder / "checkpoint", folder / "engines", target="tensorrt")
    return Bundle(folder / "engines")


def test_both_profiles_fuse_attention_store_the_weights_once_and_bound_their_scratch(wide):
    builder = trt.Builder(LOG)
    network, _parser = engine_worker.parse(trt, builder, LOG, str(wide.path("layer_00.onnx")))
    kinds = [attention.causal_kind for attention in engine_worker.attentions(trt, network)]
    assert kinds == [trt.CausalMaskKind.NONE, trt.CausalMaskKind.LOWER_RIGHT]
    profiles = engines.profiles("layer_00", wide.manifest.shape, replace(wide.manifest.engines, package="tensorrt"))
    plan, fused = engine_worker.build(trt, builder, network, engine_worker.configure(trt, builder, network, profiles))
    assert plan is not None
    assert fused
    assert LOG.sizes("Total Weights") == [pytest.approx(wide.path("layer_00.safetensors").stat().st_size, rel=0.02)]
    chunks, single_row = LOG.sizes("Max Scratch")
    assert single_row < CACHE_BYTES + MIB
    assert chunks < 3.5 * CACHE_BYTES


@pytest.mark.parametrize(("name", "count"), [("layer_00", 7 + 2), ("head", 1)])
def test_attention_and_matmuls_accumulate_in_float32(wide, name, count):
    nodes = onnx.load(wide.path(f"{name}.onnx"), load_external_data=False).graph.node
    upcast = {
        node.output[0] for node in nodes if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT
    }
    sums = [node for node in nodes if node.op_type in ("MatMul", "Attention")]
    assert sum(upcast.issuperset(node.input[:3]) for node in sums) >= count


def test_a_build_whose_attention_is_not_fused_says_so(tmp_path, caplog):
    export(
        make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1), tmp_path / "out", target="tensorrt", dtype="fp32"
    )
    assert "attention is not fused in 1 of the layers" in caplog.text
