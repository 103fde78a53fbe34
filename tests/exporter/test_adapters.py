"""LoRA adapters, written and applied by PEFT itself."""

import shutil
from dataclasses import fields

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from lazyllm_export import checkpoint as checkpoint_module
from lazyllm_export import export
from lazyllm_export.adapter import _DESCRIPTIVE
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.torch.weightless_model import stored_names, weightless_model
from lazyllm_tools.diff import Diff
from lazyllm_tools.source_model import source_model
from tests.checkpoints import VOCAB, edit_json, last_logits, load_model, make_checkpoint, random_prompt
from tests.hub import cached_hub

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = random_prompt(20)
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def make_adapter(base, folder, config, added_tokens=0):
    """Returns the fine-tuned model's logits."""
    model = load_model(base)
    if added_tokens:
        model.resize_token_embeddings(VOCAB + added_tokens, mean_resizing=False)
    model = get_peft_model(model, config).eval()
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=bool(added_tokens))
    with torch.no_grad():
        return last_logits(model, PROMPT)


def merged_logits(folder):
    """From the tensors as the exporter reads them, without the time that tracing takes."""
    checkpoint = Checkpoint(str(folder))
    checkpoint.open_weights()
    model = weightless_model(checkpoint.config, torch.float32, "eager")
    weights = {
        name: torch.cat([*checkpoint.read_blocks(stored)]).float()
        for name, stored in stored_names(model, checkpoint.tensors).items()
    }
    with torch.no_grad():
        return torch.func.functional_call(model, weights, torch.tensor([PROMPT]), tie_weights=False).logits[0, -1]


@pytest.fixture
def base(tmp_path):
    return make_checkpoint(tmp_path / "base", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("settings", "lora", "added_tokens"),
    [
        ({"stored_dtype": torch.bfloat16}, {"target_modules": "all-linear", "r": 4, "lora_alpha": 9}, 0),
        ({}, {**ATTENTION, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.*q_proj": 3}}, 0),
        ({"attention_bias": True}, {**ATTENTION, "bias": "all", "modules_to_save": ["norm"]}, 0),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}, 0),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}, 0),
        ({"tie_word_embeddings": True}, {**ATTENTION, "modules_to_save": ["embed_tokens"]}, 0),
        ({"tie_word_embeddings": True}, ATTENTION, 3),
        ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj"]}, 0),
    ],
    ids=["bfloat16", "patterns", "biases", "tied head", "tied embedding", "a trained copy", "new tokens", "transposed"],
)
def test_the_merged_tensors_are_the_fine_tuned_model(tmp_path, monkeypatch, settings, lora, added_tokens):
    monkeypatch.setattr(checkpoint_module, "_BLOCK_ELEMENTS", 1000)
    base = make_checkpoint(tmp_path / "base", num_hidden_layers=2, **settings)
    expected = make_adapter(base, tmp_path / "adapter", LoraConfig(**lora), added_tokens)
    assert np.abs(expected[:VOCAB] - last_logits(load_model(base), PROMPT)).max() > 0.05
    np.testing.assert_allclose(merged_logits(tmp_path / "adapter"), expected, atol=1e-4)


def test_an_adapter_beside_its_base_is_exported_and_diffed(base, tmp_path):
    plain = shutil.copytree(base, tmp_path / "plain")
    expected = make_adapter(plain, base, LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"]))
    export(base, tmp_path / "engines", target="onnxruntime", threads=1)
    np.testing.assert_allclose(LLM(tmp_path / "engines").next_logits(PROMPT, "dense"), expected, atol=1e-3)
    report = Diff(tmp_path / "engines", str(base), None, None).compare(None, "paper")
    assert (report.reference, report.faults) == ("PEFT with base", [])
    assert Diff(tmp_path / "engines", str(plain), None, None).compare(None, "dense").faults[0].stage == "layer_00"


def test_an_adapter_on_the_hub_takes_its_weights_and_tokenizer_from_its_base(base, tmp_path, monkeypatch):
    expected = make_adapter(base, tmp_path / "adapter", LoraConfig(**ATTENTION))
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="someone/base")
    (tmp_path / "adapter" / "chat_template.jinja").write_text("tuned")
    cached_hub(monkeypatch, tmp_path / "hub", {"someone/base": base, "someone/tuned": tmp_path / "adapter"})
    np.testing.assert_allclose(merged_logits("someone/tuned"), expected, atol=1e-4)
    assert Checkpoint("someone/tuned").tokenizer().chat_template == "tuned"


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (LoraConfig(**ATTENTION, use_dora=True), {}, "sets use_dora"),
        (IA3Config(**ATTENTION, feedforward_modules=[]), {}, "kind IA3"),
        (LoraConfig(**ATTENTION), {"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
        (LoraConfig(**ATTENTION), {"a_later_invention": 2}, "sets a_later_invention"),
        (LoraConfig(**ATTENTION), {"r": 3}, "do not fit a rank of 3"),
        (LoraConfig(**ATTENTION), {"base_model_name_or_path": None}, "base_model_name_or_path cannot be used"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(base, tmp_path, config, changes, message):
    make_adapter(base, tmp_path / "adapter", config)
    edit_json(tmp_path / "adapter" / "adapter_config.json", **changes)
    with pytest.raises(LazyLLMError, match=message):
        merged_logits(tmp_path / "adapter")


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_raw_state_dict_is_merged(base, tmp_path, is_whole):
    folder, config = (
        tmp_path / "adapter",
        LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["norm"]),
    )
    expected = make_adapter(base, folder, config)
    state = PeftModel.from_pretrained(load_model(base), folder).state_dict()
    kept = {name: each.clone() for name, each in state.items() if is_whole or ".default" in name}
    save_file(kept, folder / "adapter_model.safetensors")
    np.testing.assert_allclose(merged_logits(folder), expected, atol=1e-4)


def test_keys_that_only_describe_the_training_are_passed_over(base, tmp_path):
    expected = make_adapter(base, tmp_path / "adapter", LoraConfig(**ATTENTION))
    keys = "unsloth_training_method unsloth_fixed training_args trained_by transformers_version _commit_hash notes"
    keys += " lora_dtype"
    edit_json(tmp_path / "adapter" / "adapter_config.json", **dict.fromkeys(keys.split(), "some"), loraplus_lr_ratio=16)
    np.testing.assert_allclose(merged_logits(tmp_path / "adapter"), expected, atol=1e-4)
    assert [each.name for each in fields(LoraConfig) if _DESCRIPTIVE.search(each.name)] == ["peft_version"]


def rewrite(path, change):
    save_file(dict(change(name, each.clone()) for name, each in load_file(path).items()), path, {"format": "pt"})


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_quantised_base_is_named_with_the_way_to_give_another(base, tmp_path, is_stated):
    expected = make_adapter(base, tmp_path / "adapter", LoraConfig(**ATTENTION))
    packed = shutil.copytree(base, tmp_path / "base-bnb-4bit")
    rewrite(
        packed / "model.safetensors", lambda name, each: (name, each.byte().view(-1, 1) if "proj" in name else each)
    )
    if is_stated:
        edit_json(packed / "config.json", quantization_config={"load_in_4bit": True})
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(packed))
    with pytest.raises(LazyLLMError, match=r"base-bnb-4bit cannot be used: .*quanti.* set base_model_name_or_path"):
        merged_logits(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(base))
    np.testing.assert_allclose(merged_logits(tmp_path / "adapter"), expected, atol=1e-4)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("base_model.model.", "base_model.model.module."),
        lambda name: name.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    ],
    ids=["compiled", "compiled, then DDP", "DDP within PEFT", "each layer"],
)
def test_a_wrappers_prefix_is_dropped_by_the_export_and_by_its_reference(base, tmp_path, wrapped):
    plain = last_logits(load_model(base), PROMPT)
    tuned = make_adapter(base, tmp_path / "adapter", LoraConfig(**ATTENTION))
    for path in base / "model.safetensors", tmp_path / "adapter" / "adapter_model.safetensors":
        rewrite(path, lambda name, tensor: (wrapped(name), tensor))
    for folder, expected in (base, plain), (tmp_path / "adapter", tuned):
        np.testing.assert_allclose(merged_logits(folder), expected, atol=1e-4)
        (checkpoint := Checkpoint(str(folder))).open_weights()
        reference = source_model(checkpoint).requires_grad_(False)
        np.testing.assert_allclose(last_logits(reference, PROMPT), expected, atol=1e-4)


def test_another_prefix_is_named_and_a_weight_under_two_names_is_refused(base, tmp_path):
    make_adapter(base, tmp_path / "adapter", LoraConfig(**ATTENTION))
    weights = load_file(base / "model.safetensors")
    for path in base / "model.safetensors", tmp_path / "adapter" / "adapter_model.safetensors":
        rewrite(path, lambda name, tensor: (f"student.{name}", tensor))
    for folder in base, tmp_path / "adapter":
        with pytest.raises(LazyLLMError, match=r"the prefix 'student\."):
            export(folder, tmp_path / "engines", target="onnxruntime")
    save_file(weights | {"module.lm_head.weight": 2 * weights["lm_head.weight"]}, tmp_path / "both.safetensors")
    (tmp_path / "both.safetensors").replace(base / "model.safetensors")
    with pytest.raises(LazyLLMError, match="is the same weight"):
        merged_logits(base)


def test_no_part_of_an_adapter_is_dropped_in_silence(base, tmp_path, caplog):
    make_adapter(base, base / "step-100", LoraConfig(**ATTENTION))
    Checkpoint(str(base))
    assert "base/step-100 is not merged" in caplog.text

    shallow = make_checkpoint(tmp_path / "shallow", num_hidden_layers=1)
    edit_json(base / "step-100" / "adapter_config.json", base_model_name_or_path=str(shallow))
    with pytest.raises(LazyLLMError, match=r"changes model.layers.1.* which this model lacks"):
        Checkpoint(str(base / "step-100"))

    factors = load_file(base / "step-100" / "adapter_model.safetensors")
    save_file(load_file(shallow / "model.safetensors") | factors, tmp_path / "both.safetensors")
    (tmp_path / "both.safetensors").replace(shallow / "model.safetensors")
    with pytest.raises(LazyLLMError, match="holds an adapter among its weights"):
        merged_logits(shallow)

    shutil.copy(base / "step-100" / "adapter_model.safetensors", base)
    with pytest.raises(LazyLLMError, match=r"but no adapter_config\.json"):
        Checkpoint(str(base))
