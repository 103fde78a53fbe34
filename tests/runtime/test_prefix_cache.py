import random

import numpy as np
import pytest

from lazyllm_runtime import LLM, LazyLLMError
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import ManualRun, scheduler_of
from tests.methods import SETTINGS
from tests.schedules import EDGE_SCHEDULES, cuts, observe, random_policy

SHARED = random_prompt(60)
TOKEN_BYTES = LAYERS * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def loaded(bundle):
    return LLM(bundle, threads=1, prefix_cache_mb=1)


@pytest.fixture
def reusing(loaded):
    scheduler_of(loaded).prefix_cache.clear()
    return loaded


def assert_same(reusing, llm, prompt, policy):
    (found, _, logits), (expected, _, expected_logits) = (observe(each, prompt, 6, policy) for each in (reusing, llm))
    assert found.token_ids == expected.token_ids
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4, rtol=0)
    return found.stats


def test_it_is_off_by_default(llm):
    assert [llm.generate(SHARED, 1, "dense").stats.reused_tokens for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_only_the_layers_up_to_the_first_cut_are_reused(bundle, llm, backend):
    reusing = LLM(bundle, backend=backend, prefix_cache_mb=1)
    for policy, rows in ("dense", [20] * 6), ({"cuts": cuts((1, 0.5))}, [20, 20, 40, 40, 40, 40]):
        assert assert_same(reusing, llm, SHARED + random_prompt(20, 1), policy).reused_tokens == 0
        stats = assert_same(reusing, llm, SHARED + random_prompt(20, 2), policy)
        assert (stats.reused_tokens, stats.prefill_tokens_per_layer, stats.prompt_tokens) == (60, rows, 80)


def test_the_rows_that_give_scores_are_computed_again(reusing, llm):
    policy = EDGE_SCHEDULES["chosen heads, no revival"]
    assert [assert_same(reusing, llm, SHARED, policy).reused_tokens for _ in range(2)] == [0, 60 - 6]


def test_what_critiprefill_thinned_is_neither_stored_nor_replaced(reusing, llm):
    order = [{"critiprefill": SETTINGS}, "dense", {"critiprefill": SETTINGS}]
    assert [assert_same(reusing, llm, SHARED, policy).reused_tokens for policy in order] == [0, 16, 16]


def test_each_turn_of_a_chat_reuses_the_last(reusing, llm):
    reused = [assert_same(reusing, llm, SHARED[:length], "dense").reused_tokens for length in (20, 40, 60, 50)]
    assert reused == [0, 20, 40, 49]
    assert (
        sum(each.prefix.keys_and_values.nbytes for each in scheduler_of(reusing).prefix_cache._entries)
        == 60 * TOKEN_BYTES
    )


@pytest.mark.parametrize("seed", range(4))
def test_no_history_changes_an_answer_or_breaks_the_budget(bundle, llm, seed):
    generator, budget = random.Random(seed), 130 * TOKEN_BYTES
    reusing, prompts, reused = LLM(bundle, threads=1, prefix_cache_mb=budget / 2**20), [SHARED], 0
    policies = ["dense", "paper", random_policy(seed), {"cuts": cuts((1, 0.3)), "critiprefill": SETTINGS}]
    for turn in range(30):
        prompts.append(generator.choice(prompts)[: generator.randint(1, 90)] + random_prompt(turn % 4 * 9, turn))
        reused += assert_same(reusing, llm, prompts[-1], generator.choice(policies)).reused_tokens
        entries = scheduler_of(reusing).prefix_cache._entries
        assert (
            sum(each.prefix.keys_and_values.nbytes + getattr(each.prefix.states, "nbytes", 0) for each in entries)
            <= budget
        )
        assert all(each.parent is None or each.parent in entries for each in entries)
    assert reused > 50


def test_the_least_recently_used_goes_first_and_a_long_prompt_keeps_its_start(bundle):
    reusing = LLM(bundle, threads=1, prefix_cache_mb=100 * TOKEN_BYTES / 2**20)
    order = [(40, 1), (40, 2), (40, 1), (40, 3), (40, 1), (40, 2), (150, 4), (150, 4)]
    reused = [reusing.generate(random_prompt(*each), 1, "dense").stats.reused_tokens for each in order]
    assert reused == [0, 0, 39, 0, 39, 0, 0, 100]


@pytest.mark.parametrize("budget", [-1, "1", float("nan")])
def test_a_bad_budget_is_named(bundle, budget):
    with pytest.raises(LazyLLMError, match="prefix_cache_mb"):
        LLM(bundle, prefix_cache_mb=budget)


def test_a_budget_beyond_memory_is_named(bundle):
    with pytest.raises(LazyLLMError, match="not enough memory for a prefix cache"):
        LLM(bundle, prefix_cache_mb=1e300)


@pytest.mark.parametrize("speculate", ["off", "lookup"])
@pytest.mark.parametrize("policy", ["dense", {"cuts": cuts((1, 0.5))}], ids=["dense", "cuts"])
@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_chats_next_turn_starts_after_the_reply(bundle, reusing, llm, backend, policy, speculate):
    """The reply is longer than the Aux Cache's rows for it, and the prompt's own end is too short to keep alone."""
    reusing = reusing if backend == "onnxruntime" else LLM(bundle, backend=backend, prefix_cache_mb=1)
    reusing.generate(SHARED[:30], 1, policy)
    reply = reusing.generate(SHARED[:33], 80, policy, speculate=speculate).token_ids
    assert assert_same(reusing, llm, SHARED[:33] + reply + SHARED[:9], policy).reused_tokens == 33 + 79


@pytest.mark.parametrize("length", range(32, 36))
def test_a_salted_reply_is_kept_wherever_it_starts(reusing, length):
    reply = reusing.generate(SHARED[:length], 20, "dense", cache_salt="a").token_ids
    turns = (reusing.generate(SHARED[:length] + reply + SHARED[:9], 1, "dense", cache_salt=salt) for salt in "ab")
    assert [each.stats.reused_tokens for each in turns] == [length + 19, 0]


def test_a_reply_to_a_thinned_prompt_is_not_kept(reusing, llm):
    reply = reusing.generate(SHARED, 20, {"critiprefill": SETTINGS}).token_ids
    assert assert_same(reusing, llm, SHARED + reply, "dense").reused_tokens == 16


def test_a_reply_whose_prompt_has_left_the_cache_is_not_kept(bundle, llm, tmp_path):
    """The prompt's states at the first cut are gone by then."""
    reusing, policy = LLM(bundle, threads=1, prefix_cache_mb=1, prefix_cache_dir=tmp_path), {"cuts": cuts((1, 0.5))}
    run = ManualRun(reusing)
    generation = run.add(SHARED, 20, policy)
    while not generation.generated:
        run.scheduler.step()
    run.scheduler.prefix_cache.clear()
    run.finish()
    assert assert_same(reusing, llm, SHARED + generation.generated, policy).reused_tokens == 0
