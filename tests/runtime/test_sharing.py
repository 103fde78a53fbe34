"""Threads, tasks, cancellation and closing."""

import asyncio
import gc
import itertools
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazyllm_runtime import LLM, LazyLLMError, RequestCancelledError
from tests.checkpoints import LAYERS, random_prompt
from tests.methods import DOCUMENTS, SETTINGS
from tests.schedules import EDGE_SCHEDULES

POLICIES = ["dense", "paper", EDGE_SCHEDULES["revival budget"], {"critiprefill": SETTINGS}]
JOBS = [(random_prompt(30 + 7 * seed, seed), 12, POLICIES[seed % 4]) for seed in range(8)]


@pytest.fixture(scope="module")
def expected(llm):
    return [llm.generate(*job).token_ids for job in JOBS]


class After:
    """An event that is set once it has been looked at so many times."""

    def __init__(self, looks):
        self.looks, self.seen = looks, itertools.count()

    def is_set(self):
        return next(self.seen) >= self.looks


@pytest.mark.parametrize("patience_s", [0, 60])
def test_threads_each_get_their_own_answer(bundle, expected, monkeypatch, patience_s):
    monkeypatch.setattr("lazyllm_runtime.turns._PATIENCE_S", patience_s)
    llm = LLM(bundle, threads=1, prefix_cache_mb=1)
    answer = llm.answer("Hot?", DOCUMENTS, preamble="Read.").token_ids

    def work(index):
        assert llm.answer("Hot?", DOCUMENTS, preamble="Read.").token_ids == answer
        next(llm.stream(*JOBS[index]))
        return [chunk.token_id for chunk in llm.stream(*JOBS[index])], llm.generate(*JOBS[index]).token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [(each, each) for each in expected]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_streams_read_in_turn_keep_their_answers(bundle, expected, backend):
    llm = LLM(bundle, backend=backend)
    steps = list(zip(*(llm.stream(*job) for job in JOBS), strict=True))
    assert [[chunk.token_id for chunk in chunks] for chunks in zip(*steps, strict=True)] == expected


def test_a_stream_left_open_holds_up_no_other_thread(llm, expected):
    stream = llm.stream(*JOBS[1])
    first = next(stream).token_id
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(llm.generate, *JOBS[0]).result(30).token_ids == expected[0]
    assert [first, *(chunk.token_id for chunk in stream)] == expected[1]


def test_a_prefill_stops_between_layers(llm, monkeypatch):
    monkeypatch.setattr("lazyllm_runtime.backends.joined_session._ROWS_A_CALL", 100)
    session, cancel, calls = llm._backend.session, threading.Event(), []
    run = session.run_with_iobinding

    def cancelling(binding):
        calls.append(run(binding))
        if len(calls) == 2:
            cancel.set()

    monkeypatch.setattr(session, "run_with_iobinding", cancelling)
    with pytest.raises(RequestCancelledError):
        llm.generate(random_prompt(100), 5, "dense", cancel=cancel)
    assert len(calls) == 2 < LAYERS


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_cancelling_at_any_moment_leaves_nothing_behind(bundle, expected, backend):
    llm = LLM(bundle, backend=backend, threads=1, prefix_cache_mb=1)
    for looks in range(14):
        with pytest.raises(RequestCancelledError):
            llm.generate(*JOBS[looks % 8], cancel=After(looks))
        assert llm.generate(*JOBS[(looks + looks // 8) % 8]).token_ids == expected[(looks + looks // 8) % 8]


def test_tasks_each_get_their_own_answer(llm, expected):
    async def streamed(job):
        return [chunk.token_id async for chunk in llm.astream(*job)]

    async def main():
        whole = asyncio.gather(*(llm.agenerate(*job) for job in JOBS))
        assert await asyncio.gather(*map(streamed, JOBS)) == [each.token_ids for each in await whole] == expected
        sampled = await llm.agenerate("Hi", 8, temperature=1, seed=3)
        assert sampled.token_ids == llm.generate("Hi", 8, temperature=1, seed=3).token_ids
        with pytest.raises(LazyLLMError, match="empty"):
            await llm.agenerate("")

    asyncio.run(main())


@pytest.fixture
def held(monkeypatch):
    """Makes an LLM wait before its first logits, and counts its steps."""

    def hold(llm):
        reached, go, steps, logits = threading.Event(), threading.Event(), [], llm._executor.logits

        def waiting():
            steps.append(reached.set())
            assert go.wait(30)
            return logits()

        monkeypatch.setitem(vars(llm._executor), "logits", waiting)
        return reached, go, steps

    return hold


def test_cancelling_a_task_stops_its_work_and_the_loop_is_never_blocked(llm, held):
    reached, go, steps = held(llm)

    async def main():
        running, queued = (asyncio.create_task(llm.agenerate("Hi", 100, "dense")) for _ in range(2))
        await asyncio.to_thread(reached.wait)
        running.cancel(), queued.cancel()
        await asyncio.wait([running, queued])
        go.set()
        await llm.agenerate("Hi", 1, "dense")

    asyncio.run(main())
    assert len(steps) == 2


def test_closing_cancels_frees_and_refuses(bundle):
    with LLM(bundle) as llm:
        backend, stream = weakref.ref(llm._backend), llm.stream("Hi", 100, "dense")
        next(stream)
        busy = ThreadPoolExecutor(1).submit(lambda: [llm.generate("Hi", 100, "paper") for _ in itertools.count()])
    assert "closed" in str(busy.exception(30))
    llm.close()
    for call in (
        lambda: next(stream),
        lambda: llm.generate("Hi"),
        lambda: llm.next_logits("Hi"),
        lambda: llm.answer("Hi", ["Ho"]),
        lambda: asyncio.run(llm.agenerate("Hi")),
    ):
        with pytest.raises(LazyLLMError, match="closed"):
            call()
    gc.collect()
    assert backend() is None


def test_the_library_prints_nothing(bundle):
    program = "import sys; from lazyllm_runtime import LLM; LLM(sys.argv[1]).generate('Hi')"
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_an_async_request_refuses_a_cancel_event(llm):
    with pytest.raises(LazyLLMError, match="cancel its task"):
        asyncio.run(llm.agenerate([1], cancel=threading.Event()))
