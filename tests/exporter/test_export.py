import json

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import load_file, save_file

from lazyllm_export import export, weights
from lazyllm_runtime import LLM, LazyLLMError
from tests.checkpoints import LAYERS, edit_json, last_logits, load_model, make_checkpoint, random_prompt
from tests.schedules import assert_follows_reference, cuts

VARIANTS = {
    "tied, sharded, bfloat16, llama3 rope": {
        "tie_word_embeddings": True,
        "shard_size": "50KB",
        "stored_dtype": torch.bfloat16,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 20,
        },
    },
    "biases, wide heads, yarn": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 32,
        "num_key_value_heads": 4,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40},
    },
    "one kv head, narrow heads, gelu, linear rope": {
        "num_key_value_heads": 1,
        "head_dim": 8,
        "hidden_act": "gelu",
        "rope_theta": 500.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "heads of an odd size": {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_variants_match_transformers(name, tmp_path):
    folder = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=3, tokenizer=False, **VARIANTS[name])
    export(folder, tmp_path / "Rifé 模型", target="onnxruntime")
    llm, model, prompt = LLM(tmp_path / "Rifé 模型"), load_model(folder), random_prompt(90)
    np.testing.assert_allclose(llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)
    assert assert_follows_reference(llm, model, cuts((0, 0.5), (1, 0.2))) > 0
    with pytest.raises(LazyLLMError, match="no tokenizer"):
        llm.generate("text")
    tied = VARIANTS[name].get("tie_word_embeddings", False)
    assert len(load_file(tmp_path / "Rifé 模型" / "outer.safetensors")) == (2 if tied else 3)


def test_options_and_generation_settings_reach_the_bundle(checkpoint_copy, model, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyllm_export.checkpoint._BLOCK_ELEMENTS", 1000)
    edit_json(checkpoint_copy / "generation_config.json", eos_token_id=[2, 3])
    steps = []
    options = {"target": "onnxruntime", "dtype": "fp16", "max_context": 50}
    export(checkpoint_copy, tmp_path / "out", **options, progress=lambda _, *step: steps.append(step))
    assert steps == [(done, len(steps)) for done in range(len(steps))]
    assert len(steps) > LAYERS
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (manifest["end_token_ids"], manifest["dtype"]) == ([2, 3], "float16")

    llm, prompt = LLM(tmp_path / "out"), random_prompt(40)
    np.testing.assert_allclose(llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=0.05, rtol=0)
    assert llm.generate(prompt, 8, "paper").stats.prompt_computed < 1
    with pytest.raises(LazyLLMError, match=r"51 tokens.*50"):
        llm.generate(random_prompt(51))


def test_graphs_are_valid_and_use_the_fused_kernels(bundle):
    for path in bundle.glob("*.onnx"):
        onnx.checker.check_model(path)
    graph = onnx.load(bundle / "layer_02.onnx").graph
    operations = [node.op_type for node in graph.node]
    assert [operations.count(name) for name in ("RMSNormalization", "RotaryEmbedding", "FusedMatMul")] == [2, 2, 7]
    # No weight (2 axes) or head (4) is transposed. Some versions of transformers transpose the rotary angles (3).
    assert {len(node.attribute[0].ints) for node in graph.node if node.op_type == "Transpose"} <= {3}
    assert {"rows", "positions", "first_slot"} <= {value.name for value in graph.input}


def test_the_aligned_header_is_what_safetensors_reads(bundle, model):
    stored = load_file(bundle / "layer_04.safetensors")
    assert len(stored) == 9
    for name, tensor in stored.items():
        assert torch.equal(tensor, model.get_parameter(name))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_parameters": None, "rope_scaling": {"type": "spiral", "factor": 2.0}}, "'spiral'"),
        ({"intermediate_size": 7}, r"gate_proj.weight has the shape \[96, 64\]"),
        ({"num_hidden_layers": LAYERS + 1}, f"lacks the tensor model.layers.{LAYERS}"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"hidden_act": "unheard of"}, "unheard of"),
    ],
)
def test_unsupported_or_inconsistent_settings_are_refused_by_name(checkpoint_copy, tmp_path, changes, message):
    edit_json(checkpoint_copy / "config.json", **changes)
    with pytest.raises(LazyLLMError, match=message):
        export(checkpoint_copy, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int3"}, "int3"),
        ({"target": "tpu"}, "tpu"),
        ({"max_context": 0}, "max_context"),
        ({"max_context": 161}, "161.*160"),
    ],
)
def test_bad_options_are_named(checkpoint, tmp_path, options, message):
    with pytest.raises(LazyLLMError, match=message):
        export(checkpoint, tmp_path / "out", **options)


def test_bad_paths_and_types_are_named(checkpoint, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for arguments, message in [
        *(({"out": out}, "out must be a path") for out in (None, "", "a\0", "a\udcff")),
        ({"out": tmp_path / "loop"}, "not a folder"),
        ({"model": None}, "model must be"),
        ({"model": checkpoint / "config.json"}, "is a file"),
        ({"progress": True}, "progress"),
        ({"dtype": ["a"]}, "dtype"),
    ]:
        with pytest.raises(LazyLLMError, match=message):
            export(**{"model": checkpoint, "out": tmp_path / "out"} | arguments)


def test_an_untied_model_needs_its_head(checkpoint_copy, tmp_path):
    tensors = load_file(checkpoint_copy / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, checkpoint_copy / "model.safetensors")
    with pytest.raises(LazyLLMError, match=r"lacks the tensor lm_head\.weight"):
        export(checkpoint_copy, tmp_path / "out")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
def test_a_truncated_checkpoint_file_is_named(checkpoint_copy, tmp_path, name):
    (checkpoint_copy / name).write_bytes((checkpoint_copy / name).read_bytes()[:40])
    with pytest.raises(LazyLLMError, match=name.removesuffix(".json")):
        export(checkpoint_copy, tmp_path / "out")


@pytest.mark.parametrize(("value", "message"), [(1e6, "w overflows float16.*--dtype"), (float("nan"), "w holds NaN")])
def test_weights_that_do_not_fit_the_dtype_are_refused(value, message):
    with pytest.raises(LazyLLMError, match=message):
        weights._converted("w", torch.tensor([1.0, value, 2.0]), torch.float16)


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (GatedRepoError.__new__(GatedRepoError), "meta-llama/Llama-2-7b-hf is gated.*hf auth login"),
        (RepositoryNotFoundError.__new__(RepositoryNotFoundError), "check the spelling"),
        (ConnectionError("no route"), "network.*no route"),
    ],
    ids=["gated", "misspelt", "offline"],
)
def test_a_model_that_cannot_be_fetched_says_what_to_do(tmp_path, monkeypatch, failure, advice):
    def refuse(*arguments, **options):
        raise failure

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(LazyLLMError, match=advice):
        export("llama2-7b", tmp_path / "out")
