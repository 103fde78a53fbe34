"""The thread that runs the scheduler, and the ways to wait for what it computes."""

import asyncio
import atexit
import ctypes
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet, finalize

from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.request import Output, Request
from lazyllm_runtime.engine.scheduler import Scheduler
from lazyllm_runtime.errors import LazyLLMError, RequestCancelledError

logger = logging.getLogger("lazyllm_runtime")

_Jobs = SimpleQueue[Callable[[], None] | None]

_READ_AHEAD = 8
"""A stream with this many chunks unread is paused."""

_engines: "WeakSet[Engine]" = WeakSet()


class Engine:
    """One thread serves every request: torch builds cuDNN's plans for each thread, slowly, and never frees them.

    Callers take no lock, so a signal cannot leave one held.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler: Scheduler | None = scheduler
        self._arrivals: deque[Request[Any]] = deque()
        self._stepping = threading.Lock()
        self._in_background = threading.RLock()
        self._forking: set[int] = set()
        """The threads that are about to fork."""
        self._woken = False
        self._thread: threading.Thread | None
        self._forget_thread()
        self._this_thread = threading.local()
        self._closed_because: str | None = None
        _engines.add(self)

    @property
    def scheduler(self) -> Scheduler:
        """For its settings and counts."""
        scheduler = self._scheduler
        if scheduler is None or self._closed_because:
            raise RequestCancelledError(self._closed_because)
        return scheduler

    def check_open(self) -> None:
        if self._closed_because:
            raise RequestCancelledError(self._closed_because)

    def close(self) -> None:
        """It waits for the call that is running."""
        if self._closed_because is None:
            self._closed_because = "this LLM is closed"
            with self._stepping:
                self._end_all(RequestCancelledError(self._closed_because))
                if self._scheduler:
                    self._scheduler.release()
                self._scheduler = None
            self._end_thread()

    def seconds_stalled(self) -> float:
        """How long some request has been awaited with no progress in any. Any thread may ask."""
        scheduler = self._scheduler
        awaited = [request.awaited_since for request in self._requests() if not request.reader_is_behind()]
        return monotonic() - max(scheduler.progressed_at, min(awaited)) if scheduler and awaited else 0.0

    def wait_until_idle(self) -> None:
        """For tests and benchmarks. Background requests have then ended too, unless paused streams hold the pool."""
        while not self._closed_because and (self._woken or self._stepping.locked()):
            sleep(0.001)

    def run_in_background(self, request: Request[Any]) -> None:
        """At the lowest priority. Nobody waits for it, so it needs its own `deliver`."""
        request.in_background = True
        self._submit([request])

    def resume_background(self) -> None:
        """Once a background request's `reader_is_behind` no longer holds."""
        self._wake()

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """It sees the sequences that start meanwhile."""
        scheduler = self.scheduler
        earlier, scheduler.observer = scheduler.observer, observer
        try:
            yield
        finally:
            scheduler.observer = earlier

    def result(self, request: Request[Output]) -> Output:
        """The last output."""
        return self.results([request])[0]

    def results(self, requests: Sequence[Request[Output]]) -> list[Output]:
        """The first failure ends them all."""
        ended: SimpleQueue[tuple[int, Output | Exception]] = SimpleQueue()
        found: dict[int, Output] = {}

        def deliver(index: int, outcome: Output | Exception, last: bool) -> None:
            if last:
                ended.put((index, outcome))

        self._turn_to(requests)
        with self._sending(requests, deliver) as send_another:
            while len(found) < len(requests):
                index, outcome = ended.get()
                found[index] = _unless_failed(outcome)
                send_another()
        return [found[index] for index in range(len(requests))]

    def stream(self, request: Request[Output]) -> Generator[Output, None, None]:
        """The request starts with the first `next`, and ends if this is closed or dropped."""
        unread: SimpleQueue[tuple[Output | Exception, bool]] = SimpleQueue()
        request.deliver = lambda *delivery: unread.put(delivery)
        turn = self._turn_to(request)
        request.reader_is_behind = lambda: unread.qsize() >= (_READ_AHEAD if turn == [id(request)] else 1)
        try:
            self._submit([request])
            last = False
            while not last:
                self.check_open()
                request.check_cancelled()
                turn, request.awaited_since = self._turn_to(request), monotonic()
                outcome, last = unread.get()
                if not request.finished:
                    self._wake()
                yield _unless_failed(outcome)
        finally:
            request.abandoned = True

    async def astream(self, requests: Sequence[Request[Output]]) -> AsyncGenerator[tuple[int, Output], None]:
        """With each one's index. They run ahead of the reader to the end, and so give up their memory however slow."""
        loop = asyncio.get_running_loop()
        unread: asyncio.Queue[tuple[int, Output | Exception, bool]] = asyncio.Queue()

        def deliver(index: int, outcome: Output | Exception, last: bool) -> None:
            try:
                loop.call_soon_threadsafe(unread.put_nowait, (index, outcome, last))
            except RuntimeError:  # The loop has closed.
                requests[index].abandoned = True

        with self._sending(requests, deliver) as send_another:
            left = len(requests)
            while left:
                index, outcome, last = await unread.get()
                output = _unless_failed(outcome)
                if last:
                    left -= 1
                    send_another()
                yield index, output

    @contextmanager
    def _sending(
        self, requests: Sequence[Request[Output]], deliver: Callable[[int, Output | Exception, bool], None]
    ) -> Iterator[Callable[[], None]]:
        """A few go in at a time, so that the queue stays short. All are abandoned at the end."""
        caller = object()
        for index, request in enumerate(requests):
            request.deliver, request.caller = partial(deliver, index), caller
        unsent = iter(requests)
        try:
            self._submit(list(islice(unsent, 2 * self.scheduler.max_sequences)))
            yield lambda: self._submit(list(islice(unsent, 1)))
        finally:
            for request in requests:
                request.abandoned = True

    def _turn_to(self, awaited: object) -> list[int]:
        """Note what this thread now waits for. A stream looks in the returned list to see if that is still itself.

        A stream whose thread has turned to something else stops at once. So it joins none of that thread's batches,
        and a program with one thread gets the same rounding in every run.
        """
        cell: list[int] = vars(self._this_thread).setdefault("cell", [0])
        cell[0] = id(awaited)
        return cell

    def _submit(self, requests: Sequence[Request[Any]]) -> None:
        if not requests:
            return
        for request in requests:
            self.scheduler.pool.require_room(request.prompt.plan)
            request.stopwatch.start()
            request.awaited_since = monotonic()
        self._arrivals.extend(requests)  # At once, so that they can share a prefill.
        self.check_open()  # Or `close` may have missed it.
        self._wake()

    def _wake(self) -> None:
        self._woken = True
        if not self._stepping.locked() and not self._closed_because:
            self._jobs.put(self._work)
            if self._thread is None:  # If two callers race here, the second thread only takes turns with the first.
                thread = threading.Thread(target=_serve, args=(self._jobs,), name="lazyllm", daemon=True)
                thread.start()
                self._thread = thread

    def _forget_thread(self) -> None:
        """An idle thread holds only the queue, so an engine that is dropped is freed, and ends it."""
        self._jobs: _Jobs = SimpleQueue()
        self._thread = None
        self._end_thread = finalize(self, self._jobs.put, None)
        self._end_thread.atexit = False  # An exit handler may still make a request.

    def _work(self) -> None:
        # A wake that found the lock held is seen here, after the release.
        while self._woken and self._stepping.acquire(blocking=False):
            try:
                self._woken = False
                while self._step():
                    pass
            except BaseException as error:  # A fault of the scheduler's own must not leave readers waiting.
                self._end_all(LazyLLMError(f"the engine failed: {error!r}"))
                logger.exception("the engine failed")
            finally:
                self._stepping.release()

    def _step(self) -> bool:
        if self._closed_because or self._scheduler is None:
            return False
        while self._arrivals:
            self._scheduler.add(self._arrivals.popleft())
        if self._scheduler.step() or self._arrivals:
            return True
        with self._in_background:
            return not self._forking and self._scheduler.step_in_background()

    def _requests(self) -> list[Request[Any]]:
        """Those that someone waits for."""
        entries = [*scheduler.waiting, *scheduler.running] if (scheduler := self._scheduler) else []
        return [each for each in (*self._arrivals.copy(), *(e.request for e in entries)) if not each.in_background]

    def _end_all(self, error: LazyLLMError) -> None:
        if self._scheduler:
            self._scheduler.end_all(error)
        while self._arrivals:
            self._arrivals.popleft().deliver(type(error)(*error.args), True)

    def _before_fork(self) -> None:
        """Background work stops after its running call, so that the child gets a back end that it can use."""
        self._forking.add(threading.get_ident())
        with self._in_background:
            pass

    def _after_fork_in_parent(self) -> None:
        self._forking.discard(threading.get_ident())
        if self._scheduler and self._scheduler.background:
            self._wake()

    def _after_fork_in_child(self) -> None:
        """It has no engine thread, so a step that was under way would never end."""
        if scheduler := self._scheduler:  # Freeing a session waits for its threads, and those stayed in the parent.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(scheduler.backend))))
        if self._stepping.locked() and self._requests():
            self._closed_because = "this process was forked during a request; load the LLM again in the child"
        self._stepping, self._in_background = threading.Lock(), threading.RLock()
        self._forking, self._woken = set(), False
        self._end_thread.detach()
        self._forget_thread()


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job
    jobs.put(None)  # For a second thread.


def _unless_failed(outcome: Output | Exception) -> Output:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _for_every_engine(method: Callable[[Engine], None]) -> None:
    for engine in list(_engines):
        method(engine)


# Python stops a daemon thread wherever it is, and inside ONNX Runtime or torch that aborts the process.
atexit.register(_for_every_engine, Engine.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_for_every_engine, Engine._before_fork),
        after_in_parent=partial(_for_every_engine, Engine._after_fork_in_parent),
        after_in_child=partial(_for_every_engine, Engine._after_fork_in_child),
    )
