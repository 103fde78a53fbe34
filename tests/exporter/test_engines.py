"""Real TensorRT-RTX builds. Without a GPU an engine cannot be loaded, so the graphs are run on ONNX Runtime."""

import json
import sys

import numpy as np
import pytest
from safetensors.torch import load_file

from lazyllm_export import engines, export
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.onnxruntime.sessions import read_graph
from lazyllm_runtime.backends.tensorrt import building
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import engine_names
from tests.checkpoints import LAYERS, last_logits, load_model, make_checkpoint, random_prompt
from tests.engines import tune
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference, random_cuts


def assert_all_engines_built(folder, layers):
    bundle = Bundle(folder)
    bundle.verify_files(".engine")
    assert len(bundle.manifest.attention) == layers
    for name in engine_names(layers, has_vision=False):
        assert bundle.path(f"{name}.engine").read_bytes()[1:4] == b"trt"
    for name, plugin in ("top_k", b"LazyTopK"), ("merge", b"LazyMerge"):
        assert plugin in bundle.path(f"{name}.engine").read_bytes()
    assert b"Lazy" not in bundle.path("qkv_00.engine").read_bytes()


def test_every_graph_builds_and_the_manifest_says_how(engine_bundle):
    assert_all_engines_built(engine_bundle, LAYERS)
    build = json.loads((engine_bundle / "manifest.json").read_text())["engines"]
    assert build["version"] == __import__(build["package"]).__version__
    assert (engine_bundle / "mlp_00.engine").read_bytes() != (engine_bundle / "mlp_01.engine").read_bytes()


@pytest.mark.parametrize("matrix", ["self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj"])
def test_a_layers_weights_are_in_the_engines_once(engine_bundle, matrix):
    weight = load_file(engine_bundle / "layer_01.safetensors")[f"model.layers.1.{matrix}.weight"]
    plans = b"".join(path.read_bytes() for path in engine_bundle.glob("*_01.engine"))
    assert all(plans.count(value.tobytes()) == 1 for value in weight.numpy()[:3, 0])


@pytest.mark.parametrize(("dtype", "backend", "tolerance"), [(None, "onnxruntime", 0.03), ("bf16", "torch", 0.3)])
def test_half_precision_builds_and_stays_finite_with_large_states(dtype, backend, tolerance, tmp_path, cache_folder):
    folder = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=2, head_dim=12)
    model = load_model(folder)
    model.model.embed_tokens.weight *= 2000  # States near 300, whose squares overflow float16.
    model.save_pretrained(folder)
    steps, out = [], tmp_path / "Rifé 模型"
    export(folder, out, target="tensorrt", dtype=dtype, progress=lambda *step: steps.append(step))
    assert_all_engines_built(out, 2)
    assert Bundle(out).manifest.dtype == ("bfloat16" if dtype else "float16")
    assert [step[1:] for step in steps] == [(done, len(steps)) for done in range(len(steps))]
    assert "Engine mlp_01" in [step[0] for step in steps]
    assert list(cache_folder.rglob("*.timings"))
    logits = LLM(out, backend=backend, device="cpu").next_logits(random_prompt(50), "dense")
    np.testing.assert_allclose(logits, last_logits(model, random_prompt(50)), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def graphs_llm(engine_bundle):
    return LLM(engine_bundle, device="cpu", threads=1)


def test_the_graphs_given_to_tensorrt_match_transformers(graphs_llm, model):
    prompt = random_prompt(120)
    np.testing.assert_allclose(graphs_llm.next_logits(prompt, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)


@pytest.mark.parametrize("schedule", [*EDGE_SCHEDULES.values(), *map(random_cuts, range(3))])
def test_the_graphs_given_to_tensorrt_follow_the_reference(graphs_llm, model, schedule, monkeypatch):
    tune(graphs_llm, monkeypatch, chunk_rows=16)
    assert_follows_reference(graphs_llm, model, schedule)


def test_a_layers_engines_take_flat_rows_by_index_and_know_of_no_cache(engine_bundle):
    for name, inputs in ("qkv_00", ["states", "rows", "positions"]), ("mlp_00", ["states", "rows", "context"]):
        graph = read_graph(Bundle(engine_bundle), name).graph
        assert [value.name for value in graph.input] == inputs
        assert {node.domain for node in graph.node} == {""}


def test_a_builder_that_aborts_is_one_error_and_leaves_nothing(checkpoint, tmp_path, monkeypatch):
    def aborting(command, **options):
        return popen([sys.executable, "-c", "import os; print('head', flush=True); os.abort()"], **options)

    popen = building.Popen
    monkeypatch.setattr(building, "Popen", aborting)
    with pytest.raises(LazyLLMError, match=r"could not build head.*status -6"):
        export(checkpoint, tmp_path / "out", target="tensorrt")
    assert not list(tmp_path.iterdir())


def test_without_tensorrt_the_extra_is_named(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda name: None)
    with pytest.raises(LazyLLMError, match=r"pip install .*tensorrt-rtx"):
        export(checkpoint, tmp_path / "out", target="tensorrt")


@pytest.mark.parametrize(
    ("capability", "installed", "expected"),
    [
        ((9, 0), ["tensorrt", "tensorrt_rtx"], "tensorrt"),
        ((8, 9), ["tensorrt_rtx"], "tensorrt_rtx"),
        ((9, 0), ["tensorrt_rtx"], None),
        ((8, 9), [], None),
        (None, ["tensorrt", "tensorrt_rtx"], None),
    ],
)
def test_the_default_target_is_what_the_machine_can_run(capability, installed, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: capability is not None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr(engines, "find_spec", installed.__contains__)
    assert engines.runnable_package() == expected
