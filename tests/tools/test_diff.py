import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from lazyllm_export import export
from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_tools import diff
from lazyllm_tools.diff import Diff
from tests.checkpoints import make_checkpoint
from tests.schedules import cuts
from tests.tools.test_commands import command


def compare(folder, checkpoint=None, backend=None, policy="paper"):
    return Diff(folder, checkpoint and str(checkpoint), backend, "cpu").compare(None, policy)


def damage_weight(bundle, file, tensor):
    """In place, as a bad disk or copy would: the file keeps its size."""
    weight = load_file(bundle / file)[tensor].numpy().copy()
    damaged = weight.copy()
    damaged.flat[weight.size // 2] += 1
    (bundle / file).write_bytes((bundle / file).read_bytes().replace(weight.tobytes(), damaged.tobytes()))


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_good_bundle_passes(engine_bundle, checkpoint, backend):
    report = compare(engine_bundle, checkpoint, backend, {"cuts": cuts((0, 0.5), (1, 0.3), (4, 0.1))})
    assert report.faults == []
    assert list(report.errors) == ["dense", "pruned"]
    assert all(error < 1e-4 for error in report.errors["pruned"].values())
    # A look-up is exact, and one norm and matmul of a few rows may be.
    assert all(error > 0 for stage, error in report.errors["pruned"].items() if stage not in ("embedding", "head"))


def test_the_command_passes_a_good_bundle_and_names_a_damaged_layer(bundle_copy, checkpoint):
    status, printed, errors = command("lazyllm-diff", bundle_copy)
    assert (status, errors) == (0, "")
    assert "own weights" in printed
    damage_weight(bundle_copy, "layer_03.safetensors", "model.layers.3.mlp.down_proj.weight")
    status, printed, errors = command("lazyllm-diff", bundle_copy, "--model", checkpoint)
    assert (status, errors.count("\n")) == (1, 1)
    assert "first diverges at layer_03: dense error" in errors
    assert [line.split()[0] for line in printed.splitlines() if "FAIL" in line] == ["layer_03", "whole"]


def test_without_the_checkpoint_the_checksum_names_the_layer(bundle_copy):
    damage_weight(bundle_copy, "layer_04.safetensors", "model.layers.4.self_attn.k_proj.weight")
    assert [fault.stage for fault in compare(bundle_copy).faults] == ["layer_04"]


@pytest.mark.parametrize(
    ("tensor", "stage"),
    [
        ("model.embed_tokens.weight", "embedding"),
        ("model.layers.0.input_layernorm.weight", "layer_00"),
        ("model.norm.weight", "head"),
    ],
)
def test_a_difference_that_no_checksum_shows_is_placed(bundle, checkpoint_copy, tensor, stage):
    weights = load_file(checkpoint_copy / "model.safetensors")
    weights[tensor] *= 1.01
    save_file(weights, checkpoint_copy / "model.safetensors")
    assert compare(bundle, checkpoint_copy).faults[0].stage == stage


def test_a_wrong_revival_shows_only_when_pruning(bundle, checkpoint, monkeypatch):
    prune = Sequence._prune

    def corrupting(sequence, stage, selected):
        yield from prune(sequence, stage, selected)
        sequence.caches.aux_cache.states[np.flatnonzero(~selected)] *= 1.5

    monkeypatch.setattr(Sequence, "_prune", corrupting)
    first = compare(bundle, checkpoint).faults[0]
    assert (first.stage, first.description.split()[0]) == ("layer_02", "pruned")


def test_nan_is_a_fault(bundle, checkpoint, monkeypatch):
    logits = Backend.logits
    monkeypatch.setattr(Backend, "logits", lambda backend, parts: logits(backend, parts) * np.nan)
    assert compare(bundle, checkpoint).faults[0].stage == "head"


@pytest.mark.parametrize("query_scale", [1, 1e-5])
def test_a_near_tie_is_told_from_a_wrong_selection(checkpoint_copy, tmp_path, monkeypatch, query_scale):
    weights = load_file(checkpoint_copy / "model.safetensors")
    weights["model.layers.1.self_attn.q_proj.weight"] *= query_scale  # Tiny queries make all scores nearly equal.
    save_file(weights, checkpoint_copy / "model.safetensors")
    export(checkpoint_copy, tmp_path / "out", target="onnxruntime")
    monkeypatch.setattr(Backend, "top_k", lambda backend, scores, slots, count: np.arange(count))
    report = compare(tmp_path / "out", checkpoint_copy, policy={"cuts": cuts((1, 0.5))})
    found, other = (report.faults, report.near_ties) if query_scale == 1 else (report.near_ties, report.faults)
    assert {finding.stage for finding in found} == {"layer_01"}
    assert other == []


def test_bad_input_is_named(bundle, tmp_path, monkeypatch):
    with pytest.raises(LazyLLMError, match="not this bundle's model: its num_hidden_layers is 2"):
        compare(bundle, make_checkpoint(tmp_path / "other", num_hidden_layers=2))
    (tmp_path / "mine.json").write_text("mine")
    for layer, message in (0, "File exists"), (6, "layer must be at most 5"):
        with pytest.raises(LazyLLMError, match=message):
            Diff(bundle, None, None, None).save_inputs(None, layer, tmp_path / "mine.json")
    assert (tmp_path / "mine.json").read_text() == "mine"
    monkeypatch.setattr(diff, "MAX_PROMPT_TOKENS", 10)
    with pytest.raises(LazyLLMError, match=r"21 tokens.*at most 10"):
        Diff(bundle, None, None, None).compare("x" * 20, "paper")


def test_the_polygraphy_sample_runs_a_layer(engine_bundle, tmp_path):
    sample = Path(__file__).parents[2] / "samples" / "polygraphy_layer.sh"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    folder = shutil.copytree(engine_bundle, tmp_path / "a folder")
    done = subprocess.run([sample, folder, "2"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "PASSED" in done.stdout
    assert "hidden" in done.stdout


def test_it_names_the_layer_in_the_graphs_of_tensorrts_engines(engine_bundle, checkpoint_copy):
    weights = load_file(checkpoint_copy / "model.safetensors")
    weights["model.layers.3.self_attn.k_proj.weight"] *= 1.01
    save_file(weights, checkpoint_copy / "model.safetensors")
    faults = Diff(engine_bundle, str(checkpoint_copy), None, "cpu").compare(None, "paper").faults
    assert {fault.stage for fault in faults} == {"layer_03", "whole model"}
