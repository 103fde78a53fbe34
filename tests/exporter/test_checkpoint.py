"""Checkpoints in older formats, from strangers, and from the Hub."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.torch import load_file

from lazyllm_export import export
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime import LazyLLMError
from tests.checkpoints import edit_json
from tests.commands import command


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def tensors(checkpoint_copy):
    """Taken out of `checkpoint_copy`."""
    found = {name: tensor.clone() for name, tensor in load_file(checkpoint_copy / "model.safetensors").items()}
    (checkpoint_copy / "model.safetensors").unlink()
    return found


def test_bin_shards_of_either_format_give_the_same_bundle(checkpoint_copy, tensors, bundle, tmp_path):
    shard_of = {name: "old.bin" if "mlp" in name else "new.bin" for name in tensors}
    for shard in "old.bin", "new.bin":
        own = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        torch.save(own, checkpoint_copy / shard, _use_new_zipfile_serialization=shard == "new.bin")
    (checkpoint_copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    export(checkpoint_copy, tmp_path / "out", target="onnxruntime")
    for path in bundle.glob("*.safetensors"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_bin_file_is_never_run(checkpoint_copy, tensors, tmp_path, zipped):
    content = tensors | {"extra": Touches(tmp_path / "ran")}
    torch.save(content, checkpoint_copy / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(LazyLLMError, match=r"pytorch_model\.bin.*never run"):
        Checkpoint(str(checkpoint_copy)).open_weights()
    assert not (tmp_path / "ran").exists()


def test_code_beside_a_checkpoint_is_never_run(checkpoint_copy, tmp_path, caplog):
    (checkpoint_copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.LlamaConfig", "AutoModelForCausalLM": "own.LlamaForCausalLM"}
    edit_json(checkpoint_copy / "config.json", auto_map=auto_map)
    edit_json(checkpoint_copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Slow", "own.Fast"]})
    export(checkpoint_copy, tmp_path / "out", target="onnxruntime")
    assert "auto_map) is never run" in caplog.text
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors"])
def test_an_index_cannot_name_a_file_elsewhere(checkpoint_copy, tensors, shard):
    index = {"weight_map": dict.fromkeys(tensors, shard)}
    (checkpoint_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LazyLLMError, match="outside the folder"):
        Checkpoint(str(checkpoint_copy)).open_weights()


def test_a_checkpoint_with_no_weights_names_what_is_read(checkpoint_copy, tensors):
    with pytest.raises(LazyLLMError, match=r"model\.safetensors or pytorch_model\.bin"):
        Checkpoint(str(checkpoint_copy)).open_weights()


def test_a_revision_is_resolved_once_so_that_every_file_is_of_one_commit(checkpoint_copy, tmp_path, monkeypatch):
    snapshot, asked = checkpoint_copy.rename(tmp_path / "0123abcd"), []

    def download(name, revision, allow_patterns):
        asked.append((name, revision))
        if revision == "v9":
            raise RevisionNotFoundError.__new__(RevisionNotFoundError)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Checkpoint("Qwen3-8B", "v1").open_weights()
    assert asked == [("Qwen/Qwen3-8B", "v1"), ("Qwen/Qwen3-8B", "0123abcd")]
    with pytest.raises(LazyLLMError, match="no branch, tag or commit 'v9'"):
        export("qwen3-8b", tmp_path / "out", revision="v9")
    with pytest.raises(LazyLLMError, match="is a folder"):
        export(snapshot, tmp_path / "out", revision="v1")


def test_offline_with_nothing_cached_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    status, _, errors = command("lazyllm-export", "--model", "gpt2", "--out", tmp_path / "out")
    assert (status, errors.count("\n")) == (1, 1)
    assert "unset HF_HUB_OFFLINE" in errors
