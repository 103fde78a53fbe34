"""What joining saves. That it changes no result is in test_stepping.py, whose LLM is joined."""

import os
import shutil

import numpy as np
import onnx
import pytest

from lazyllm_runtime import LLM
from lazyllm_runtime.backends.onnxruntime.joined_graph import join
from lazyllm_runtime.backends.onnxruntime.native_attention import NativeAttention
from lazyllm_runtime.backends.onnxruntime.nodes import names_read
from lazyllm_runtime.bundle import Bundle
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import backend_of, tune
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference, observe


def joined_graph(bundle):
    names = [*(f"layer_{index:02d}" for index in range(LAYERS)), "head"]
    *layers, head = (onnx.load(bundle / f"{name}.onnx", load_external_data=False) for name in names)
    manifest = Bundle(bundle).manifest
    return join(layers, head, manifest, NativeAttention(manifest), native=True).graph


def test_an_mlp_has_a_gate_of_its_own_and_no_weight_is_used_twice(bundle):
    gates = [node for node in joined_graph(bundle).node if node.op_type == "If"]
    weights = [[name for name in names_read(gate) if name.endswith("proj.weight")] for gate in gates]
    assert weights.pop() == [] and len(weights) == 2 * LAYERS
    for gate, names in enumerate(weights):
        mlp, attention = ([name.partition("/")[0] for name in names if part in name] for part in ("mlp", "self_attn"))
        layer = str(gate // 2)
        assert (attention, mlp) == (([], [layer] * 3) if gate % 2 else ([layer] * 4, []))


def test_rotary_angles_are_computed_once(bundle):
    graph = joined_graph(bundle)
    assert [node.op_type for node in graph.node].count("Cos") == onnx.printer.to_text(graph).count("Cos") == 1


def test_a_dense_decode_step_is_one_call_with_the_head(llm, monkeypatch):
    session, calls = backend_of(llm).session, []
    run = session.run_with_iobinding
    monkeypatch.setattr(session, "run_with_iobinding", lambda binding: calls.append(run(binding)))
    llm.generate(random_prompt(20), 6, "dense")
    assert len(calls) == 2 + 5  # The prefill keeps its states, so its head runs apart.


@pytest.mark.parametrize("name", ["every layer", "revival budget"])
def test_the_graphs_as_stored_follow_the_reference_too(bundle, model, as_stored, name):
    assert assert_follows_reference(as_stored(bundle), model, EDGE_SCHEDULES[name]) > 0


def test_the_head_reads_the_last_row_when_an_earlier_chunk_had_one(llm, monkeypatch):
    expected = observe(llm, random_prompt(17), 3, "dense")[2]
    tune(llm, monkeypatch, chunk_rows=16)
    np.testing.assert_allclose(observe(llm, random_prompt(17), 3, "dense")[2], expected, atol=1e-4)


def test_a_bundle_of_hard_links_loads(bundle, llm, tmp_path):
    source = shutil.copytree(bundle, tmp_path / "source")
    linked = shutil.copytree(source, tmp_path / "linked", copy_function=os.link)
    assert LLM(linked).generate("Hello", 4, "dense").token_ids == llm.generate("Hello", 4, "dense").token_ids
