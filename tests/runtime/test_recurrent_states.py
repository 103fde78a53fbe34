"""The engine with recurrent layers: the prefix cache, drafts, forks, failures, the budget and what is refused."""

import json
import random
import shutil
from functools import cache

import numpy as np
import pytest

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.cache.prefixes import Snapshot
from lazyllm_runtime.pruning.hybrid import suited_to
from lazyllm_runtime.pruning.policy_names import resolve_policy
from lazyllm_tools.calibration.ladders import full_ladder
from lazyllm_tools.calibration.survey import AttentionRecorder, Survey
from lazyllm_tools.info_command import describe_bundle
from lazyllm_tools.training.streams import train_streams
from tests.checkpoints import edit_json, random_prompt
from tests.engines import ManualRun, backend_of, scheduler_of, tune, watching
from tests.hybrids import STORED_BUNDLE
from tests.schedules import cuts, observe

CUTS = {"cuts": cuts((1, 0.6), (3, 0.3)), "scorers": [{"window": 4}], "revive": 0}
MANIFEST = Bundle(STORED_BUNDLE).manifest
BACKENDS = pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
loaded = cache(lambda backend="onnxruntime", **settings: LLM(STORED_BUNDLE, backend=backend, threads=1, **settings))


def reusing(backend="onnxruntime", megabytes=1):
    scheduler_of(llm := loaded(backend, prefix_cache_mb=megabytes)).prefix_cache.clear()
    return llm


def reused(llm, prompt, policy="dense"):
    """How many tokens, once the answer is known to be what it is from cold."""
    found, _, logits = observe(llm, prompt, 3, policy)
    expected, _, expected_logits = observe(loaded(), prompt, 3, "dense" if found.stats.route == "cached" else policy)
    assert found.token_ids == expected.token_ids
    np.testing.assert_allclose(logits, expected_logits, atol=2e-4, rtol=0)
    return found.stats.reused_tokens


def chat(*contents):
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def length(messages):
    return loaded().generate(messages, 1, "dense").stats.prompt_tokens


@BACKENDS
def test_a_chats_turn_computes_only_the_last_reply_and_what_follows(backend):
    """The budget holds few snapshots, so the old ones must go while their keys stay. Pages round each message up."""
    keys = (160 if backend == "onnxruntime" else 400) * 2 * 2 * 16 * 4
    llm, turns = reusing(backend, (4 * MANIFEST.state_bytes + keys) / 2**20), ["S", *"qaqaqaqaq"]
    prompts = [chat(*turns[:count]) for count in (2, 4, 6, 8, 10)]
    assert [reused(llm, each) for each in prompts] == [0, *map(length, prompts[:-1])]


def test_a_template_that_rewrites_the_end_goes_on_from_the_last_message(tmp_path):
    template = (folder := shutil.copytree(STORED_BUNDLE, tmp_path / "engines")) / "chat_template.jinja"
    template.write_text(template.read_text().replace("[assistant]{%", "[assistant]<think>{%"))
    llm = LLM(folder, threads=1, prefix_cache_mb=1)
    first, second = (llm.generate(each, 1, "dense").stats for each in (chat("S", "Hi"), chat("S", "Hi", "Yes", "Bye")))
    assert second.reused_tokens == first.prompt_tokens - len("assistant]<think>")


def test_other_chats_go_on_from_the_system_message_or_the_last_reply():
    llm, system = reusing(), "Answer in few words."
    assert reused(llm, chat(system, "One?", "Yes.", "Two?")) == 0
    assert reused(llm, chat(system, "Other?")) == 1 + len(f"[system] {system}\n[")
    assert reused(llm, chat(system, "One?", "Yes.", "Three?")) == length(chat(system, "One?")) + len(" Yes.\n[")


@pytest.mark.parametrize(("policy", "window"), [("dense", 1), (CUTS, 4)])
def test_plain_prompts_go_on_from_their_end_and_from_where_two_have_parted(policy, window):
    llm, shared = reusing(), random_prompt(40)
    prompts = [shared + random_prompt(10, seed) for seed in (1, 1, 2, 3)]
    assert [reused(llm, each, policy) for each in [*prompts, prompts[0] + shared]] == [0, 50 - window, 0, 40, 50]


@pytest.mark.parametrize(("backend", "snapshots"), [("onnxruntime", 0.5), ("onnxruntime", 5), ("torch", 6)])
def test_no_history_changes_an_answer_or_breaks_the_budget(backend, snapshots):
    generator, budget = random.Random(snapshots), snapshots * MANIFEST.state_bytes
    llm, prompts, counts = reusing(backend, budget / 2**20), [random_prompt(30)], []
    for turn in range(24):
        start = generator.choice(prompts[-3:])[: generator.choice([12, 30, 90, 90])]
        prompts.append(start + random_prompt(turn % 4 * 5, turn))
        counts.append(reused(llm, prompts[-1], generator.choice(["dense", "dense", CUTS, CUTS | {"routing": {}}])))
        entries = (prefix_cache := scheduler_of(llm).prefix_cache)._entries
        assert prefix_cache.used_bytes <= budget
        assert all(not each.parent or each.parent in entries[index:] for index, each in enumerate(entries))
        assert not any(each.parent and isinstance(each.parent.prefix, Snapshot) for each in entries)
    assert (sum(counts) > 100) == (snapshots > 1)


@BACKENDS
@pytest.mark.parametrize("policy", ["dense", CUTS])
def test_rejected_drafts_leave_no_trace(backend, policy):
    llm, prompt, asked = loaded(backend), random_prompt(20), {"logprobs": 0, "ignore_eos": True}
    expected, generator = llm.generate(prompt, 40, policy, speculate="off", **asked), random.Random(0)
    generation = llm._model.generation(prompt, 40, policy, **asked)

    def draft(*_):
        right = expected.token_ids[len(generation.generated) : -1][:4]
        return [token if generator.random() < 0.8 else token ^ 1 for token in right]

    generation._decoder.draft = draft
    found = llm._model.complete(generation)
    assert found.token_ids == expected.token_ids and 5 < found.stats.accepted_tokens < found.stats.drafted_tokens
    np.testing.assert_allclose(*([each.logprob for each in out.logprobs] for out in (found, expected)), atol=2e-4)


@BACKENDS
def test_forks_have_states_of_their_own(backend):
    llm, prompt, asked = loaded(backend), random_prompt(30), {"temperature": 1, "ignore_eos": True}
    forks = llm.generate_batch([prompt], 8, CUTS, n=3, seed=5, **asked)
    assert [each.token_ids for each in forks] == [
        llm.generate(prompt, 8, CUTS, seed=5 + index, **asked).token_ids for index in range(3)
    ]
    assert len(backend_of(llm).state_pool.states) == 2


def test_a_batched_call_that_failed_at_its_end_can_be_made_again(monkeypatch):
    llm, prompts = loaded(), [random_prompt(9, seed) for seed in range(3)]
    expected, run_gates, failed = llm.generate_batch(prompts, 6, "dense"), backend_of(llm)._run_gates, []

    def failing(*arguments):
        hidden = run_gates(*arguments)
        if len(arguments[-1].segments) > 1:
            failed.append(arguments)
            raise MemoryError
        return hidden

    monkeypatch.setattr(backend_of(llm), "_run_gates", failing)
    assert [each.token_ids for each in llm.generate_batch(prompts, 6, "dense")] == [each.token_ids for each in expected]
    assert failed


def test_the_pool_counts_the_states_and_only_the_attention_layers_keys(capsys):
    run, pool = ManualRun(loaded()), scheduler_of(loaded()).pool
    run.add(random_prompt(30), 2, "dense")
    run.scheduler.step()
    states = backend_of(loaded()).state_pool.states.nbytes
    assert pool.used_bytes == states + 32 * (2 * 2 * 16 + 32) * 4
    run.finish()
    with pytest.raises(LazyLLMError, match="kv_cache_mb"):
        LLM(STORED_BUNDLE, kv_cache_mb=states / 2**20).generate([5], 1, "dense")
    describe_bundle(STORED_BUNDLE, as_json=True)
    assert json.loads(capsys.readouterr().out)["memory_bytes"]["recurrent_states"] == states


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("paper", "revives"),
        ({"cuts": cuts((1, 0.5))}, "revives"),
        (CUTS | {"revive": 4}, "revives"),
        ({"cuts": cuts((0, 0.6), (2, 0.5), (4, 0.2)), "revive": 0}, r"layer 0 has no attention.*\[1, 3\]"),
        (CUTS | {"scorers": [{"heads": [[1, 0], [2, 1]]}]}, "layer 2 has no attention"),
    ],
)
def test_a_policy_that_cannot_be_right_is_refused_with_one_that_runs(policy, cause):
    with pytest.raises(LazyLLMError, match=f"recurrent layers.*{cause}") as refusal:
        loaded().generate(random_prompt(30), 2, policy)
    assert loaded().generate(random_prompt(30), 2, str(refusal.value).partition(", or ")[2]).stats.route == "cuts"


def test_methods_that_need_attention_alone_are_refused(tmp_path):
    for method, call in (
        ("critiprefill", lambda: loaded().generate("Hi", 1, "critiprefill")),
        ("Superposition", lambda: loaded().answer("Hot?", ["Owls hunt.", "Tea is hot."])),
        ("Superposition", lambda: loaded().generate("Hot?", 1, documents=["Tea is hot."])),
        ("Superposition", lambda: LLM(STORED_BUNDLE, documents_cache=tmp_path / "documents")),
        ("prefix_cache_dir", lambda: LLM(STORED_BUNDLE, prefix_cache_dir=tmp_path)),
        ("streams", lambda: loaded().generate("Hi", 1, speculate="streams")),
        ("registers", lambda: loaded().generate("Hi", 1, {"images": "registers"})),
        ("streams", lambda: train_streams(Bundle(STORED_BUNDLE), None, None, [], 1, None)),
    ):
        with pytest.raises(LazyLLMError, match=f"{method}.*recurrent layers; .*(use|put)"):
            call()


def test_every_policy_that_calibration_would_try_can_run(monkeypatch):
    survey = Survey()
    tune(loaded(), monkeypatch, chunk_rows=64)
    with watching(loaded(), AttentionRecorder()) as recorder:
        loaded().generate(random_prompt(100), 1, "dense")
    survey._reading.append(np.array([each.mean() for each in recorder.attention[1].values()]))
    assert survey.first_reading_layer() == 3 and np.flatnonzero(survey.reading).tolist() == [1, 3]
    ladder = [resolve_policy(suited_to(MANIFEST, each), MANIFEST) for each in full_ladder(survey, MANIFEST.shape)]
    assert {cut.layer for policy in ladder for cut in policy.cuts} == {1, 3}


@pytest.mark.parametrize("change", [{"taps": 1}, {"rule": "other"}, {"key_heads": 3}, {"value_size": 2**30}])
def test_a_manifest_with_an_impossible_recurrence_is_named(change, tmp_path):
    path = shutil.copytree(STORED_BUNDLE, tmp_path / "engines") / "manifest.json"
    edit_json(path, recurrences=[each and each | change for each in json.loads(path.read_text())["recurrences"]])
    with pytest.raises(LazyLLMError, match="recurrences"):
        LLM(path.parent)
