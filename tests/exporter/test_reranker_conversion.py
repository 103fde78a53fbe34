import shutil
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from lazyllm_export.reranker import conversion
from lazyllm_export.reranker.conversion import convert_reranker
from lazyllm_export.reranker.cross_encoder import UnfitRerankerError
from lazyllm_runtime.planning.reranker import SCORE, Reranker
from lazyllm_runtime.planning.reranker_gpu import GpuGraph
from tests.rerankers import WINDOW, checkpoint_scores, make_cross_encoder

QUESTION = "Which pier?"
PASSAGES = ["Pier 4.", "The keeper oiled the lamp, and wrote down the wind.", "", "zzzz", "12 + 30 = 42; " * 7]
MODERN = {"local_attention": 8, "global_attn_every_n_layers": 2, "bos_token_id": 0, "eos_token_id": 2}


def assert_scores_as_its_checkpoint(files, folder):
    """On the CPU, and by the code that a GPU runs, which pads these passages into one batch."""
    expected = checkpoint_scores(folder, QUESTION, PASSAGES)
    assert np.ptp(expected) > 0.2
    np.testing.assert_allclose(Reranker(files).scores(QUESTION, PASSAGES), expected, atol=0.1 * np.ptp(expected))
    with patch("lazyllm_runtime.backends.torch.memory.require_device", lambda _: torch.device("cpu")):
        as_on_gpu = Reranker(files, "cuda")
    together = as_on_gpu.scores(QUESTION, PASSAGES)
    np.testing.assert_allclose(together, expected, atol=0.1 * np.ptp(expected))
    np.testing.assert_allclose(together, [as_on_gpu.scores(QUESTION, [each])[0] for each in PASSAGES], atol=1e-5)


def assert_runs_on_a_device_without_reading_it(files):
    """A meta tensor has no values to read, and does not mix with the host's tensors."""
    graph = GpuGraph(onnx.load_from_string(files.graph).graph, SCORE, torch.device("meta"))
    scores = graph.on_device([dict.fromkeys(["token_ids", "type_ids"], np.zeros(length, int)) for length in (5, 9)])
    assert (scores.shape, scores.is_meta) == ((2,), True)


def test_the_graph_scores_as_its_checkpoint_does(reranker_files, cross_encoder):
    assert_scores_as_its_checkpoint(reranker_files, cross_encoder)
    assert_runs_on_a_device_without_reading_it(reranker_files)
    record = reranker_files.record
    assert (record.name, record.licence, record.window) == ("tiny-reranker", "mit", WINDOW)


@pytest.mark.parametrize(
    ("family", "settings", "window"),
    [("xlm-roberta", {"num_hidden_layers": 1}, WINDOW - 2), ("modernbert", MODERN, WINDOW)],
)
def test_other_families(family, settings, window, tmp_path, caplog):
    files = convert_reranker(str(make_cross_encoder(tmp_path, family=family, **settings)))
    assert_scores_as_its_checkpoint(files, tmp_path)
    assert files.record.window == window
    if family == "modernbert":
        assert "runs on the CPU" in caplog.text
    else:
        assert_runs_on_a_device_without_reading_it(files)


def test_the_layers_and_the_table_are_int8_and_the_last_layer_asks_for_one_token(reranker_files):
    graph = onnx.load_from_string(reranker_files.graph).graph
    in_int8 = [each.name for each in graph.initializer if each.data_type == onnx.TensorProto.INT8 and each.dims]
    assert len(in_int8) == 2 * 6 + 1
    shapes = {each.name: each.type.tensor_type.shape.dim for each in graph.value_info}
    assert [shapes[node.output[0]][1].dim_value for node in graph.node if node.op_type == "MultiHeadAttention"] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kind": AutoModel}, "an embedding model.*BertModel"),
        ({"num_labels": 3}, "a classifier with 3 labels"),
        ({"family": "llama"}, "a decoder .LlamaForSequenceClassification"),
        ({"vocab_size": 50}, "its embedding only 50"),
    ],
)
def test_a_model_of_another_kind_is_refused_by_name(settings, words, tmp_path):
    with pytest.raises(UnfitRerankerError, match=f"^other cannot be a reranker: .*{words}"):
        convert_reranker(str(make_cross_encoder(tmp_path / "other", **settings)))


@pytest.mark.parametrize(
    ("lost", "words"),
    [("config.json", "no config.json"), ("tokenizer.json", "no tokenizer"), ("model.safetensors", "do not load")],
)
def test_a_missing_file_is_refused(lost, words, cross_encoder, tmp_path):
    (shutil.copytree(cross_encoder, tmp_path / "copy") / lost).unlink()
    with pytest.raises(UnfitRerankerError, match=words):
        convert_reranker(str(tmp_path / "copy"))


@pytest.mark.parametrize(("bias", "words"), [(None, r"lacks classifier\.bias"), (np.nan, "not finite")])
def test_a_missing_or_broken_head_is_refused(bias, words, cross_encoder, tmp_path):
    path = shutil.copytree(cross_encoder, tmp_path / "copy") / "model.safetensors"
    weights = load_file(path)
    own = weights.pop("classifier.bias")
    save_file(weights | ({} if bias is None else {"classifier.bias": own + bias}), path)
    with pytest.raises(UnfitRerankerError, match=words):
        convert_reranker(str(path.parent))


def test_a_graph_that_differs_from_its_checkpoint_is_refused(cross_encoder, monkeypatch):
    trace = conversion.trace_cross_encoder

    def with_a_wrong_scale(encoder):
        traced = trace(encoder)
        for node in traced.model.graph:
            if node.op_type == "MultiHeadAttention":
                node.attributes.add(type(scale := node.attributes["scale"])("scale", scale.type, 2.0))
        return traced

    monkeypatch.setattr(conversion, "trace_cross_encoder", with_a_wrong_scale)
    with pytest.raises(UnfitRerankerError, match=r"tiny-reranker cannot be a reranker: .* differs from its checkpoint"):
        convert_reranker(str(cross_encoder))
