"""Drafts change no token, on any back end, with any policy."""

import numpy as np
import pytest

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.decoding.lookup import PromptLookup
from tests.checkpoints import CONTEXT, random_prompt
from tests.engines import ManualRun, record_calls, scheduler_of
from tests.methods import assert_drafts_change_nothing
from tests.schedules import EDGE_SCHEDULES, random_policy

REVIVING = EDGE_SCHEDULES["revival budget"]
LOOP = {"logit_bias": {7: 100}}


@pytest.mark.parametrize("seed", range(40))
def test_any_policy_gives_the_same_tokens_and_revives_the_same(llm, seed):
    policy = random_policy(seed) | {"revive": [0, 1, 4, 20][seed % 4]}
    sampling = {"temperature": 0.8, "seed": seed, "frequency_penalty": 0.5} if seed % 3 == 0 else {}
    stats = assert_drafts_change_nothing(llm, random_prompt(30 + seed, seed), policy, **sampling)
    assert stats.drafted_tokens > stats.accepted_tokens > 0


@pytest.mark.parametrize("kind", ["torch", "stored", "without our operators"])
def test_the_other_back_ends(bundle, as_stored, monkeypatch, kind):
    monkeypatch.setenv("LAZYLLM_NATIVE", "0")
    llm = as_stored(bundle) if kind == "stored" else LLM(bundle, backend="torch" if kind == "torch" else None)
    for policy in "dense", REVIVING:
        assert assert_drafts_change_nothing(llm, random_prompt(45), policy).accepted_tokens > 5


def test_stop_strings_grammars_and_the_end_of_the_context(llm):
    prompt = random_prompt(40)
    stop = [letter for letter in llm.generate(prompt, 30, "dense").text if letter.isascii()][5]
    assert_drafts_change_nothing(llm, prompt, "dense", stop=stop)
    schema = {"properties": {"harbour": {"enum": ["north", "south"]}}, "required": ["harbour"], "type": "object"}
    shaped = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert assert_drafts_change_nothing(llm, prompt, "dense", response_format=shaped).accepted_tokens > 10
    assert_drafts_change_nothing(llm, random_prompt(CONTEXT - 9), "dense")


def test_a_loop_takes_few_passes_unless_it_is_off_or_each_step_selects_afresh(llm, monkeypatch):
    calls = record_calls(llm, monkeypatch)
    stats = llm.generate(random_prompt(40), 60, "dense", **LOOP).stats
    assert sum(layers.start == 0 for layers, _ in calls) == 60 - stats.accepted_tokens < 20
    assert llm.generate(random_prompt(40), 60, "paper", **LOOP).stats.drafted_tokens == 0
    assert llm.generate(random_prompt(40), 60, "dense", speculate="off", **LOOP).stats.drafted_tokens == 0
    with pytest.raises(LazyLLMError, match="speculate must be"):
        llm.generate("a", speculate=True)


def test_a_batch_with_drafts_and_a_pool_that_preempts_keeps_its_answers(bundle, llm):
    small = LLM(bundle, kv_cache_mb=0.3, threads=1)
    run, options = ManualRun(small), {"logit_bias": {7: 9, 8: 9}}
    jobs = [(random_prompt(12 + seed, seed), 90, ["dense", REVIVING][seed % 2]) for seed in range(3)]
    generations = [run.add(*job, **options) for job in jobs]
    run.finish()
    assert [each.generated for each in generations] == [
        llm.generate(*job, speculate="off", **options).token_ids for job in jobs
    ]
    assert scheduler_of(small).preemptions
    assert sum(chunk.completion.stats.accepted_tokens for chunk in run.outcomes.values())


def test_nothing_is_drafted_while_the_batch_is_full(bundle, monkeypatch):
    llm = LLM(bundle, max_sequences=2, threads=1)
    calls = record_calls(llm, monkeypatch)
    llm.generate_batch([random_prompt(5, seed) for seed in range(2)], 20, "dense", **LOOP)
    assert {tuple(rows) for _, rows in calls} == {(5, 5), (1, 1)}


def test_lookup_continues_the_longest_match_and_backs_off_and_comes_back():
    text = np.random.default_rng(0).permutation(5000).tolist()
    lookup = PromptLookup([*text[:200], text[104], 6000, *text[100:105]], 2000)
    assert lookup.draft(3, 0.01) == text[105:108]
    assert len(lookup.draft(15, 0.01)) > len(lookup.draft(15, 0.2)) > len(lookup.draft(15, 1)) == 0
    for start in range(0, 160, 4):  # Three tokens match, and the fourth never does.
        for token in [text[1000 + start], *text[start : start + 3]]:
            lookup.add(token)
    assert lookup.draft(15, 0.15) == []
    for token in text[159:170]:
        lookup.add(token)
    assert lookup.draft(15, 0.15)[:2] == text[170:172]
