import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lazyllm_export import export
from lazyllm_runtime import LLM
from lazyllm_runtime.pruning import plan, scorers
from tests.checkpoints import CONTEXT, LAYERS, last_logits, random_prompt
from tests.engines import Recorder, backend_of, on, tune, watching
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference, cuts, observe, random_cuts, random_policy


@pytest.mark.parametrize("length", [1, 2, 33, CONTEXT])
def test_dense_logits_match_transformers(llm, model, length):
    prompt = random_prompt(length)
    logits = llm.next_logits(prompt, "dense")
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, last_logits(model, prompt), atol=1e-3, rtol=0)


def test_dense_greedy_tokens_match_transformers(llm, model):
    prompt = random_prompt(30)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, 30:].tolist()
    assert llm.generate(prompt, 40, "dense").token_ids == expected


@pytest.mark.parametrize("name", EDGE_SCHEDULES)
def test_edge_schedules_follow_the_reference(llm, model, name):
    revived = assert_follows_reference(llm, model, EDGE_SCHEDULES[name], steps=24)
    assert (revived > 0) == (name not in ("rounds to one token", "chosen heads, no revival"))


@pytest.mark.parametrize("seed", range(20))
def test_random_schedules_follow_the_reference_in_any_chunks(llm, model, seed, monkeypatch):
    generator = random.Random(seed)
    tune(llm, monkeypatch, chunk_rows=generator.choice([1, 3, 8, 17, CONTEXT]))
    assert_follows_reference(llm, model, random_cuts(seed), length=generator.randint(3, 70), steps=20, seed=seed)


@pytest.mark.parametrize("seed", range(30))
def test_random_scorers_follow_the_reference_in_any_chunks(llm, model, seed, monkeypatch):
    generator = random.Random(seed)
    tune(llm, monkeypatch, chunk_rows=generator.choice([8, 17, CONTEXT]))
    assert_follows_reference(llm, model, random_policy(seed), length=generator.randint(13, 50), steps=10, seed=seed)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_any_policy_takes_the_shortest_prompts(llm, length):
    for seed in range(30):
        assert len(llm.generate(random_prompt(length), 3, random_policy(seed)).token_ids) == 3


def test_a_prompt_below_the_shortest_worth_pruning_is_never_scored(llm, monkeypatch):
    policy = EDGE_SCHEDULES["revival budget"] | {"min_prompt_tokens": 50}
    assert llm.generate(random_prompt(50), 1, policy).stats.prefill_tokens_per_layer == [50, 50, 50, 25, 25, 10]
    monkeypatch.setattr(backend_of(llm), "importance", None)
    assert observe(llm, random_prompt(49), 5, policy)[1] == observe(llm, random_prompt(49), 5, "dense")[1]


def test_protected_spans_stay_and_revival_keeps_to_its_budget(llm):
    policy = {"cuts": cuts((1, 0.01)), "protect_first": 3, "protect_last": 4, "revive": 5}
    _, (prefill, *steps), _ = observe(llm, random_prompt(80), 12, policy)
    assert prefill[2] == [0, 1, 2, 76, 77, 78, 79]
    assert {len(step[2]) - 1 for step in steps} - {0} == {5}


def test_overlap_finds_the_words_of_the_question_in_any_case(llm):
    prompt = "0123456789 " * 4 + "LISBON " + "9876543210 " * 4 + "lisbon?"
    policy = {"cuts": cuts((0, 0.02)), "scorers": [{"kind": "overlap", "window": 7}]}
    _, (prefill,), _ = observe(llm, prompt, 1, policy)
    assert "".join(prompt[token - 1] for token in prefill[1]) == "ON?"  # Where "lisbo" and "isbon" end.


@pytest.mark.parametrize("length", [1, 2, 3])
def test_shortest_prompts_follow_the_reference(llm, model, length):
    assert_follows_reference(llm, model, cuts((0, 0.5), (3, 0.01)), length=length)


@pytest.mark.parametrize("seed", range(5))
def test_no_token_passes_a_layer_twice_or_out_of_order(llm, seed):
    _, computed, _ = observe(llm, random_prompt(60, seed), 40, {"cuts": random_cuts(seed)})
    depth = Counter()
    for step in computed:
        for layer, tokens in enumerate(step):
            assert tokens == sorted(set(tokens))
            assert all(depth[token] == layer for token in tokens)
            depth.update(tokens)


def test_selections_are_nested_and_keep_their_size(llm):
    seen = []

    def record(sequence, layers, metadata, attention):
        seen.append({int(position) for position in metadata.key_positions if position < CONTEXT})

    with watching(llm, on(computed=record)):
        llm.generate(random_prompt(100), 20, {"cuts": cuts((0, 0.55), (2, 0.28), (4, 0.07))})
    for step in range(20):
        selections = seen[4 * step : 4 * step + 4]
        assert [len(selection) - step for selection in selections] == [100, 55, 28, 7]
        assert all(deeper <= shallower for shallower, deeper in pairwise(selections))
        assert selections[-1] >= set(range(99, 100 + step))


@pytest.mark.parametrize("fields", [{}, {"scorers": [{"window": 4}], "revive": 2}])
def test_cuts_that_keep_everything_give_the_dense_model(llm, monkeypatch, fields):
    prompt, everything, kept = random_prompt(50), {"cuts": cuts((0, 1), (3, 1.0)), **fields}, []
    dense, _, dense_logits = observe(llm, prompt, 12, "dense")
    monkeypatch.setattr(plan, "_drops_tokens", lambda *_: True)  # Or they would be removed before they ran.
    recorder = Recorder()
    recorder.selected = lambda sequence, layer, candidates, chosen: kept.append((layer, sorted(chosen)))
    with watching(llm, recorder):
        completion = llm.generate(prompt, 12, everything)
    assert kept == [(0, [*range(49)]), (3, [*range(49)])] * 12
    np.testing.assert_array_equal(recorder.latest.logits, dense_logits)
    assert completion.token_ids == dense.token_ids
    assert completion.stats.prompt_computed == 1
    assert completion.stats.prefill_tokens_per_layer == [50] * LAYERS


def test_cuts_that_keep_everything_cost_no_scoring(llm, monkeypatch):
    monkeypatch.setattr(backend_of(llm), "importance", None)
    assert llm.generate(random_prompt(50), 3, {"cuts": cuts((0, 1), (3, 1.0))}).stats.prompt_computed == 1


def test_ties_go_to_the_earlier_position(checkpoint_copy, tmp_path):
    weights = load_file(checkpoint_copy / "model.safetensors")
    weights["model.layers.0.self_attn.q_proj.weight"].zero_()  # Attention becomes uniform.
    save_file(weights, checkpoint_copy / "model.safetensors")
    export(checkpoint_copy, tmp_path / "engines", target="onnxruntime")
    _, computed, _ = observe(LLM(tmp_path / "engines"), random_prompt(40), 3, {"cuts": cuts((0, 0.1))})
    assert [step[1] for step in computed] == [[0, 1, 2, 39], [40], [41]]


def test_a_request_leaves_nothing_behind(llm, bundle):
    def run_first(on):
        completion, computed, logits = observe(on, random_prompt(40), 12, "paper")
        return completion.token_ids, completion.stats.prompt_computed, computed, np.array(logits).tobytes()

    expected = run_first(LLM(bundle, threads=1))
    llm.generate(random_prompt(120, seed=1), 20, {"cuts": random_cuts(3)})
    assert run_first(llm) == expected

    dropped = llm.stream(random_prompt(90, seed=2), 20, "paper")
    next(dropped), next(dropped)
    assert run_first(llm) == expected

    dropped.close()
    llm.generate([5], 1)
    backend = backend_of(llm)
    for buffer in [*(layer.arrays for layer in backend._lanes._layers), backend._states, backend._queries]:
        buffer[:] = np.nan
    assert run_first(llm) == expected


@pytest.mark.parametrize("layer", [0, 4])
def test_any_layer_gives_scores_per_head_over_a_window(llm, model, layer, monkeypatch):
    prompt, found = random_prompt(50), []

    def record(sequence, layers, metadata, attention):
        if attention.layer == layer and metadata.tokens[-1] == 49:
            found.append(attention.on_host(8))

    tune(llm, monkeypatch, chunk_rows=16)
    with watching(llm, on(computed=record, every_layer=True)):
        llm.next_logits(prompt, {"cuts": cuts((layer, 0.5))})
    attention = model(torch.tensor([prompt]), output_attentions=True).attentions[layer][0]
    np.testing.assert_allclose(found[0], attention[:, -8:].mean(1), atol=1e-5, rtol=0)


def test_revived_tokens_go_in_chunks_whose_masks_keep_to_their_limit(llm, model, monkeypatch):
    masks = []
    tune(llm, monkeypatch, mask_size=200)
    assert assert_follows_reference(llm, model, cuts((0, 0.5), (3, 0.3)), length=70) > 0
    with watching(llm, on(computed=lambda sequence, layers, metadata, attention: masks.append(metadata))):
        llm.generate(random_prompt(70), 16, {"cuts": cuts((0, 0.5), (3, 0.3))})
    assert 100 < max(len(each.tokens) * len(each.key_positions) for each in masks if each.masked) <= 200


def test_a_new_kind_of_scorer_is_one_file(llm, tmp_path, monkeypatch):
    (tmp_path / "recency.py").write_text(
        "import numpy as np\n"
        "from lazyllm_runtime.pruning.scorer import TokenScorer\n"
        "class Recency(TokenScorer):\n"
        "    check = classmethod(lambda cls, settings: None)\n"
        "    def scores(self):\n"
        "        return np.arange(len(self.prompt.token_ids), dtype=float)\n"
    )
    monkeypatch.setattr(scorers, "__path__", [*scorers.__path__, str(tmp_path)])
    scorers.scorer_kinds.cache_clear()
    try:
        _, (prefill,), _ = observe(
            llm, random_prompt(40), 1, {"cuts": cuts((0, 0.1)), "scorers": [{"kind": "recency"}]}
        )
    finally:
        scorers.scorer_kinds.cache_clear()
    assert prefill[1] == [36, 37, 38, 39]
