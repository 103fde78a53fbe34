"""Many sequences at once: the scheduler and the KV pool."""

import random
import re
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from lazyllm_runtime import LLM, LazyLLMError, RequestCancelledError
from lazyllm_runtime.backends.choice import open_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.hybrid import suited_to
from lazyllm_runtime.pruning.policy_names import resolve_policy
from lazyllm_runtime.request_maker import RequestMaker
from tests.checkpoints import CONTEXT, LAYERS, random_prompt
from tests.engines import ManualRun, Recorder, backend_of, fill_of, on, record_calls, scheduler_of, tune, watching
from tests.hybrids import STORED_BUNDLE
from tests.methods import SETTINGS
from tests.schedules import EDGE_SCHEDULES, cuts, random_policy

KV_BYTES, STATE_BYTES = 2 * 2 * 16 * 4, 64 * 4
"""Of a token: in one layer, and in the Aux Cache."""
NO_REVIVAL = {"cuts": cuts((0, 0.25)), "revive": 0}


@pytest.fixture(scope="module")
def with_settings(bundle):
    """LLMs on back ends that are loaded once, so only one may be in use at a time."""
    stored = cache(lambda name: Bundle(STORED_BUNDLE if "hybrid" in name else bundle))
    backend = cache(lambda name: open_backend(stored(name), name.split()[0], "cpu", 1, "stored" in name))

    def make(name="onnxruntime", **settings):
        llm = LLM.__new__(LLM)
        llm._model = Model(stored(name), backend(name), EngineSettings(**settings))
        return llm

    return make


def random_job(generator, manifest):
    seed = generator.randrange(1000)
    mixed = {"cuts": cuts((2, 0.5)), "critiprefill": SETTINGS}
    policy = generator.choice(["dense", "paper", NO_REVIVAL, mixed, random_policy(seed), random_policy(seed + 1)])
    if manifest.recurrences:
        nearest = suited_to(manifest, resolve_policy(policy, replace(manifest, recurrences=[])))
        policy = replace(nearest, critiprefill=None)
    sampling = generator.choice([{}, {"temperature": 0.8, "top_p": 0.9, "seed": seed}])
    prompt = random_prompt(generator.randint(0, 20)) + random_prompt(generator.randint(1, 40), seed)
    return prompt, generator.choice([1, 5, 60, 110]), policy, sampling


def tokens_by_layer(steps):
    """In the order of their slots."""
    return [[token for step in steps.computed for token in step[layer]] for layer in range(LAYERS)]


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("onnxruntime", range(16)),
        ("torch", range(16, 18)),
        ("onnxruntime stored", range(18, 21)),
        ("onnxruntime hybrid", range(4)),
        ("torch hybrid", range(7, 8)),
    ],
)
def test_any_mix_gives_each_sequence_what_it_gets_alone(llm, with_settings, monkeypatch, backend, seeds):
    preempted = cancelled = widest = 0
    llm = with_settings("onnxruntime hybrid") if "hybrid" in backend else llm
    for seed in seeds:
        generator = random.Random(seed)
        jobs, reuses = [random_job(generator, llm._model.manifest) for _ in range(7)], seed % 4 == 3
        largest = max(scheduler_of(llm).pool.most_bytes(llm._model.generation(*job[:3]).prompt.plan) for job in jobs)
        shared = with_settings(
            backend,
            kv_cache_mb=largest * generator.choice([1, 1.2, 1.6, 1.9, 9]) / 2**20,
            max_sequences=generator.choice([2, 3, 16, 16]),
            prefix_cache_mb=0.3 * reuses,
        )
        run, cancels, generations = ManualRun(shared), {}, []
        with monkeypatch.context() as patch, watching(shared, Recorder()) as recorder:
            tune(shared, patch, chunk_rows=generator.choice([9, 32, CONTEXT]), prefill_rows=generator.choice([8, 128]))
            calls = record_calls(shared, patch)
            for *job, sampling in jobs:
                generations.append(run.add(*job, cancel=(cancel := threading.Event()), **sampling))
                cancels[generations[-1]] = cancel
                for _ in range(generator.choice([0, 0, 3, 40])):
                    run.scheduler.step()
                    assert run.scheduler.pool.used_bytes <= run.scheduler.pool.budget_bytes
                    assert len(run.scheduler.running) <= run.scheduler.max_sequences
                if generator.random() < 0.15:
                    cancels[generator.choice(generations)].set()
            run.finish()

        latest = {id(sequence.prompt): steps for sequence, steps in recorder.sequences.items()}
        for (*job, sampling), generation in zip(jobs, generations, strict=True):
            with watching(llm, Recorder()) as alone:
                expected = llm.generate(*job, **sampling)
            if isinstance(outcome := run.outcomes[generation], RequestCancelledError):
                assert cancels[generation].is_set()
                assert generation.generated == expected.token_ids[: len(generation.generated)]
                cancelled += 1
                continue
            found, steps = outcome.completion, latest[id(generation.prompt)]
            assert (found.token_ids, found.text) == (expected.token_ids, expected.text)
            np.testing.assert_allclose(steps.logits[-1], alone.latest.logits[-1], atol=1e-3, rtol=0)
            if not reuses:
                assert tokens_by_layer(steps) == tokens_by_layer(alone.latest)
                assert found.stats.prefill_tokens_per_layer == expected.stats.prefill_tokens_per_layer
                assert found.stats.prompt_computed == expected.stats.prompt_computed
        assert run.scheduler.pool.used_bytes == 0
        preempted += run.scheduler.preemptions
        widest = max(widest, *(len(rows) for _, rows in calls))
    assert (widest > 1) == ("stored" not in backend)
    assert backend != "onnxruntime" or (preempted > 3 and cancelled > 3)
    assert backend != "onnxruntime hybrid" or preempted


def answers(llm, prompt, new_tokens, policy="dense", n=1, **options):
    return RequestMaker(llm._model, options, None, n).generations(prompt, new_tokens, policy)


def pool_for(llm, job, share):
    """In MB, that many times what the job may need."""
    return share * scheduler_of(llm).pool.most_bytes(llm._model.generation(*job[:3]).prompt.plan) / 2**20


def checked_step(run, calls):
    """As the engine steps. Each must end a request or move one on, unless all wait for their readers."""
    scheduler, before = run.scheduler, (len(calls), len(run.outcomes))

    def state():
        return [(each, each.prefilled, each.task and id(each.task.work)) for each in entries()]

    def entries():
        return [*scheduler.running, *scheduler.background]

    earlier, had_work = state(), any(not each.is_paused for each in [*scheduler.running, *scheduler.waiting])
    goes_on = scheduler.step() or (not had_work and scheduler.step_in_background())
    if goes_on or had_work:
        assert (len(calls), len(run.outcomes)) != before or state() != earlier
    held = sum(each.sequence.caches.bytes for each in entries() if each.sequence)
    assert held == scheduler.pool.used_bytes <= scheduler.pool.budget_bytes
    assert len(scheduler.running) <= scheduler.max_sequences
    return goes_on or had_work


@pytest.mark.parametrize("seed", range(4))
def test_long_answers_in_a_tight_pool_always_move_on(llm, with_settings, monkeypatch, seed):
    generator, policies = random.Random(seed), ["dense", "dense", "paper", NO_REVIVAL, EDGE_SCHEDULES["revival budget"]]
    jobs = [
        (random_prompt(generator.randint(4, 30), index), generator.choice([90, 140]), generator.choice(policies))
        for index in range(4)
    ]
    pool = max(pool_for(llm, job, generator.choice([1, 1.3, 2.2])) for job in jobs)
    shared = with_settings(kv_cache_mb=pool, max_sequences=generator.choice([3, 16]), prefix_cache_mb=0.3)
    run, calls, behind = ManualRun(shared), record_calls(shared, monkeypatch), set()
    asked = {"temperature": 1, "seed": seed, "ignore_eos": True}
    callers = [answers(shared, *job, n=generator.choice([1, 1, 3]), **asked) for job in jobs]
    requests = [each for caller in callers for each in caller]
    for each in requests:
        each.reader_is_behind = lambda each=each: each in behind
    fills = [[fill_of(random_prompt(generator.randint(20, 80), 50 + index), LAYERS)] for index in range(3)]
    unsent, tokens, steps_since_a_token = generator.sample([*callers, *fills], 7), 0, 0

    while (goes_on := checked_step(run, calls)) or unsent or behind:
        if unsent and generator.random() < 0.1:
            run.add_together(unsent.pop())
        if generator.random() < 0.005:
            behind |= set(generator.sample(requests, generator.choice([1, len(requests)])))
        elif not goes_on or generator.random() < 0.02:
            behind.clear()
            checked_step(run, calls)
        # Catching up moves a request on too, but it must lead to a new token.
        earlier, tokens = tokens, sum(len(each.generated) for each in requests)
        steps_since_a_token = 0 if tokens > earlier else steps_since_a_token + 1
        assert steps_since_a_token < 140 * (LAYERS + 1)
    run.finish(idle=True)

    assert run.scheduler.preemptions > 1
    assert [run.outcomes[fill] for (fill,) in fills] == [None] * 3
    assert run.scheduler.pool.used_bytes == 0
    for job, caller in zip(jobs, callers, strict=True):
        assert [each.generated for each in caller] == [
            each.token_ids for each in llm.generate_batch([job[0]], *job[1:], n=len(caller), **asked)
        ]


def test_eight_long_answers_finish_in_a_pool_that_holds_three(llm, with_settings):
    prompts = [random_prompt(8, seed) for seed in range(8)]
    run = ManualRun(with_settings(kv_cache_mb=pool_for(llm, (prompts[0], 150, "dense"), 3)))
    generations = [run.add(prompt, 150, "dense", speculate="off", ignore_eos=True) for prompt in prompts]
    assert not all(run.scheduler.step() for _ in range(1500))
    assert run.scheduler.preemptions > 3
    expected = llm.generate_batch(prompts, 150, "dense", ignore_eos=True)
    assert [each.generated for each in generations] == [each.token_ids for each in expected]


@pytest.mark.parametrize("limit", [{}, {"max_sequences": 2}, {"kv_cache_mb": 0.5}])
@pytest.mark.parametrize("kind", ["answers", "prompts", "long prompts"])
def test_one_callers_many_requests_do_not_keep_another_waiting(with_settings, limit, kind):
    llm, length = with_settings(**limit), 100 if kind == "long prompts" else 8
    run, asked = ManualRun(llm), {"speculate": "off", "ignore_eos": True}
    if kind == "answers":
        many = answers(llm, random_prompt(length), 30, n=32, **asked)
    else:
        many = [answers(llm, random_prompt(length, seed), 30, **asked)[0] for seed in range(32)]
    run.add_together(many)
    for _ in range(6):
        run.scheduler.step()
    assert run.scheduler.queue_length == 0  # Or the server could refuse the other.
    begun, other = sum(bool(each.generated) for each in many), run.add(random_prompt(length, 99), 1, "dense")
    while not other.finished:
        run.scheduler.step()
    assert not any(each.finished for each in many)
    assert kind != "long prompts" or sum(bool(each.generated) for each in many) <= begun + 3
    run.scheduler.end_all(LazyLLMError("enough"))


def test_callers_take_turns_at_a_single_place(with_settings):
    llm = with_settings(max_sequences=1)
    run = ManualRun(llm)
    many = run.add_together(answers(llm, random_prompt(4), 3, n=4))
    run.scheduler.step()
    other = run.add(random_prompt(100), 1, "dense")
    run.finish()
    assert list(run.outcomes) == [many[0], other, *many[1:]]


def test_a_prompts_logprobs_are_computed_once_for_all_its_answers(llm, with_settings, monkeypatch):
    shared, rows, prompt = with_settings(max_sequences=4), [], random_prompt(40)
    logits = backend_of(shared).logits
    monkeypatch.setitem(vars(backend_of(shared)), "logits", lambda parts: rows.extend(map(len, parts)) or logits(parts))
    found = shared.generate_batch([prompt], 1, "dense", n=10, prompt_logprobs=3)
    assert sum(count for count in rows if count > 1) == 39
    assert [each.prompt_logprobs for each in found] == [llm.generate(prompt, 1, prompt_logprobs=3).prompt_logprobs] * 10


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("policy", ["dense", "paper", NO_REVIVAL, EDGE_SCHEDULES["revival budget"]])
def test_a_sequence_that_is_preempted_catches_up(llm, with_settings, backend, policy):
    jobs = [(random_prompt(12, seed), 140, policy) for seed in range(2)]
    shared = with_settings(backend, kv_cache_mb=0.4)
    run = ManualRun(shared)
    generations = [run.add(*job, temperature=1, seed=3) for job in jobs]
    run.finish()
    assert run.scheduler.preemptions == 1
    assert [each.generated for each in generations] == [
        llm.generate(*job, temperature=1, seed=3).token_ids for job in jobs
    ]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_different_policies_decode_in_one_pass_split_at_all_their_cuts(with_settings, monkeypatch, backend):
    llm = with_settings(backend)
    run, calls = ManualRun(llm), record_calls(llm, monkeypatch)
    for length, policy in (30, "dense"), (20, NO_REVIVAL), (40, {"cuts": cuts((3, 0.5)), "revive": 0}):
        run.add(random_prompt(length), 4, policy, speculate="off")
    run.finish()
    assert calls[-9:] == [(layers, [1, 1, 1]) for layers in (range(1), range(1, 4), range(4, 6))] * 3


def test_a_short_request_overtakes_a_long_prefill_which_yields_to_its_decode(long_bundle, monkeypatch):
    llm = LLM(long_bundle, threads=1)
    run, calls = ManualRun(llm), record_calls(llm, monkeypatch)
    long = run.add(random_prompt(1000), 1, "dense")
    run.scheduler.step()
    short = run.add(random_prompt(10), 4, "dense")
    while not short.finished:
        run.scheduler.step()
    assert [rows for _, rows in calls] == [[1000], [10], *[[1000], [1]] * 3]
    assert not long.generated
    run.finish()


def test_short_requests_cannot_starve_a_long_one(long_bundle):
    run = ManualRun(LLM(long_bundle, threads=1))
    long, served = run.add(random_prompt(400), 1, "dense"), 0
    while not long.finished:
        if len(run.scheduler.running) < 3:
            run.add(random_prompt(100), 1, "dense")
            served += 1
        run.scheduler.step()
        assert served < 30


@pytest.mark.parametrize("where", ["its own step", "the shared call", "its logits"])
def test_a_failure_ends_only_its_own_request(llm, with_settings, monkeypatch, where):
    jobs = [(random_prompt(20 + seed, seed), 8, "paper") for seed in range(3)]
    shared = with_settings()
    run, run_layers = ManualRun(shared), backend_of(shared).run_layers

    def stepped(sequence, logits):
        if sequence.plan.prompt_tokens == 21 and sequence.length == 24:
            if where == "its own step":
                raise ValueError("a fault")
            if where == "its logits":
                sequence.caches.kv_cache.pair(0)[1][0, :, :24] = np.nan

    def failing(layers, batch):
        if where == "the shared call" and any(len(each) == 21 for each in batch.segments):
            raise MemoryError("a fault")
        return run_layers(layers, batch)

    monkeypatch.setitem(vars(backend_of(shared)), "run_layers", failing)
    with watching(shared, on(stepped=stepped)):
        first, failed, last = (run.add(*job) for job in jobs)
        run.finish()
    message = {"its own step": "a fault", "the shared call": "not enough memory", "its logits": "not finite"}[where]
    assert message in str(run.outcomes[failed])
    assert [first.generated, last.generated] == [llm.generate(*job).token_ids for job in jobs[::2]]
    assert run.scheduler.pool.used_bytes == 0


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_sequence_reserves_what_it_uses(with_settings, backend):
    llm, used = with_settings(backend), []
    with watching(llm, on(stepped=lambda *_: used.append(scheduler_of(llm).pool.used_bytes))):
        llm.generate(random_prompt(64), 3, "dense")
        llm.generate(random_prompt(64), 3, NO_REVIVAL)
    slots = [64 * LAYERS, 80 * LAYERS, 80 * LAYERS, 64 + 16 * 5, 80 + 32 * 5, 80 + 32 * 5]
    assert used == [count * KV_BYTES + 80 * STATE_BYTES for count in slots]


def test_a_request_that_can_never_fit_is_refused_at_once_with_both_numbers(with_settings):
    llm = with_settings(kv_cache_mb=0.125)
    with pytest.raises(
        LazyLLMError, match=r"100 prompt tokens and up to 5 new need (\S+) MB.* has 0\.125 MB"
    ) as refused:
        llm.stream(random_prompt(100), 5, "dense")
    needed = float(re.search(r"need (\S+) MB", str(refused.value))[1])
    assert needed == pytest.approx(112 * (LAYERS * KV_BYTES + STATE_BYTES) / 2**20, 1e-5)
    assert len(llm.generate(random_prompt(100), 5, NO_REVIVAL).token_ids) == 5
    for call in lambda: llm.next_logits(random_prompt(100), "dense"), lambda: llm.answer("Hot?", ["Tea is hot."]):
        with pytest.raises(LazyLLMError, match="the pool has"):
            call()


def test_generate_batch_gives_what_generate_does_in_order(llm):
    prompts = ["Hello", random_prompt(70), [{"role": "user", "content": "Hi"}], *map(random_prompt, range(1, 40))]
    options = {"temperature": 0.7, "seed": 5, "stop": "a"}
    found = llm.generate_batch(prompts, 6, "paper", **options)
    expected = [llm.generate(prompt, 6, "paper", **options) for prompt in prompts]
    assert [(each.text, each.token_ids) for each in found] == [(each.text, each.token_ids) for each in expected]
    assert llm.generate_batch([]) == []
    assert len(llm.generate_batch(np.array([[5, 6], [7, 8]]), 1)) == 2


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("one", "list of prompts"),
        ([5, 6], "list of prompts"),
        ([{"role": "user", "content": "Hi"}], "list of prompts"),
        (None, "list of prompts"),
        (["fine", ""], "prompt 1: the prompt is empty"),
    ],
)
def test_a_bad_batch_is_named_before_any_of_it_runs(llm, monkeypatch, prompts, message):
    calls = record_calls(llm, monkeypatch)
    with pytest.raises(LazyLLMError, match=message):
        llm.generate_batch(prompts)
    assert calls == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_cache_mb", 0),
        ("kv_cache_mb", "8"),
        ("kv_cache_mb", float("inf")),
        ("max_sequences", 0),
        ("max_sequences", 1e3),
    ],
)
def test_bad_limits_are_named(bundle, name, value):
    with pytest.raises(LazyLLMError, match=name):
        LLM(bundle, **{name: value})
