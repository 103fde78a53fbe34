"""The language model alone, from checkpoints that also take images or sound."""

import numpy as np
import pytest
import transformers
from transformers import AutoConfig, AutoModelForMultimodalLM

from lazyllm_export import export
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.diff import Diff
from lazyllm_tools.export_command import export_bundle
from tests.checkpoints import last_logits, load_model, make_checkpoint, random_prompt
from tests.families import rope
from tests.vision_checkpoints import chat, inputs_of, picture


def test_a_decoder_that_transformers_has_only_inside_its_model(tmp_path, caplog):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    whole = {"vision_config": vision | {"deepstack_visual_indexes": [0]}, "tie_word_embeddings": True}
    text = {"num_hidden_layers": 2, "head_dim": 16, **rope("default", mrope_section=[4, 2, 2])}
    folder, bundle = make_checkpoint(tmp_path / "model", family="qwen3_vl", whole=whole, **text), tmp_path / "engines"
    export_bundle(str(folder), str(bundle), "onnxruntime", no_calibrate=True, text_only=True)
    assert "no use for" not in caplog.text
    prompt, model = random_prompt(50), load_model(folder, AutoModelForMultimodalLM)
    for backend in "onnxruntime", "torch":
        found = LLM(bundle, backend=backend).next_logits(prompt, "dense")
        np.testing.assert_allclose(found, last_logits(model, prompt), atol=1e-3, rtol=0)
    for source in str(folder), None:
        assert Diff(bundle, source, None, None).compare(None, "paper").faults == []


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_a_chat_has_the_processors_tokens_though_its_template_takes_only_parts(vision, family, tmp_path):
    own = vision(family)
    export(own.checkpoint, tmp_path / "engines", target="onnxruntime", text_only=True)
    assert not any(role.startswith("encoder") for role in Bundle(tmp_path / "engines").manifest.files)
    llm, expected = LLM(tmp_path / "engines"), own.model(**inputs_of(own.processor, chat("Which ferry?"))).logits[0, -1]
    np.testing.assert_allclose(llm.next_logits([{"role": "user", "content": "Which ferry?"}]), expected, atol=1e-3)
    with pytest.raises(LazyLLMError, match="reads only text"):
        llm.generate(chat(picture(), "What is it?"))


def test_the_check_sees_a_whole_model_that_changes_the_logits(vision, tmp_path, monkeypatch):
    folder, forward = vision("llava").checkpoint, transformers.LlavaForConditionalGeneration.forward

    def halved(*arguments, **options):
        (output := forward(*arguments, **options)).logits /= 2
        return output

    monkeypatch.setattr(transformers.LlavaForConditionalGeneration, "forward", halved)
    with pytest.raises(LazyLLMError, match="head differs from the checkpoint's own code"):
        export(folder, tmp_path / "engines", target="onnxruntime", text_only=True)


def test_the_end_tokens_may_be_the_whole_models(tmp_path):
    AutoConfig.for_model("gemma3", eos_token_id=[1, 106]).save_pretrained(tmp_path)
    assert Checkpoint(str(tmp_path), text_only=True).end_token_ids() == [1, 106]


@pytest.mark.parametrize(
    ("family", "text_only", "message"),
    [
        ("qwen2_audio", False, "takes sound.*--text-only"),
        ("mllama", True, "even with --text-only"),
        ("qwen3_5", False, "--text-only"),
    ],
)
def test_what_is_left_is_refused_by_name(family, text_only, message, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(LazyLLMError, match=message):
        export(tmp_path / "model", tmp_path / "engines", text_only=text_only)
