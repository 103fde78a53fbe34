import json

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from lazyllm_export import checkpoint as checkpoint_module
from lazyllm_export import export
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.quantisation import BLOCK, dequantise, part_shapes, quantise
from lazyllm_runtime.bundle.weights import stored_weights
from lazyllm_tools.diff import Diff
from tests.checkpoints import last_logits, load_model, make_checkpoint, random_prompt
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def with_stored_weights(checkpoint, bundle):
    model = load_model(checkpoint)
    for name, weight in stored_weights(Bundle(bundle)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(weight.float(), requires_grad=False))
    return model


@pytest.fixture(scope="module")
def tied_checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, initializer_range=0.08)


@pytest.fixture(scope="module", params=[8, 4])
def quantised(request, tied_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint_module, "_BLOCK_ELEMENTS", 1000)  # So that each tensor is written in several pieces.
        export(tied_checkpoint, folder, target="onnxruntime", quantize=f"int{request.param}")
    return folder, request.param


@given(
    st.sampled_from([4, 8]),
    st.booleans(),
    st.integers(1, 5),
    st.sampled_from([0, 1e-20, 1e-3, 1, 1e4]),
    st.sampled_from([0, 0.5, -30]),
)
def test_a_round_trip_moves_no_weight_by_much_more_than_a_step(bits, symmetric, blocks, size, offset):
    weight = (torch.randn(3, blocks * BLOCK, generator=torch.Generator().manual_seed(blocks)) + offset) * size
    weight[0, :BLOCK] = 0
    parts = quantise(weight, bits, symmetric)
    assert {name: tuple(part.shape) for name, part in parts.items()} == part_shapes(weight.shape, bits, symmetric)
    assert (parts["scales"] > 0).all()
    step = 2 * weight.reshape(-1, BLOCK).abs().amax(1) / (2**bits - 2)
    assert ((dequantise(parts) - weight).reshape(-1, BLOCK).abs().amax(1) <= 1.5 * step).all()


def test_every_product_is_quantised_and_the_head_too(quantised):
    folder, bits = quantised
    for graph, count in ("layer_03", 7), ("head", 1):
        nodes = onnx.load(folder / f"{graph}.onnx", load_external_data=False).graph.node
        products = [node for node in nodes if "MatMul" in node.op_type]
        assert [onnx.helper.get_node_attr_value(node, "bits") for node in products] == [bits] * count
    assert json.loads((folder / "manifest.json").read_text())["quantisation"] == {
        "bits": bits,
        "kept": [],
        "activation_bits": 0,
        "fitted": "",
    }
    stored = load_file(folder / "layer_03.safetensors")
    assert stored["model.layers.3.mlp.up_proj.weight.codes"].nbytes == 96 * 64 * bits // 8


def test_stored_weights_are_the_checkpoints_rounded(quantised, tied_checkpoint):
    folder, bits = quantised
    original = load_model(tied_checkpoint).state_dict()
    stored = dict(stored_weights(Bundle(folder)))
    assert stored.keys() == original.keys()
    for name, weight in stored.items():
        if "proj" in name or name == "lm_head.weight":
            assert 0 < relative_error(weight, original[name]) < {8: 0.006, 4: 0.09}[bits]
        else:
            assert torch.equal(weight, original[name])


def test_the_kernels_compute_the_model_with_the_stored_weights(quantised, tied_checkpoint):
    folder, _ = quantised
    model, prompt = with_stored_weights(tied_checkpoint, folder), random_prompt(60)
    # They round activations to eight bits as well.
    assert relative_error(LLM(folder).next_logits(prompt, "dense"), last_logits(model, prompt)) < 0.03
    assert assert_follows_reference(LLM(folder, backend="torch"), model, EDGE_SCHEDULES["adjacent layers"]) > 0


def test_joining_and_packing_change_no_result(quantised, as_stored, monkeypatch):
    monkeypatch.setenv("LAZYLLM_NATIVE", "0")  # So that both have the same attention kernel.
    joined, stored = LLM(quantised[0]), as_stored(quantised[0])
    for policy in "dense", {"cuts": EDGE_SCHEDULES["adjacent layers"]}:
        prompt = random_prompt(50)
        np.testing.assert_allclose(joined.next_logits(prompt, policy), stored.next_logits(prompt, policy), atol=1e-5)
        assert joined.generate(prompt, 12, policy).token_ids == stored.generate(prompt, 12, policy).token_ids


def test_diff_passes_it_and_fails_it_against_another_checkpoint(quantised, tied_checkpoint, checkpoint):
    assert Diff(quantised[0], str(tied_checkpoint), None, None).compare(None, "paper").faults == []
    faults = Diff(quantised[0], str(checkpoint), None, None).compare(None, "paper").faults
    assert "off the checkpoint's" in faults[0].description


def test_diff_allows_for_the_rounding_of_inputs_beside_an_outlier(tmp_path):
    model = load_model(make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=2))
    layer = model.model.layers[1]
    layer.post_attention_layernorm.weight.data[::BLOCK] = 300
    for product in layer.mlp.gate_proj, layer.mlp.up_proj:
        product.weight.data[:, ::BLOCK] = 0
    model.save_pretrained(tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "engines", target="onnxruntime", quantize="int8")
    assert Diff(tmp_path / "engines", None, None, None).compare(None, "dense").faults == []


def test_a_shape_that_does_not_divide_is_kept_and_reported(tmp_path, caplog):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", intermediate_size=80, num_hidden_layers=2, mlp_bias=True)
    export(checkpoint, tmp_path / "engines", target="onnxruntime", quantize="int8")
    assert "model.layers.*.mlp.down_proj.weight stays in float32" in caplog.text
    assert "64 x 80" in caplog.text
    assert Bundle(tmp_path / "engines").manifest.quantisation.kept == ["model.layers.0.mlp.down_proj.weight"]
    logits = LLM(tmp_path / "engines").next_logits(random_prompt(30), "dense")
    assert relative_error(logits, last_logits(load_model(checkpoint), random_prompt(30))) < 0.06


@pytest.mark.parametrize("precision", ["w8a8", "int8", "int4"])
def test_tensorrt_builds_it_and_its_graphs_are_right(precision, tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1)
    export(checkpoint, tmp_path / "engines", target="tensorrt", dtype="float32", quantize=precision)
    assert (tmp_path / "engines" / "mlp_00.engine").stat().st_size > 0
    model, prompt = with_stored_weights(checkpoint, tmp_path / "engines"), random_prompt(30)
    logits = LLM(tmp_path / "engines", device="cpu").next_logits(prompt, "dense")
    assert relative_error(logits, last_logits(model, prompt)) < 0.03
    most_error = {"w8a8": 0.08, "int8": 0.05, "int4": 0.4}[precision]
    assert relative_error(logits, last_logits(load_model(checkpoint), prompt)) < most_error


@pytest.mark.parametrize("value", ["int3", "", 4, True])
def test_another_precision_is_refused_by_name(checkpoint, tmp_path, value):
    known = "w8a8, int8, int4, int4-fit, palette4, palette3"
    with pytest.raises(LazyLLMError, match=f"quantize must be one of {known}, not {value!r}"):
        export(checkpoint, tmp_path / "engines", quantize=value)
