import pytest

from lazyllm_export import export, model_graphs
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from tests.checkpoints import edit_json, load_model, make_checkpoint
from tests.families import FAMILIES
from tests.family_checks import assert_is_the_model, assert_matches, assert_near_in_float16

GEMMA4 = {"head_dim": 16, "global_head_dim": 16, "layer_types": ["full_attention"] * 3}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 260}


def family_checkpoint(family, folder, **changes):
    settings = {"num_hidden_layers": 3, **FAMILIES.get(family, {}), **changes}
    return make_checkpoint(folder / "checkpoint", family=family, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_and_the_reference(family, tmp_path, monkeypatch):
    checkpoint, bundle = family_checkpoint(family, tmp_path), tmp_path / "engines"
    export(checkpoint, bundle, target="onnxruntime")
    assert_is_the_model(bundle, checkpoint, load_model(checkpoint), monkeypatch)


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "gpt2"])
def test_a_family_builds_for_tensorrt(family, tmp_path):
    checkpoint, bundle = family_checkpoint(family, tmp_path), tmp_path / "engines"
    export(checkpoint, bundle, target="tensorrt", dtype="float32" if family == "qwen2" else "float16")
    assert Bundle(bundle).path("mlp_01.engine").read_bytes()[1:4] == b"trt"
    check = assert_matches if family == "qwen2" else assert_near_in_float16
    check(LLM(bundle, device="cpu"), load_model(checkpoint))


def test_a_norm_that_scales_in_float32_runs_in_float16(tmp_path):
    checkpoint = family_checkpoint("gemma2", tmp_path, num_hidden_layers=2)
    export(checkpoint, tmp_path / "engines", target="onnxruntime", dtype="float16")
    assert_near_in_float16(LLM(tmp_path / "engines"), load_model(checkpoint))


def test_longrope_is_refused_where_its_frequencies_would_change(tmp_path):
    with pytest.raises(LazyLLMError, match="max_context is 101, but longrope changes its frequencies past 100"):
        export(family_checkpoint("phi3", tmp_path), tmp_path / "engines", max_context=101)


def test_a_kind_of_layer_is_traced_once(tmp_path, monkeypatch):
    traced, trace_layer = [], model_graphs.trace_layer
    monkeypatch.setattr(model_graphs, "trace_layer", lambda *given: traced.append(given[1]) or trace_layer(*given))
    export(family_checkpoint("gemma2", tmp_path, num_hidden_layers=6), tmp_path / "engines", target="onnxruntime")
    assert traced == [0, 1]
    assert [each.sliding_window for each in Bundle(tmp_path / "engines").manifest.attention] == [8, 0] * 3


@pytest.mark.parametrize(
    ("family", "settings", "feature"),
    [
        ("jetmoe", {"kv_channels": 16}, "mixture of experts .* ExpertsInterface"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 8}, "per-layer inputs"),
        ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 1}, "share keys and values"),
        ("mamba", {}, "state-space"),
        (
            "jamba",
            {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
            "scan_forward.*state-space",
        ),
        ("minimax", {"head_dim": 16}, "layer 1 .*linear_attention.* only Gated DeltaNet"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 1}, "these sizes"),
        ("openai-gpt", {}, "AttentionInterface"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(family, settings, feature, tmp_path):
    with pytest.raises(LazyLLMError, match=feature):
        export(family_checkpoint(family, tmp_path, **settings), tmp_path / "engines")
    assert not (tmp_path / "engines").exists()


def test_a_setting_that_the_family_does_not_read_refuses_nothing(checkpoint_copy, model):
    strays = {"num_experts": 8, "mamba_d_state": 16, "use_alibi": True, "alibi": True, "num_kv_shared_layers": 2}
    edit_json(checkpoint_copy / "config.json", **strays, audio_config={"layers": 2}, text_config={"layers": 2})
    assert Checkpoint(str(checkpoint_copy)).model.num_parameters() == model.num_parameters()
