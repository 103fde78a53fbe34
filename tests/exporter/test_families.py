import numpy as np
import pytest
import torch

from lazyllm_export import export, model_graphs
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.diff import Diff
from tests.checkpoints import last_logits, load_model, make_checkpoint, random_prompt
from tests.engines import ManualRun, Recorder, tune, watching
from tests.families import FAMILIES
from tests.methods import DOCUMENTS, assert_answer_follows_reference, assert_critiprefill_follows_reference
from tests.schedules import assert_follows_reference, cuts

WINDOWED_SCORES = {"cuts": cuts((0, 0.5)), "scorers": [{"window": 6, "pool": 3}], "revive": 4}


def family_checkpoint(family, folder, **changes):
    settings = {"num_hidden_layers": 3, **FAMILIES.get(family, {}), **changes}
    return make_checkpoint(folder / "checkpoint", family=family, **settings)


def assert_matches(llm, model):
    prompt = random_prompt(50)
    np.testing.assert_allclose(llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, pad_token_id=0)
    assert llm.generate(prompt, 10, "dense").token_ids == expected[0, len(prompt) :].tolist()
    assert assert_follows_reference(llm, model, cuts((0, 0.5), (1, 0.2)), length=32, steps=8) > 0
    assert_follows_reference(llm, model, WINDOWED_SCORES, length=32, steps=5)


def assert_batches_change_nothing(llm):
    jobs = [
        (random_prompt(5 + 11 * seed, seed), 6, policy) for seed, policy in enumerate(["dense", WINDOWED_SCORES] * 2)
    ]
    alone, run = [llm.generate(*job).token_ids for job in jobs], ManualRun(llm)
    generations = [run.add(*job) for job in jobs]
    run.finish()
    assert [each.generated for each in generations] == alone


def assert_methods_follow_references(llm, model):
    assert_critiprefill_follows_reference(llm, model)
    assert_answer_follows_reference(llm, model, documents=DOCUMENTS[:2])


def assert_near_in_float16(llm, model):
    prompt = random_prompt(50)
    np.testing.assert_allclose(llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=0.05, rtol=0)
    run = ManualRun(llm)
    with watching(llm, Recorder()) as recorder:
        generations = [run.add(prompt[:length], 2, "dense") for length in (20, 50)]
        run.finish()
    for generation, steps in zip(generations, recorder.sequences.values(), strict=True):
        expected = last_logits(model, [*generation.prompt.token_ids, generation.generated[0]])
        np.testing.assert_allclose(steps.logits[1], expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_and_the_reference(family, tmp_path, monkeypatch):
    checkpoint, bundle = family_checkpoint(family, tmp_path), tmp_path / "engines"
    export(checkpoint, bundle, target="onnxruntime")
    model = load_model(checkpoint)
    for backend in "onnxruntime", "torch":
        llm = LLM(bundle, backend=backend, threads=1)
        tune(llm, monkeypatch, chunk_rows=21)
        assert_matches(llm, model)
        assert_methods_follow_references(llm, model)
        assert_batches_change_nothing(llm)
    for source in str(checkpoint), None:
        assert Diff(bundle, source, None, None).compare(None, {"cuts": cuts((0, 0.4))}).faults == []


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "phi3", "gemma3_text", "gpt2"])
def test_a_family_builds_for_tensorrt(family, tmp_path):
    checkpoint, bundle = family_checkpoint(family, tmp_path), tmp_path / "engines"
    export(checkpoint, bundle, target="tensorrt", dtype="float32" if family == "qwen2" else "float16")
    assert Bundle(bundle).path("layer_01.engine").read_bytes()[1:4] == b"trt"
    check = assert_matches if family == "qwen2" else assert_near_in_float16
    check(LLM(bundle, device="cpu"), load_model(checkpoint))


def test_a_norm_that_scales_in_float32_runs_in_float16(tmp_path):
    checkpoint = family_checkpoint("gemma2", tmp_path, num_hidden_layers=2)
    export(checkpoint, tmp_path / "engines", target="onnxruntime", dtype="float16")
    assert_near_in_float16(LLM(tmp_path / "engines"), load_model(checkpoint))


def test_soft_capping_is_refused_for_tensorrt(tmp_path):
    with pytest.raises(LazyLLMError, match=r"soft-capping.*--target onnxruntime"):
        export(family_checkpoint("gemma2", tmp_path, num_hidden_layers=1), tmp_path / "engines", target="tensorrt")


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
        ("mixtral", {"num_local_experts": 2}, "mixture of experts"),
        ("qwen3_moe", {"num_experts": 2, "moe_intermediate_size": 8, "num_experts_per_tok": 1}, "mixture of experts"),
        ("mamba", {}, "state-space"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, "'conv'"),
        ("openai-gpt", {}, "AttentionInterface"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(family, settings, feature, tmp_path):
    with pytest.raises(LazyLLMError, match=feature):
        export(family_checkpoint(family, tmp_path, **settings), tmp_path / "engines")
    assert not (tmp_path / "engines").exists()
