"""Continuous batching: which requests hold memory, and whose work the next call does."""

from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.cache.kv_pool import KVPool
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.engine.observer import UNOBSERVED
from lazyllm_runtime.engine.request import DraftRoom, Request
from lazyllm_runtime.engine.runner import Runner, Task
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.errors import memory_error, not_finite_error
from lazyllm_runtime.routing.warm_prefix import WarmPrefixes

_PATIENCE = 4
"""Later requests may overtake a prefill until they have had this many times its own work."""
_SHARED_PREFILL_ROWS = 256
"""Short prompts share a call up to this many rows. Past it, a matmul gains little from more."""
_HEADROOM_STEPS = 32
"""A request is admitted only if all can then take this many steps, or it would soon be set aside."""


@dataclass(order=True)
class _Entry:
    deadline: int
    """On the scheduler's clock. The earliest is admitted and prefilled first, and set aside last."""
    arrival: int
    request: Request[Any] = field(compare=False)
    slots: list[int] = field(compare=False)
    """By stage, what it last asked the pool for."""
    sequence: Sequence | None = field(default=None, compare=False)
    task: Task | None = field(default=None, compare=False)
    prefilled: bool = field(default=False, compare=False)


class Scheduler:
    """Only one thread at a time may use it."""

    def __init__(self, backend: Backend, pool: KVPool, prefix_cache: PrefixCache | None, max_sequences: int) -> None:
        self.backend, self.pool, self.prefix_cache = backend, pool, prefix_cache
        self._warm_prefixes = WarmPrefixes(prefix_cache, backend.manifest.shape.layers) if prefix_cache else None
        self.observer = UNOBSERVED
        self._runner, self.max_sequences = Runner(backend), max_sequences
        self.waiting: list[_Entry] = []
        self.running: list[_Entry] = []
        self.times_set_aside = 0
        self.queue_length = 0
        """Those left waiting by the latest step. Other threads may read these two."""
        self._arrivals = 0
        self._replanned: tuple[Any, Any] = None, None
        """The latest prompt as it came, and as it is to be run."""
        self._clock = self._decode_due = 0
        """In rows x layers of prefill."""

    def add(self, request: Request[Any]) -> None:
        if self._warm_prefixes and request.prompt.plan.policy.routing:
            if request.prompt is not self._replanned[0]:  # Requests that share a prompt go on sharing it.
                warm = self._warm_prefixes.plan_for(request.prompt)
                fits = self.pool.most_bytes(warm) <= self.pool.budget_bytes
                self._replanned = request.prompt, replace(request.prompt, plan=warm) if fits else request.prompt
            request.prompt = self._replanned[1]
        plan, work = request.prompt.plan, request.prompt.prefill_work(self.prefix_cache)
        self._arrivals += 1
        insort(self.waiting, _Entry(self._clock + _PATIENCE * work, self._arrivals, request, plan.prefill_slots()))

    def step(self) -> bool:
        """Make one call of the back end. False if there is nothing to do."""
        for entry in [*self.running, *self.waiting]:
            with self._ending_on_failure(entry):
                entry.request.check_cancelled()
        self._admit()
        self.queue_length = len(self.waiting)
        if not self._decoding() and (self._clock >= self._decode_due or not self._prefilling()):
            self._start_decode_pass()
        if decoding := sorted(self._decoding(), key=lambda task: task.layer):
            self._runner.advance(decoding[0], decoding[1:])
        elif prefilling := self._start_prefills():
            self._clock += self._runner.advance(prefilling[0], prefilling[1:])
        for entry in self.running.copy():
            if entry.task and entry.task.work is None:
                self._end_step(entry, entry.task)
        return any(entry.task or not entry.request.reader_is_behind() for entry in [*self.running, *self.waiting])

    def end_all(self, error: Exception) -> None:
        for entry in [*self.running, *self.waiting]:
            self._end(entry, type(error)(*error.args))

    def release(self) -> None:
        """Free the model now, though a traceback may still point here."""
        self.prefix_cache = self._warm_prefixes = None
        vars(self.backend).clear()

    def _admit(self) -> None:
        for entry in [entry for entry in self.waiting if not entry.request.reader_is_behind()]:
            while not self._has_room_for(entry):
                if not (paused := self._paused()):
                    return  # Those behind it wait too, or a large request might wait for ever.
                self._set_aside(paused[-1])
            self.waiting.remove(entry)
            insort(self.running, entry)
            with self._ending_on_failure(entry), self.backend.memory.active():
                prompt = entry.request.prompt
                entry.sequence = Sequence(
                    prompt, self.backend, self.pool.allocate(prompt.plan), self.prefix_cache, self.observer
                )
                self.pool.reserve(entry.sequence.caches, entry.slots)

    def _has_room_for(self, entry: _Entry) -> bool:
        if len(self.running) >= self.max_sequences:
            return False
        wanted = (
            self.pool.bytes_with_headroom(each.request.prompt.plan, each.slots, _HEADROOM_STEPS)
            for each in [entry, *self.running]
        )
        return sum(wanted) <= self.pool.budget_bytes

    def _start_decode_pass(self) -> None:
        for entry in self.running.copy():
            if entry.prefilled and not entry.request.reader_is_behind():
                self._start_step(entry)
        self._decode_due = self._clock + self._runner.turn_size

    def _start_prefills(self) -> list[Task]:
        """The most urgent, and short ones with it. A prefill that starts late finds more in the prefix cache."""
        tasks: list[Task] = []
        rows, prompts = 0, list[object]()
        for entry in self._prefilling():
            if any(entry.request.prompt is prompt for prompt in prompts) and not _has_begun(entry):
                continue  # It will be forked.
            prompts.append(entry.request.prompt)
            rows += entry.request.prompt.plan.prompt_tokens
            if tasks and rows > _SHARED_PREFILL_ROWS:
                break
            if entry.task is None:
                self._start_step(entry)
            if entry.task and entry.task.work:
                tasks.append(entry.task)
        return tasks

    def _start_step(self, entry: _Entry) -> None:
        if (sequence := entry.sequence) is None:  # It has just been set aside for another.
            return
        with self._ending_on_failure(entry), self.backend.memory.active():
            entry.request.stopwatch.start()
            token_ids = entry.request.next_tokens(sequence, self._draft_room())
            entry.slots = sequence.slots_after(len(token_ids))
            while not self.pool.reserve(sequence.caches, entry.slots):
                self._set_aside((self._paused() or self.running)[-1])
                if entry.sequence is None:
                    return
            entry.task = Task(entry.request.step(sequence, token_ids), self.backend)

    def _draft_room(self) -> DraftRoom | None:
        """A drafted row slows every sequence of its batch, for the sake of one."""
        count, cost = len(self.running), self.backend.tuning.row_cost
        if count > 1 and (self.waiting or count >= self.max_sequences):
            return None
        return DraftRoom(count * cost / (1 + (count - 1) * cost), count == 1)

    def _end_step(self, entry: _Entry, task: Task) -> None:
        request, was_prefill, entry.task, entry.prefilled = entry.request, not entry.prefilled, None, True
        if task.error:
            return self._end(entry, task.error)
        if was_prefill:
            self._fork(entry)
        for output in task.result[: -1 if request.finished else None]:
            request.deliver(output, False)
        if request.finished:
            self._end(entry, task.result[-1])
        elif request.reader_is_behind():
            request.stopwatch.stop()

    def _fork(self, source: _Entry) -> None:
        """Requests with the very same prompt, as for `n` answers, share its prefill."""
        for entry in self._prefilling():
            if entry.request.prompt is source.request.prompt and not _has_begun(entry):
                assert entry.sequence and source.sequence
                with self._ending_on_failure(entry), self.backend.memory.active():
                    entry.sequence.fork_from(source.sequence)

    def _decoding(self) -> list[Task]:
        return [entry.task for entry in self.running if entry.prefilled and entry.task and entry.task.work]

    def _prefilling(self) -> list[_Entry]:
        return [entry for entry in self.running if not entry.prefilled]

    def _paused(self) -> list[_Entry]:
        return [entry for entry in self.running if entry.request.reader_is_behind()]

    def _set_aside(self, entry: _Entry) -> None:
        self._remove(entry)
        insort(self.waiting, entry)
        self.times_set_aside += 1

    def _end(self, entry: _Entry, outcome: Any) -> None:
        """Its memory is free before its reader hears of it."""
        self._remove(entry)
        if isinstance(outcome, FloatingPointError):
            outcome = not_finite_error(self.backend.manifest.dtype)
            if self.prefix_cache:
                self.prefix_cache.clear()
        elif isinstance(outcome, MemoryError):
            outcome = memory_error(outcome, self.backend.manifest.shape.max_context)
        entry.request.deliver(outcome, True)

    def _remove(self, entry: _Entry) -> None:
        (self.running if entry in self.running else self.waiting).remove(entry)
        if entry.sequence:
            self.pool.release(entry.sequence.caches)
        entry.sequence, entry.task, entry.prefilled = None, None, False

    @contextmanager
    def _ending_on_failure(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(entry, error)


def _has_begun(entry: _Entry) -> bool:
    return bool(entry.task or (entry.sequence and entry.sequence.length))
