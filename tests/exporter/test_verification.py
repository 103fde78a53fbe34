"""The export's own check, against faults of the kinds that an unknown family could bring."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from lazyllm_export import export, pipeline
from lazyllm_runtime import LazyLLMError
from tests.checkpoints import make_checkpoint


def wrap(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: change(original, *arguments, **options))


def attention_does_more_than_it_says(monkeypatch):
    def doubled(original, *arguments, scaling, **options):
        return original(*arguments, scaling=scaling * 1.05, **options)

    wrap(monkeypatch, modeling_llama, "eager_attention_forward", doubled)


def a_layer_reads_its_own_number(monkeypatch):
    def scaled(original, self, *arguments, **options):
        output, weights = original(self, *arguments, **options)
        return output / (1 + self.layer_idx), weights

    wrap(monkeypatch, modeling_llama.LlamaAttention, "forward", scaled)


def positions_are_counted_not_read(monkeypatch):
    def counting(original, self, states, position_ids):
        return original(self, states, torch.arange(states.shape[1])[None])

    wrap(monkeypatch, modeling_llama.LlamaRotaryEmbedding, "forward", counting)


def the_mlp_mixes_tokens(monkeypatch):
    wrap(monkeypatch, modeling_llama.LlamaMLP, "forward", lambda original, self, rows: original(self, rows.cumsum(1)))


def the_head_is_written_wrongly(monkeypatch):
    def spoiling(original, checkpoint, weights, dtype, path):
        places = original(checkpoint, weights, dtype, path)
        if "lm_head.weight" in places:
            with path.open("r+b") as file:
                file.seek(places["lm_head.weight"].stop - 128)
                file.write(bytes(128))
        return places

    wrap(monkeypatch, pipeline, "copy_weights", spoiling)


@pytest.mark.parametrize(
    ("fault", "stage", "options"),
    [
        (attention_does_more_than_it_says, "layer_00", {"dtype": "float16"}),
        (a_layer_reads_its_own_number, "layer_01", {"quantize": "int4"}),
        (positions_are_counted_not_read, "layer_00", {}),
        (the_mlp_mixes_tokens, "layer_00", {"target": "tensorrt", "dtype": "bfloat16"}),
        (the_head_is_written_wrongly, "head", {}),
    ],
)
def test_a_mismatch_names_its_stage_and_leaves_no_bundle(fault, stage, options, tmp_path, monkeypatch):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=2, tokenizer=False)
    fault(monkeypatch)
    with pytest.raises(LazyLLMError, match=f"{stage} differs from the checkpoint's own code"):
        export(checkpoint, tmp_path / "engines", **{"target": "onnxruntime"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]
