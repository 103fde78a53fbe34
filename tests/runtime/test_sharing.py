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
from tests.engines import backend_of, on, scheduler_of, watching
from tests.methods import DOCUMENTS, SETTINGS
from tests.schedules import EDGE_SCHEDULES
from tests.servers import wait_for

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


@pytest.mark.parametrize("limits", [{}, {"max_sequences": 2}, {"kv_cache_mb": 0.3}])
def test_threads_each_get_their_own_answer(bundle, expected, limits):
    llm = LLM(bundle, threads=1, prefix_cache_mb=1, **limits)
    answer = llm.answer("Hot?", DOCUMENTS, preamble="Read.").token_ids

    def work(index):
        assert llm.answer("Hot?", DOCUMENTS, preamble="Read.").token_ids == answer
        next(llm.stream(*JOBS[index]))
        return [chunk.token_id for chunk in llm.stream(*JOBS[index])], llm.generate(*JOBS[index]).token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [(each, each) for each in expected]


@pytest.mark.parametrize("settings", [{}, {"backend": "torch"}, {"max_sequences": 1}, {"kv_cache_mb": 0.2}])
def test_streams_read_in_turn_keep_their_answers(bundle, expected, settings):
    llm = LLM(bundle, **settings)
    steps = list(zip(*(llm.stream(*job) for job in JOBS), strict=True))
    assert [[chunk.token_id for chunk in chunks] for chunks in zip(*steps, strict=True)] == expected


def test_a_stream_left_open_holds_up_no_other_thread(llm, expected):
    stream = llm.stream(*JOBS[1])
    first = next(stream).token_id
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(llm.generate, *JOBS[0]).result(30).token_ids == expected[0]
    assert [first, *(chunk.token_id for chunk in stream)] == expected[1]


def test_a_prefill_stops_between_layers(llm, monkeypatch):
    session, cancel, calls = backend_of(llm).session, threading.Event(), []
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


def test_cancelling_a_task_stops_its_work_and_the_loop_is_never_blocked(llm):
    reached, go, steps = threading.Event(), threading.Event(), []

    def hold(sequence, logits):
        steps.append(reached.set())
        assert go.wait(30)

    async def main():
        running = asyncio.create_task(llm.agenerate("Hi", 100, "dense"))
        await asyncio.to_thread(reached.wait)
        queued = asyncio.create_task(llm.agenerate("Hi", 100, "dense"))
        await asyncio.to_thread(wait_for, lambda: llm._model.engine._arrivals)
        running.cancel(), queued.cancel()
        await asyncio.wait([running, queued])
        go.set()
        await llm.agenerate("Hi", 1, "dense")

    with watching(llm, on(stepped=hold)):
        asyncio.run(main())
    assert len(steps) == 2


def test_closing_cancels_frees_and_refuses(bundle):
    with LLM(bundle) as llm:
        session, stream = weakref.ref(backend_of(llm).session), llm.stream("Hi", 100, "dense")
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
    assert session() is None


def test_the_library_prints_nothing(bundle):
    program = "import sys; from lazyllm_runtime import LLM; LLM(sys.argv[1]).generate('Hi')"
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_an_async_request_refuses_a_cancel_event(llm):
    with pytest.raises(LazyLLMError, match="cancel its task"):
        asyncio.run(llm.agenerate([1], cancel=threading.Event()))


def test_an_unread_stream_pauses_and_its_wait_is_not_counted(llm, expected):
    stream, scheduler = llm.stream(*JOBS[0]), scheduler_of(llm)
    first = next(stream)
    wait_for(lambda: not llm._model.engine._stepping.locked())
    (request,) = (entry.request for entry in scheduler.running)
    seconds = request.stopwatch.seconds
    assert (len(request.generated) < 12, request.stopwatch.seconds) == (True, seconds)
    assert [chunk.token_id for chunk in (first, *stream)] == expected[0]
    assert scheduler.pool.used_bytes == 0


@pytest.mark.parametrize(
    "ending",
    [
        "stream = llm.stream('Hi', 100); next(stream)",
        "threading.Thread(target=lambda: [llm.generate('Hi', 100) for _ in range(999)], daemon=True).start()",
        "atexit.register(llm.generate, 'Hi')",
        "llm.generate('Hi'); os._exit(len(llm.generate('Hi', 3).token_ids) - 3) if os.fork() == 0 else None; "
        "assert os.wait()[1] == 0",
        "signal.signal(signal.SIGALRM, lambda *_: llm.close()); signal.setitimer(0, 0.05)\n"
        "with contextlib.suppress(RequestCancelledError):\n while True: llm.generate('Hi', 100)",
    ],
    ids=["open stream", "daemon thread", "atexit", "fork", "close in a signal handler"],
)
def test_a_program_ends_cleanly(bundle, ending):
    program = (
        "import atexit, contextlib, os, signal, sys, threading; from lazyllm_runtime import *; "
        f"llm = LLM(sys.argv[1], threads=1); threading.excepthook = id\n{ending}"
    )
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_dropping_an_llm_frees_it_without_the_collector(bundle, backend):
    llm = LLM(bundle, backend=backend)
    freed = weakref.ref(backend_of(llm))
    gc.disable()
    try:
        llm.generate("Hi", 3, "paper"), list(llm.stream("Hi", 3, "paper"))
        del llm
        wait_for(lambda: freed() is None, 10)
    finally:
        gc.enable()
