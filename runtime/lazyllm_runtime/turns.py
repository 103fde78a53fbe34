"""An LLM has one set of caches. This decides whose turn it is, among threads and unfinished streams."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from lazyllm_runtime.stepping import Request

_PATIENCE_S = 0.5
"""How long a stream keeps its turn while its reader is away. Changing turns copies its caches out and back."""
_POLL_S = 0.02


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._running = False
        self._owner: Request | None = None
        """The unfinished request whose state is in the caches."""
        self._owner_thread, self._idle_since = 0, 0.0

    @contextmanager
    def taken(self, request: Request | None, check: Callable[[], None]) -> Iterator[None]:
        """First come, first served. `check` may raise to give up waiting."""
        self._wait(request, check)
        try:
            yield
        finally:
            with self._changed:
                self._running, self._owner_thread, self._idle_since = False, threading.get_ident(), monotonic()
                self._changed.notify_all()

    @contextmanager
    def finishing(self, request: Request) -> Iterator[None]:
        """Wraps all of a request's steps. After it, nobody waits for that request or saves its state."""
        try:
            yield
        finally:
            with self._changed:
                if self._owner is request:
                    self._owner = None
                    self._changed.notify_all()

    def hand_caches_to(self, request: Request | None) -> None:
        """First thing in a turn."""
        owner = self._owner
        if owner is not request:
            if owner is not None:
                owner.suspend()
            self._owner = request
            if request is not None:
                request.resume()

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)

    def _wait(self, request: Request | None, check: Callable[[], None]) -> None:
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                check()
                while self._running or not self._may_go(request, ticket):
                    self._changed.wait(_POLL_S)
                    check()
                self._running = True
            finally:
                self._waiting.remove(ticket)

    def _may_go(self, request: Request | None, ticket: object) -> bool:
        if self._owner is not None and self._owner is request:
            return True
        # A thread cannot come back to its stream while it waits here.
        away = self._owner_thread == threading.get_ident() or monotonic() - self._idle_since > _PATIENCE_S
        return self._waiting[0] is ticket and (self._owner is None or away)
