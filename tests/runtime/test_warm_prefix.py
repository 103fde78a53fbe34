"""The `cached` route, and the fills that lead to it."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest

from lazyllm_runtime import LLM
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.request import Scripted
from lazyllm_runtime.planning.warm_prefix import WarmPrefixes
from lazyllm_runtime.pruning.plan import make_plan
from lazyllm_runtime.pruning.policy import policy_from_json
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import ManualRun, record_calls, scheduler_of, wait_until_idle
from tests.passages import QUESTION, asking

POLICY = {"cuts": [{"layer": 3, "keep": 0.3}], "revive": 0, "routing": {}}
ONLY_CUTS = POLICY | {"routing": {"least_chance": None}}
DENSE = {"cuts": []}
VAGUE = "How far down does that shaft go?"
OTHER_QUESTIONS = ["What was cut at Fenby Quarry?", "Which boats shelter in Dunn Harbour?", "Who built Tarn Mill?"]
TOKEN_MB = LAYERS * 2 * 2 * 16 * 4 / 2**20


@pytest.fixture(scope="module")
def loaded(roomy_bundle):
    return LLM(roomy_bundle, threads=1, prefix_cache_mb=16)


@pytest.fixture
def warm(loaded):
    wait_until_idle(loaded)
    scheduler_of(loaded).prefix_cache.clear()
    loaded._model.warm_prefixes = WarmPrefixes(loaded._model.engine)
    return loaded


def planned(sent, given=None, policy=ONLY_CUTS, salt=0):
    """With `given`, as if passages had been dropped."""
    plan = make_plan(policy_from_json(policy), LAYERS, len(given or sent), 0)
    if given is None:
        return PlannedPrompt(np.array(sent), plan, salt=salt)
    return PlannedPrompt(np.array(sent), replace(plan, route="passages"), given_ids=np.array(given), passages=("one",))


def replay(llm, monkeypatch, prompts, idle):
    """For each, the prompt that it ran as, and the rows x layers that it computed."""
    run, calls, found = ManualRun(llm), record_calls(llm, monkeypatch), []
    for prompt in prompts:
        calls.clear()
        (request,) = run.add_together([Scripted(llm._model.warm_prefixes.finished(prompt), lambda logits: None)])
        run.finish()
        found.append((request.prompt, sum(len(layers) * sum(rows) for layers, rows in calls)))
        assert found[-1][1] <= prompt.plan.prefill_work
        run.finish(idle)
    run.finish(idle=True)
    return zip(*found, strict=True)


def routes(prompts):
    return [each.plan.route for each in prompts]


def turns(*lengths):
    return list(accumulate(random_prompt(length, seed) for seed, length in enumerate(lengths)))


@pytest.mark.parametrize(
    ("questions", "first_route"),
    [([QUESTION, *OTHER_QUESTIONS[:2]], "passages"), ([f"{word}. {VAGUE}" for word in ("Hi", "Now", "Well")], "cuts")],
)
def test_a_prefix_that_comes_again_is_filled_when_the_engine_is_idle(warm, questions, first_route):
    found = []
    for question in questions:
        found.append(warm.generate(asking(question), 3, POLICY))
        wait_until_idle(warm)
    assert [each.stats.route for each in found] == [first_route, first_route, "cached"]
    assert (found[2].stats.reused_layers, found[2].stats.prompt_computed < 0.05) == (LAYERS, True)
    scheduler_of(warm).prefix_cache.clear()
    assert found[2].token_ids == warm.generate(asking(questions[2]), 3, "dense").token_ids


def test_without_idle_time_no_question_pays_for_later_ones(warm, monkeypatch):
    prompts = [planned(random_prompt(300) + random_prompt(20, seed)) for seed in range(1, 5)]
    ran, _ = replay(warm, monkeypatch, prompts, idle=False)
    assert routes(ran) == ["cuts"] * 4


def test_a_prefix_that_dense_left_is_used_at_once_but_only_with_the_same_salt(warm, monkeypatch):
    first, second = turns(200, 20)
    ran, work = replay(
        warm, monkeypatch, [planned(first, policy=DENSE), planned(second, salt=5), planned(second)], True
    )
    assert (routes(ran), ran[1].fill, work[2]) == (["dense", "cuts", "cached"], None, 20 * LAYERS)


def test_a_plan_whose_prefix_has_gone_runs_as_from_cold(warm):
    first, second = turns(200, 20)
    warm.generate(first, 1, "dense")
    run = ManualRun(warm)
    generation = run.add(second, 2, ONLY_CUTS)
    assert generation.prompt.plan.route == "cached"
    run.scheduler.prefix_cache.clear()
    run.finish()
    stats = run.outcomes[generation].completion.stats
    assert (stats.route, stats.prefill_tokens_per_layer) == ("cuts", [220] * 4 + [66] * 2)


@pytest.mark.parametrize(("documents", "cache_tokens"), [(1, 90), (4, 350)], ids=["too long", "too many"])
def test_what_the_cache_could_not_keep_is_never_filled(bundle, monkeypatch, documents, cache_tokens):
    llm = LLM(bundle, threads=1, prefix_cache_mb=cache_tokens * TOKEN_MB)
    prompts = [
        planned(random_prompt(100, each) + random_prompt(20, seed)) for seed in (7, 8, 9) for each in range(documents)
    ]
    ran, _ = replay(llm, monkeypatch, prompts, idle=True)
    assert {(each.plan.route, each.fill) for each in ran} == {("cuts", None)}


@pytest.mark.parametrize("lengths", [(200, 60, 60, 60, 60, 60, 10), (100, 300, 20, 500, 20, 10)])
def test_with_idle_time_a_chat_computes_less_than_under_dense(warm, monkeypatch, lengths):
    _, work = replay(warm, monkeypatch, map(planned, turns(*lengths)), idle=True)
    assert sum(work) < LAYERS * sum(lengths)
    assert all(found <= LAYERS * new for found, new in zip(work[2:], lengths[2:], strict=True))


def test_without_idle_time_a_chat_loses_only_what_its_first_two_turns_computed_past_the_cut(warm, monkeypatch):
    lengths = 200, 60, 60, 60, 60, 60, 10
    ran, work = replay(warm, monkeypatch, map(planned, turns(*lengths)), idle=False)
    assert routes(ran) == ["cuts"] * 2 + ["cached"] * 5
    assert sum(work) == LAYERS * sum(lengths) + 2 * (60 + 78)
    assert work[3:] == tuple(LAYERS * new for new in lengths[3:])


@pytest.mark.parametrize("idle", [True, False])
def test_a_chat_that_drops_passages_computes_less_than_under_dense(warm, monkeypatch, idle):
    sent, given = turns(200, 150, 150, 150, 150, 10), turns(200, 50, 50, 50, 50, 10)
    ran, work = replay(warm, monkeypatch, [planned(sent[0]), *map(planned, sent[1:], given[1:])], idle)
    assert routes(ran) == ["cuts"] + ["passages"] * 5
    assert [(each.plan.cut_layers, each.passages) for each in ran[2:]] == [([], ("one",))] * 4
    assert sum(work) < LAYERS * len(sent[-1])
    assert work[3:] == (50 * LAYERS, 50 * LAYERS, 10 * LAYERS)


def test_a_plan_that_goes_back_to_all_that_was_sent_has_dropped_nothing(warm, monkeypatch):
    first, second = turns(200, 20)
    (_, ran), _ = replay(warm, monkeypatch, [planned(first, policy=DENSE), planned(second, second[100:])], True)
    assert (ran.plan.route, ran.token_ids.tolist(), ran.given_ids, ran.passages) == ("cached", second, None, ())
