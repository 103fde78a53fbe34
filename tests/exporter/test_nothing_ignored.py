"""Checkpoints as users edit and save them."""

import json

import numpy as np
import pytest
import sentencepiece
from transformers import AutoConfig

from lazyllm_export import export, pipeline
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.support import context_length
from lazyllm_runtime import LLM, LazyLLMError
from tests.checkpoints import edit_json, last_logits, load_model, make_checkpoint, random_prompt
from tests.hub import cached_hub


def test_yarn_added_to_a_config_unused_layers_and_a_larger_tokenizer(tmp_path, caplog):
    folder = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=2, max_position_embeddings=64, vocab_size=258)
    edit_json(folder / "config.json", rope_parameters={"rope_type": "yarn", "factor": 4.0}, num_hidden_layers=1)
    export(folder, tmp_path / "engines", target="onnxruntime", max_context=256)
    prompt = [token % 258 for token in random_prompt(200)]
    found = LLM(tmp_path / "engines").next_logits(prompt, "dense")
    np.testing.assert_allclose(found, last_logits(load_model(folder), prompt), atol=1e-3)
    assert "has no use for 9 of the tensors in checkpoint, such as model.layers.1." in caplog.text
    assert "the tokenizer has 260 tokens and the embedding only 258" in caplog.text


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, 64),
        ({"rope_type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "dynamic", "factor": 2.0}, 64),
    ],
)
def test_how_far_a_factor_stretches_the_context(rope, limit):
    config = AutoConfig.for_model("llama", max_position_embeddings=64, rope_parameters=rope)
    assert (context_length(config, None), context_length(config, limit)) == (64, limit)
    with pytest.raises(LazyLLMError, match=f"only {limit} positions"):
        context_length(config, limit + 1)


def test_a_checkpoint_with_only_a_sentencepiece_model(tmp_path):
    folder = make_checkpoint(tmp_path, num_hidden_layers=1, tokenizer=False)
    text = "the ferry leaves at nine and the bakery opens at six"
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9), model_writer=file, vocab_size=40, model_type="bpe", minloglevel=2
        )
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)
    assert Checkpoint(str(folder)).tokenizer().backend_tokenizer.encode(text, add_special_tokens=False).ids == expected


def test_a_mistyped_alias_gets_a_suggestion_with_no_network(monkeypatch, tmp_path):
    cached_hub(monkeypatch, tmp_path, {})
    with pytest.raises(LazyLLMError, match=r"did you mean smollm2-135m\?"):
        Checkpoint("smolm2-135")


def test_a_bundle_that_appears_during_the_download_is_not_replaced(checkpoint, tmp_path, monkeypatch):
    def overtaken(*arguments):
        (tmp_path / "engines").mkdir()
        (tmp_path / "engines" / "manifest.json").write_text(json.dumps({"format": "lazyllm-trt bundle"}))

    monkeypatch.setattr(pipeline._Export, "open_weights", overtaken)
    with pytest.raises(LazyLLMError, match="is not empty; --force"):
        export(checkpoint, tmp_path / "engines", target="onnxruntime")
    assert [path.name for path in (tmp_path / "engines").iterdir()] == ["manifest.json"]
