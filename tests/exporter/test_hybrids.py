"""Models that mix attention with recurrent layers. tests/runtime/test_recurrent_states.py has the engine's part."""

import numpy as np
import pytest
import torch

from lazyllm_export import export
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.onnxruntime.recurrences import NativeRecurrences
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.diff import Diff
from tests.checkpoints import last_logits, load_model, random_prompt
from tests.engines import ManualRun, Recorder, backend_of, record_calls, tune, watching
from tests.family_checks import assert_a_prefix_is_reused, assert_near_in_float16
from tests.hybrids import HYBRIDS, hybrid_checkpoint
from tests.schedules import assert_follows_reference, cuts

CUTS = {"cuts": cuts((1, 0.6), (3, 0.3)), "scorers": [{"window": 4, "pool": 3}], "revive": 0}


def assert_a_batch_is_the_model(llm, model, monkeypatch):
    """The longest prompt has several of every back end's chunks, and the shortest less than a convolution's reach."""
    tune(llm, monkeypatch, chunk_rows=90)
    run, calls = ManualRun(llm), record_calls(llm, monkeypatch)
    with watching(llm, Recorder()) as recorder:
        generations = [run.add(random_prompt(length, length), 4, "dense") for length in (1, 2, 2, 31, 101)]
        run.finish()
    assert any(len(set(rows)) > 2 for _, rows in calls) and any(len(rows) > 3 for _, rows in calls)
    found = {id(sequence.prompt): steps.logits for sequence, steps in recorder.sequences.items()}
    for each in generations:
        expected = model(torch.tensor([[*each.prompt.token_ids, *each.generated[:-1]]])).logits[0, -4:]
        np.testing.assert_allclose(found[id(each.prompt)], expected, atol=2e-4, rtol=0)
        assert each.generated == expected.argmax(1).tolist()


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_family_matches_transformers_and_the_reference(family, tmp_path, monkeypatch):
    checkpoint, bundle = hybrid_checkpoint(tmp_path / "checkpoint", family), tmp_path / "engines"
    export(checkpoint, bundle, target="onnxruntime")
    model, manifest = load_model(checkpoint), Bundle(bundle).manifest
    assert (manifest.format_version, manifest.attending(range(5))) == (4, [1, 3])
    llms = [LLM(bundle, threads=2), LLM(bundle, backend="torch")]
    assert isinstance(backend_of(llms[0])._recurrences, NativeRecurrences) == (family != "qwen3_next")
    assert_follows_reference(llms[0], model, CUTS, length=24, steps=4)
    assert_a_prefix_is_reused(bundle)
    monkeypatch.setenv("LAZYLLM_NATIVE", "0")
    for llm in *llms, LLM(bundle, threads=1):
        assert_a_batch_is_the_model(llm, model, monkeypatch)
    assert Diff(bundle, str(checkpoint), None, None).compare(None, None).faults == []


def test_engines_build_and_their_graphs_are_the_model(tmp_path):
    types = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    checkpoint, bundle = hybrid_checkpoint(tmp_path / "checkpoint", "granitemoehybrid", **types), tmp_path / "engines"
    export(checkpoint, bundle, target="tensorrt")
    assert all(Bundle(bundle).path(f"{half}_00.engine").read_bytes()[1:4] == b"trt" for half in ("qkv", "mlp"))
    assert_near_in_float16(LLM(bundle, device="cpu"), load_model(checkpoint))


def test_quantising_spares_the_taps_and_the_gates(tmp_path, caplog):
    checkpoint, bundle = hybrid_checkpoint(tmp_path / "checkpoint", "qwen3_5_text"), tmp_path / "engines"
    export(checkpoint, bundle, target="onnxruntime", quantize="int8")
    stored = Bundle(bundle).path("layer_00.safetensors").read_bytes()
    assert b"in_proj_qkv.weight.codes" in stored and b"in_proj_a.weight.codes" not in stored
    assert "stays in" not in caplog.text
    expected = last_logits(load_model(checkpoint), prompt := random_prompt(50))
    assert np.corrcoef(LLM(bundle).next_logits(prompt, "dense"), expected)[0, 1] > 0.99


def test_a_convolution_with_another_activation_is_refused(tmp_path):
    with pytest.raises(LazyLLMError, match="activation 'gelu'"):
        export(hybrid_checkpoint(tmp_path / "checkpoint", "qwen3_5_text", hidden_act="gelu"), tmp_path / "engines")
