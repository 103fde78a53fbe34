"""Requests of the lowest priority, and how the engine knows that it has stalled."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi.testclient import TestClient

from lazyllm_runtime import LLM
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.planning.scorers.meaning import MeaningScorer
from lazyllm_runtime.pruning.policy import Policy, Routing
from lazyllm_runtime.server.app import create_app
from lazyllm_runtime.server.service import LONGEST_STALL_S, Service
from lazyllm_runtime.server.settings import Settings
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import ManualRun, backend_of, fill_of, on, record_calls, scheduler_of, wait_until_idle
from tests.passages import ANSWER, PASSAGES, QUESTION, numbered
from tests.planners import KnowingReranker
from tests.servers import wait_for

LONG = random_prompt(100)


@pytest.fixture
def small(bundle):
    """Its pool holds 144 tokens."""
    return LLM(bundle, threads=1, prefix_cache_mb=1, kv_cache_mb=0.25)


def cached(llm):
    return scheduler_of(llm).prefix_cache.known_length(LAYERS, np.array(LONG))


@pytest.mark.parametrize(("length", "layers_computed_again"), [(8, 0), (90, 2)])
def test_a_fill_yields_to_an_arrival_and_gives_up_its_memory_if_need_be(
    small, monkeypatch, length, layers_computed_again
):
    run, calls = ManualRun(small), record_calls(small, monkeypatch)
    run.add_together([fill_of(LONG, LAYERS)])
    assert [run.scheduler.step(), run.scheduler.step_in_background(), run.scheduler.step_in_background()] == [0, 1, 1]
    generation = run.add(random_prompt(length, 1), 3, "dense")
    run.finish()
    assert (generation.finished, cached(small), run.scheduler.preemptions) == (True, 0, 0)
    assert [rows for _, rows in calls].count([100]) == 2
    run.finish(idle=True)
    assert (cached(small), run.scheduler.pool.used_bytes) == (100, 0)
    assert sum(len(layers) for layers, rows in calls if rows == [100]) == LAYERS + layers_computed_again


def test_a_fill_with_no_room_waits_without_spinning_and_counts_as_no_work(small):
    engine, stream = small._model.engine, small.stream(random_prompt(90, 1), 30, "dense", speculate="off")
    next(stream)
    engine.run_in_background(fill_of(LONG, LAYERS))
    wait_until_idle(small)
    assert (cached(small), engine.seconds_stalled(), engine.scheduler.queue_length) == (0, 0, 0)
    assert len(list(stream)) == 29
    wait_until_idle(small)
    assert (cached(small), engine.scheduler.preemptions) == (100, 0)


def test_only_the_latest_fills_are_kept(small):
    run = ManualRun(small)
    fills = run.add_together([fill_of(random_prompt(10, seed), LAYERS) for seed in range(20)])
    assert [each.request for each in run.scheduler.background] == [fills[0], *fills[5:]]


def test_the_engine_sees_an_arrival_and_a_close_after_one_call_of_a_fill(small, monkeypatch):
    engine, calls, entered, go = small._model.engine, [], threading.Semaphore(0), threading.Semaphore(0)
    run_layers = backend_of(small).run_layers

    def gated(layers, batch):
        calls.append(len(batch))
        if len(batch) == 100:
            entered.release()
            assert go.acquire(timeout=30)
        return run_layers(layers, batch)

    monkeypatch.setattr(backend_of(small), "run_layers", gated)
    engine.run_in_background(fill_of(LONG, LAYERS))
    with ThreadPoolExecutor(1) as pool:
        assert entered.acquire(timeout=30)
        answer = pool.submit(small.generate, [5, 6, 7], 1, "dense")
        wait_for(lambda: engine._arrivals)
        go.release()
        answer.result(30)
        assert entered.acquire(timeout=30)
        monkeypatch.undo()
        closing = pool.submit(small.close)
        wait_for(lambda: engine._closed_because)
        go.release()
        closing.result(30)
    assert calls == [100, 3, 100]


def test_a_program_forks_and_ends_during_a_fill(bundle):
    program = """
import os, sys, threading, time
from lazyllm_runtime import LLM
from lazyllm_runtime.engine.request import Scripted

llm, begun = LLM(sys.argv[1], threads=1), threading.Event()
slow = Scripted(llm._model.plan([5], "dense", 150), lambda logits: begun.set() or time.sleep(0.2) or 5)
slow.deliver = lambda outcome, last: print(outcome)
llm._model.engine.run_in_background(slow)
begun.wait()
if os.fork() == 0:
    os._exit(len(llm.generate("Hi", 3, "dense").token_ids) - 3)
assert os.wait()[1] == 0
begun.clear()
begun.wait()
"""
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"this LLM is closed\n", b"")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in "engine", "scheduler", "request":
        monkeypatch.setattr(f"lazyllm_runtime.engine.{module}.monotonic", lambda: clock.now)
    return clock


def test_health_fails_while_a_request_waits_on_a_stalled_engine(bundle, clock):
    service = Service(Settings(bundle, "m", Policy(), None, 4, 2**20, None, EngineSettings(threads=1)))
    engine, reached, go = service.loading.result().engine, threading.Event(), threading.Event()
    stuck = on(stepped=lambda *_: reached.set() or go.wait(30))
    with TestClient(create_app(service)) as client, ThreadPoolExecutor(1) as pool, engine.observed_by(stuck):
        clock.now += 1000  # Idle time is no stall.
        asking = pool.submit(client.post, "/v1/completions", json={"prompt": "Hi", "max_tokens": 2})
        assert reached.wait(30)
        clock.now += LONGEST_STALL_S - 1
        assert client.get("/health").status_code == 200
        clock.now += 2
        failed = client.get("/health")
        assert (failed.status_code, "no progress for 61 s" in failed.text) == (503, True)
        go.set()
        assert (asking.result(30).status_code, client.get("/health").status_code) == (200, 200)


def test_scoring_passages_holds_up_no_other_client(roomy_bundle):
    policy = Policy(routing=Routing())
    service = Service(Settings(roomy_bundle, "m", policy, None, 4, 2**20, None, EngineSettings(threads=1)))
    reranker, reached, go = KnowingReranker({QUESTION: ANSWER}), threading.Event(), threading.Event()
    reranker.scores = lambda *given, scores=reranker.scores: (reached.set(), go.wait(30), scores(*given))[-1]
    service.loading.result().planner.scorer = MeaningScorer(reranker)
    long, short = ({"prompt": each, "max_tokens": 2} for each in (f"{numbered(PASSAGES[:5])}\n\n{QUESTION}", "Hi"))
    with TestClient(create_app(service)) as client, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(client.post, "/v1/completions", json=long)
        assert reached.wait(30)
        assert (client.post("/v1/completions", json=short).status_code, reranker.read) == (200, [])
        go.set()
        assert asking.result(30).status_code == 200


def test_a_long_prefill_is_progress_but_endless_preemption_is_not(small, clock):
    run, engine = ManualRun(small), small._model.engine
    run.add(LONG, 1, "dense")
    for _ in range(3):
        clock.now += 100
        run.scheduler.step()
        assert engine.seconds_stalled() == 0
    for _ in range(3 * run.scheduler.max_sequences):
        run.scheduler._preempt(run.scheduler.running[0])
        clock.now += 10
        run.scheduler.step()
    assert engine.seconds_stalled() > LONGEST_STALL_S
