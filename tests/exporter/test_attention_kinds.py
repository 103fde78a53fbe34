"""Attention sinks, and layers that differ in their heads."""

import json

import numpy as np
import pytest
from transformers import AutoModelForMultimodalLM

from lazyllm_export import export
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.whole_model import as_language_model
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import manifest_from_json
from tests.checkpoints import edit_tensors, last_logits, load_model, make_checkpoint, random_prompt
from tests.family_checks import (
    assert_a_prefix_is_reused,
    assert_batches_change_nothing,
    assert_is_the_model,
)

LAYERS = {"num_hidden_layers": 3, "sliding_window": 8, "head_dim": 16}
LAYERS |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Its experts are transposed, have biases, and have a gate of their own."""
    folder, settings = tmp_path_factory.mktemp("gpt_oss"), {"num_local_experts": 4, "num_experts_per_tok": 2}
    source = make_checkpoint(folder / "model", family="gpt_oss", **LAYERS, **settings)
    edit_tensors(source, lambda tensors: [each.mul_(8).add_(2) for name, each in tensors.items() if "sinks" in name])
    export(source, folder / "engines", target="onnxruntime")
    return source, folder / "engines", load_model(source)


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    """Its full layers have one KV head of 512, whose keys serve as values."""
    folder = tmp_path_factory.mktemp("gemma4")
    text = {"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    text |= {"hidden_size_per_layer_input": 0, "pad_token_id": 0, **LAYERS}
    source = make_checkpoint(folder / "model", family="gemma4", whole={"image_token_id": 3}, **text)
    # With a scale of 1, heads this wide would attend to one token alone.
    edit_tensors(source, lambda tensors: [each.mul_(0.1) for name, each in tensors.items() if "q_norm" in name])
    export(source, folder / "engines", target="onnxruntime", text_only=True)
    config = Checkpoint(str(source), text_only=True).config
    model = as_language_model(load_model(source, AutoModelForMultimodalLM), config)
    model.config = model.get_decoder().config  # The references switch the attention through it.
    return source, folder / "engines", model


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4"])
def test_it_matches_transformers_and_the_references(family, request, monkeypatch):
    source, bundle, model = request.getfixturevalue(family)
    assert_is_the_model(bundle, source, model, monkeypatch)
    for backend in "onnxruntime", "torch":
        assert_a_prefix_is_reused(bundle, backend=backend)
    monkeypatch.setenv("LAZYLLM_NATIVE", "0")
    assert_batches_change_nothing(stock := LLM(bundle, threads=1))
    prompt = random_prompt(50)
    np.testing.assert_allclose(stock.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)


def test_the_manifest_has_each_layers_own(gpt_oss, gemma4, bundle):
    with_sinks, uneven = (Bundle(each[1]).manifest for each in (gpt_oss, gemma4))
    assert list(with_sinks.attention[2].sinks) == gpt_oss[2].get_parameter("model.layers.2.self_attn.sinks").tolist()
    assert [uneven.heads_of(layer) for layer in range(3)] == [(4, 2, 16), (4, 1, 512), (4, 1, 512)]
    assert [each.format_version for each in (with_sinks, uneven, Bundle(bundle).manifest)] == [3, 3, 2]


@pytest.mark.parametrize("change", [{"sinks": [0.0]}, {"heads": [4, 2]}, {"heads": [4, 2, 32]}, {"heads": [4, 0, 16]}])
def test_sinks_or_heads_that_do_not_fit_the_shape_are_named(bundle, change):
    content = json.loads((bundle / "manifest.json").read_text())
    content["attention"][0] |= change
    with pytest.raises(ValueError, match="attention includes"):
        manifest_from_json(content)


def test_a_wider_head_is_refused_by_name(tmp_path):
    source = make_checkpoint(tmp_path / "model", num_hidden_layers=1, head_dim=520, tokenizer=False)
    with pytest.raises(LazyLLMError, match="head size of 520 is not supported; the limit is 512"):
        export(source, tmp_path / "engines")
