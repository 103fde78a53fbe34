import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

from lazyllm_export import checkpoint as checkpoint_module
from lazyllm_export import export
from lazyllm_runtime import LLM
from lazyllm_runtime.backends.onnxruntime.integer_matmuls import use_integer_matmuls
from lazyllm_runtime.bundle import Bundle, w8a8
from lazyllm_tools.diff import Diff
from tests.checkpoints import last_logits, load_model, make_checkpoint, random_prompt
from tests.exporter.test_quantisation import relative_error, with_stored_weights

PROMPT = random_prompt(150)  # Long enough for attention in integers.
LOUD_ERROR = 0.08
"""Rounding moves each of 15 random matmuls by up to 2%, and their errors add as squares."""


def exported(checkpoint, folder, **options):
    export(checkpoint, folder / "engines", target="onnxruntime", quantize="w8a8", **options)
    return folder / "engines"


def error_of(bundle, checkpoint, **options):
    return relative_error(
        LLM(bundle, **options).next_logits(PROMPT, "dense"), last_logits(load_model(checkpoint), PROMPT)
    )


@pytest.fixture(scope="module")
def loud_checkpoint(tmp_path_factory):
    """With a loud channel in each MLP's input, and in the values and the keys. The MLPs rotate in blocks of 32."""
    folder = make_checkpoint(
        tmp_path_factory.mktemp("loud"), num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.08
    )
    model = load_model(folder)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[5] *= 300
        layer.mlp.gate_proj.weight.data[:, 5] /= 300
        layer.mlp.up_proj.weight.data[:, 5] /= 300
        attention = layer.self_attn  # Heads 0 and 1 share their keys and values, and RoPE mixes channels 5 and 13.
        attention.v_proj.weight.data[5] *= 1000
        attention.o_proj.weight.data[:, [5, 21]] /= 1000
        attention.k_proj.weight.data[[5, 13]] *= 1000
        attention.q_proj.weight.data[[5, 13, 21, 29]] /= 1000
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def loud_bundle(loud_checkpoint, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint_module, "_BLOCK_ELEMENTS", 1000)  # So that each tensor is read in several pieces.
        return exported(loud_checkpoint, tmp_path_factory.mktemp("w8a8"))


def test_every_matmul_runs_in_integers_with_weights_that_cannot_saturate(loud_bundle):
    manifest = Bundle(loud_bundle).manifest
    assert (manifest.precision, manifest.quantisation.kept) == ("w8a8", [])
    for name, matmuls, native_roundings in ("layer_01", 7, 3), ("head", 1, 1):
        graph = onnx.load(loud_bundle / f"{name}.onnx", load_external_data=False).graph
        use_integer_matmuls(graph, native=True)
        kinds = [node.op_type for node in graph.node]
        assert (kinds.count("MatMulIntegerToFloat"), kinds.count("QuantiseRows")) == (matmuls, native_roundings)
    stored = {name: tensor for path in loud_bundle.glob("*.safetensors") for name, tensor in load_file(path).items()}
    peaks = [int(tensor.int().abs().max()) for name, tensor in stored.items() if name.endswith(".codes")]
    assert len(peaks) == 2 * 7 + 1
    assert 2 * 255 * max(peaks) < 2**15


@pytest.mark.parametrize("native", ["0", "1"])
def test_a_loud_channel_does_little_harm(loud_bundle, loud_checkpoint, native, monkeypatch):
    monkeypatch.setenv("LAZYLLM_NATIVE", native)
    assert error_of(loud_bundle, loud_checkpoint) < LOUD_ERROR


def test_the_torch_back_end_computes_with_the_stored_weights(loud_bundle, loud_checkpoint):
    expected = last_logits(with_stored_weights(loud_checkpoint, loud_bundle), PROMPT)
    np.testing.assert_allclose(LLM(loud_bundle, backend="torch").next_logits(PROMPT, "dense"), expected, atol=1e-3)
    assert error_of(loud_bundle, loud_checkpoint, backend="torch") < LOUD_ERROR


def test_diff_passes_it_and_fails_it_against_another_checkpoint(loud_bundle, loud_checkpoint, tmp_path):
    assert Diff(loud_bundle, str(loud_checkpoint), None, None).compare(None, "paper").faults == []
    other = make_checkpoint(tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    assert (
        "off the checkpoint's" in Diff(loud_bundle, str(other), None, None).compare(None, "dense").faults[0].description
    )


def test_a_matrix_that_would_suffer_stays_in_floating_point_in_that_layer_alone(tmp_path, caplog):
    """Two huge columns that cancel, since their inputs are equal."""
    model = load_model(checkpoint := make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=2))
    layer = model.model.layers[0]
    model.model.embed_tokens.weight.data[:, 1] = model.model.embed_tokens.weight.data[:, 0]
    layer.input_layernorm.weight.data[:2] = 1
    layer.self_attn.q_proj.weight.data[:, :2] += torch.tensor([300, -300])
    model.save_pretrained(checkpoint)
    bundle = exported(checkpoint, tmp_path)
    assert Bundle(bundle).manifest.quantisation.kept == ["model.layers.0.self_attn.q_proj.weight"]
    assert "model.layers.0.self_attn.q_proj.weight stays in float32: int8 would move its output by" in caplog.text
    assert error_of(bundle, checkpoint) < 0.15


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"family": "gpt2", "tokenizer": False}, "float32"),
        ({"family": "qwen2", "intermediate_size": 75}, "float16"),
    ],
    ids=["transposed matrices and no tokenizer", "biases, an odd width and float16"],
)
def test_other_families(tmp_path, settings, dtype):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1, initializer_range=0.08, **settings)
    bundle = exported(checkpoint, tmp_path, dtype=dtype)
    assert Bundle(bundle).manifest.quantisation.kept == []
    assert max(error_of(bundle, checkpoint), error_of(bundle, checkpoint, backend="torch")) < 0.06
    assert Diff(bundle, str(checkpoint), None, None).compare(None, "dense").faults == []


@pytest.mark.parametrize("inputs", [1, 24, 128])
def test_smoothing_and_rotation_cancel(inputs):
    torch.manual_seed(inputs)
    weight, smoothing = torch.randn(40, inputs), torch.rand(1, inputs) + 0.5
    weight[0] = 0
    restored = w8a8.dequantise(w8a8.quantise(weight, smoothing) | {"smoothing": smoothing})
    assert relative_error(restored, weight) < 0.02
    assert relative_error(w8a8.rounded_input(weight, smoothing), weight) < 0.01
