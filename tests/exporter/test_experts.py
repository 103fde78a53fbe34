"""Mixtures of experts, on a model with a dense layer, a shared expert, and a tensor for each expert."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lazyllm_export import export
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.router_ties import settle
from lazyllm_export.shards import StoredTensor
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.onnxruntime import joined
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import Experts
from lazyllm_tools.diff import Diff
from tests.checkpoints import edit_tensors, last_logits, load_model, make_checkpoint, random_prompt
from tests.family_checks import assert_a_prefix_is_reused, assert_is_the_model
from tests.schedules import cuts

SETTINGS = {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 6, "num_experts_per_tok": 2}
SETTINGS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32}
EXPERTS, ROUTER = "model.layers.2.mlp.experts", "model.layers.2.mlp.gate.weight"
PROMPT = random_prompt(50)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("experts"), family="qwen2_moe", **SETTINGS)


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    @cache
    def made(quantize=None):
        export(source, folder := tmp_path_factory.mktemp("bundle") / "engines", target="onnxruntime", quantize=quantize)
        return folder

    return made


def test_it_matches_transformers_and_the_references(source, exported, monkeypatch):
    assert Bundle(exported()).manifest.experts == Experts(count=6, a_token=2, layers=2)
    assert_is_the_model(exported(), source, load_model(source), monkeypatch)
    assert_a_prefix_is_reused(exported())


@pytest.mark.parametrize(("quantize", "most_bytes"), [("w8a8", 1.1), ("int4", 0.7)])
def test_experts_are_quantised_and_routers_are_not(source, exported, quantize, most_bytes, monkeypatch):
    stored = load_file(exported(quantize) / "layer_02.safetensors")
    assert sum(each.nbytes for name, each in stored.items() if name.startswith(EXPERTS)) < most_bytes * 6 * 3 * 64**2
    assert stored[ROUTER].dtype == torch.float32 and "model.layers.2.mlp.shared_expert.up_proj.weight.codes" in stored
    assert Diff(exported(quantize), str(source), None, None).compare(None, {"cuts": cuts((0, 0.4))}).faults == []
    ours = LLM(exported(quantize), threads=1).next_logits(PROMPT, "dense")
    monkeypatch.setattr("lazyllm_runtime.backends.onnxruntime.joined_graph.use_native_experts", lambda graph: None)
    np.testing.assert_allclose(ours, LLM(exported(quantize), threads=1).next_logits(PROMPT, "dense"), atol=0.02)


def test_the_cpu_runs_them_with_our_operator_and_only_for_the_rows_that_go_on(exported, monkeypatch):
    joins, join = [], joined.join
    monkeypatch.setattr(joined, "join", lambda *given: joins.append(join(*given)) or joins[-1])
    LLM(exported("w8a8"), threads=1)
    (gate,) = (node for node in joins[0].graph.node if "runs/5" in node.input)
    body = next(each.g for each in gate.attribute if each.name == "then_branch")
    domain = "lazyllm.cpu" if joined.operator_library(16) else "lazyllm.experts"
    assert [node.domain for node in body.node if node.op_type == "ExpertMatMulW8A8"] == [domain] * 2


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_it_builds_for_tensorrt(quantize, tmp_path):
    source = make_checkpoint(tmp_path / "model", family="qwen2_moe", **SETTINGS | {"num_hidden_layers": 1})
    export(source, bundle := tmp_path / "engines", target="tensorrt", dtype="float32", quantize=quantize)
    assert any(role.endswith("_00.engine") for role in Bundle(bundle).manifest.files)
    assert Diff(bundle, str(source), None, "cpu").compare(None, "dense").faults == []


def test_a_tie_in_a_router_is_no_fault(source, tmp_path):
    """With six experts alike to it, torch and ONNX Runtime choose differently."""
    edit_tensors(folder := shutil.copytree(source, tmp_path / "model"), lambda tensors: tensors[ROUTER].zero_())
    export(folder, tmp_path / "engines", target="onnxruntime")
    ours = LLM(tmp_path / "engines").next_logits(PROMPT, "dense")
    assert np.abs(ours - last_logits(load_model(folder), PROMPT)).max() > 0.01
    report = Diff(tmp_path / "engines", str(folder), None, None).compare(None, "dense")
    assert report.faults == [] and {each.stage for each in report.near_ties} == {"layer_02"}
    wrong = Diff(tmp_path / "engines", str(source), None, None).compare(None, "dense")
    assert wrong.faults[0].stage == "layer_02"


def test_a_reference_follows_only_a_choice_that_is_close():
    scores = torch.tensor([[1, 0.5, 0.4999, 0], [1, 0.5, 0.4, 0], [1, 0.5, 0.4999, 0]])
    theirs = torch.tensor([[0, 2], [0, 2], [0, 1]])
    settled = settle(lambda: (scores.topk(2).indices != theirs).any(1).float(), 3, tolerance=1e-3, tie=1e-3)
    assert settled.chosen[0].tolist() == [[0, 2], [0, 1], [0, 1]]
    assert settled.gaps == {0: pytest.approx(1e-4, rel=0.01)}


def test_only_the_experts_that_are_asked_for_are_read(source, monkeypatch):
    (checkpoint := Checkpoint(str(source))).open_weights()
    read, rows = [], StoredTensor.rows
    monkeypatch.setattr(StoredTensor, "rows", lambda self, *span: read.append(self.name) or rows(self, *span))
    stack = checkpoint.tensors[f"{EXPERTS}.gate_up_proj"].rows(4, 5)
    assert read == [f"{EXPERTS}.4.gate_proj.weight", f"{EXPERTS}.4.up_proj.weight"]
    assert torch.equal(stack, load_model(source).get_parameter(f"{EXPERTS}.gate_up_proj")[4:5])


@pytest.mark.parametrize(
    ("gone", "named"),
    [([3], "3.up_proj"), ([0], "0.up_proj"), ([5], "5.up_proj"), (range(6), "0.up_proj")],
    ids=["one", "the first", "the last", "all"],
)
def test_a_missing_expert_is_named(source, tmp_path, gone, named):
    folder = shutil.copytree(source, tmp_path / "model")
    edit_tensors(folder, lambda tensors: [tensors.pop(f"{EXPERTS}.{expert}.up_proj.weight") for expert in gone])
    with pytest.raises(LazyLLMError, match=f"lacks the tensor {EXPERTS}.{named}.weight"):
        Checkpoint(str(folder)).open_weights()


def test_an_expert_of_another_shape_is_named(source, tmp_path):
    name = f"{EXPERTS}.0.down_proj.weight"
    edit_tensors(folder := shutil.copytree(source, tmp_path / "model"), lambda all: all.update({name: all[name][1:]}))
    with pytest.raises(LazyLLMError, match=rf"{name} has the shape \[63, 64\]"):
        Checkpoint(str(folder)).open_weights()


def test_fitted_precisions_are_refused_by_name(source, tmp_path):
    with pytest.raises(LazyLLMError, match="int4-fit is not supported for a mixture of experts"):
        export(source, tmp_path / "engines", quantize="int4-fit")
