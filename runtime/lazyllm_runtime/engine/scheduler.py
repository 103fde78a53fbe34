"""Continuous batching: which requests hold memory, and whose work the next call does."""

from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.cache.kv_pool import KVPool
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.engine.fill import Fill
from lazyllm_runtime.engine.observer import UNOBSERVED, Observer
from lazyllm_runtime.engine.places import (
    Entry,
    callers_with_no_place,
    deadline,
    gives_way,
    next_to_admit,
    next_to_preempt,
)
from lazyllm_runtime.engine.request import DraftRoom, Request
from lazyllm_runtime.engine.runner import Runner, Task
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import LayerWork
from lazyllm_runtime.errors import RequestCancelledError, memory_error, not_finite_error

_SHARED_PREFILL_ROWS = 256
"""Short prompts share a call up to this many rows. Past it, a matmul gains little from more."""
_HEADROOM_STEPS = 32
"""A request is admitted only if all can then take this many steps, or it would soon be preempted."""
_MOST_IN_BACKGROUND = 16


class Scheduler:
    """Only one thread at a time may step it. Others may read its lists and counts."""

    def __init__(self, backend: Backend, pool: KVPool, prefix_cache: PrefixCache | None, max_sequences: int) -> None:
        self.backend, self.pool, self.prefix_cache = backend, pool, prefix_cache
        self.observer = UNOBSERVED
        self._runner, self.max_sequences = Runner(backend), max_sequences
        self.waiting: list[Entry] = []
        self.running: list[Entry] = []
        """The most urgent first."""
        self.background: list[Entry] = []
        """In order of arrival, but for those that were paused. Only the first may hold memory."""
        self.preemptions = 0
        self.queue_length = 0
        """The callers that the latest step left with no place at all."""
        self.progressed_at = monotonic()
        self._arrivals = self._round = self._preemptions_since_a_token = 0
        self._clock = self._decode_due = 0
        """In rows x layers of prefill."""
        self._riders: WeakSet[Task] = WeakSet()
        """Prefills that go with the decode pass under way."""

    def add(self, request: Request[Any]) -> None:
        if request.in_background:
            self.background.append(Entry(request))
            if len(self.background) > _MOST_IN_BACKGROUND:  # The first may be under way.
                self._end(self.background[1], RequestCancelledError("the engine was never idle for long enough"))
            return
        self._arrivals += 1
        entry = Entry(request, request.prompt.prefill_work(self.prefix_cache), round=self._round)
        entry.urgency = deadline(entry, [*self.running, *self.waiting], self._clock), self._arrivals
        self.waiting.append(entry)

    def step(self) -> bool:
        """Make one call of the back end. False if nothing is left but to wait for readers."""
        self._end_cancelled([*self.running, *self.waiting])
        self._admit()
        self.queue_length = callers_with_no_place(self.waiting, self.running)
        if not self._decoding():
            self._start_decode_pass_if_due()
        if tasks := sorted(self._decoding(), key=lambda task: task.layer):
            prefills = (entry.task for entry in self._prefilling())
            riders = [task for task in prefills if task and task.work and task in self._riders]
            size = self._runner.advance(tasks[0], [*tasks[1:], *riders])
            self._clock += size if riders else 0
            self._decode_due = self._clock + self._runner.token_budget
        elif tasks := self._start_prefills():
            self._clock += self._runner.advance(tasks[0], tasks[1:])
        for entry in self.running.copy():
            self._end_step_if_done(entry)
        # Computing the same requests again and again is no progress.
        if tasks and self._preemptions_since_a_token <= 2 * self.max_sequences:
            self.progressed_at = monotonic()
        return any(entry.task or not entry.is_paused for entry in [*self.running, *self.waiting])

    def step_in_background(self) -> bool:
        """One call for a request of the lowest priority, once `step` has nothing to do. False if none can run."""
        self._end_cancelled(self.background.copy())
        if all(each.is_paused for each in self.background):
            return False
        if self.background[0].is_paused:  # Others pass it, and it gives up its memory.
            self._free(self.background[0])
            self.background.sort(key=lambda each: each.is_paused)
        entry = self.background[0]
        if entry.sequence is None:
            if self.pool.most_bytes(entry.request.prompt.plan) > self.pool.free_bytes:
                return False  # Paused streams hold the memory, and keep it.
            self._revise_prompt(entry)
            self._allocate(entry, UNOBSERVED)
        if entry.task is None:
            self._start_step(entry, None)
        if entry.task and entry.task.work:
            self._runner.advance(entry.task, [])
        self._end_step_if_done(entry)
        return True

    def end_all(self, error: Exception) -> None:
        for entry in [*self.running, *self.waiting, *self.background]:
            self._end(entry, type(error)(*error.args))

    def release(self) -> None:
        """Free the model now, though a traceback may still point here."""
        self.prefix_cache = None
        if self.backend.slot_pool:  # The KV pool and ended sequences point to it too.
            self.backend.slot_pool.slots = None
        vars(self.backend).clear()

    def _end_cancelled(self, entries: list[Entry]) -> None:
        for entry in entries:
            with self._ending_on_failure(entry):
                entry.request.check_cancelled()

    def _admit(self) -> None:
        while entry := next_to_admit(self.waiting, self.running):
            if (leaving := self._room_for(entry)) is None:
                return  # Those behind it wait too, or a large request might wait for ever.
            for each in leaving:
                self._preempt(each)
            self.waiting.remove(entry)
            insort(self.running, entry, key=lambda each: each.urgency)
            self._allocate(entry, self.observer)

    def _room_for(self, entry: Entry) -> list[Entry] | None:
        """Those to preempt so that it fits. None if it must wait."""
        staying, leaving = self.running.copy(), []
        shared = self.pool.shared_bytes - sum(map(self._shared_by, self.background[:1]))
        while len(staying) >= self.max_sequences or not self._fit([entry, *staying], max(0, shared)):
            if not gives_way(holder := next_to_preempt(staying), entry, staying):
                return None
            staying.remove(holder)
            leaving.append(holder)
            shared -= self._shared_by(holder)  # Those pages stay in use.
        return leaving

    def _shared_by(self, entry: Entry) -> int:
        return entry.sequence.caches.kv_cache.shared_bytes if entry.sequence else 0

    def _fit(self, entries: list[Entry], shared_bytes: int) -> bool:
        wanted = 0
        for entry in entries:
            slots = entry.sequence.caches.slots if entry.sequence else entry.request.slots_to_start()
            wanted += self.pool.bytes_with_headroom(entry.request.prompt.plan, slots, _HEADROOM_STEPS)
        return wanted - shared_bytes <= self.pool.budget_bytes

    def _allocate(self, entry: Entry, observer: Observer) -> None:
        with self._ending_on_failure(entry), self.backend.memory.active():
            prompt = entry.request.prompt
            entry.sequence = Sequence(
                prompt, self.backend, self.pool.allocate(prompt.plan), self.prefix_cache, observer
            )
            self._reserve(entry, entry.request.slots_to_start())

    def _reserve(self, entry: Entry, slots: list[int]) -> bool:
        """It preempts until there is room. False if that came to the entry itself."""
        while entry.sequence and not self.pool.reserve(entry.sequence.caches, slots):
            if self.background and self.background[0].sequence:
                self._free(self.background[0])
            else:
                self._preempt(next_to_preempt(self.running))
        return entry.sequence is not None

    def _revise_prompt(self, entry: Entry) -> bool:
        """Just before a prefill. True if the request now has another plan, which its caches do not suit."""
        request, planned = entry.request, entry.request.prompt
        if self.prefix_cache and not request.generated:
            request.prompt = request.prompt_to_start(self.prefix_cache)
        return request.prompt is not planned

    def _start_decode_pass_if_due(self) -> None:
        """A small chunk of a prefill goes through the layers with it, so that the weights are read once for both."""
        budget = self._runner.token_budget
        self._riders.clear()
        prefills = self._start_prefills() if self._mixes() else []
        works = [task.work for task in prefills if isinstance(task.work, LayerWork) and task.layer == 0]
        size = sum(len(work.segment) for work in works) * self.backend.manifest.shape.layers
        if size and size <= budget:
            self._riders.update(prefills if self._clock + size <= self._decode_due else ())
        elif self._clock < self._decode_due and self._prefilling():
            return
        for entry in self.running.copy():
            if entry.prefilled and not entry.is_paused:
                self._start_step(entry, self._draft_room())
        self._decode_due = self._clock + budget

    def _mixes(self) -> bool:
        return self.backend.mixes_steps and any(entry.prefilled and not entry.is_paused for entry in self.running)

    def _chunk_rows(self, sequence: Sequence) -> int:
        """The rows whose queries give the scores must be in one chunk."""
        tuning, window = self.backend.tuning, sequence.plan.observation_window
        return min(tuning.chunk_rows, max(tuning.prefill_rows, window)) if self._mixes() else tuning.chunk_rows

    def _start_prefills(self) -> list[Task]:
        """The most urgent, and short ones with it. A prefill that starts late finds more in the prefix cache."""
        tasks: list[Task] = []
        rows, prompts = 0, list[object]()
        for entry in self._prefilling():
            if any(entry.request.prompt is prompt for prompt in prompts) and not entry.has_begun:
                continue  # It will be forked.
            prompts.append(entry.request.prompt)
            rows += entry.request.prompt.plan.prompt_tokens
            if tasks and rows > _SHARED_PREFILL_ROWS:
                break
            if not entry.has_begun and self._revise_prompt(entry):
                self._requeue(entry)
            elif entry.task is None:
                self._start_step(entry, None)
            if entry.task and entry.task.work:
                tasks.append(entry.task)
        return tasks

    def _start_step(self, entry: Entry, room: DraftRoom | None) -> None:
        if (sequence := entry.sequence) is None:
            return
        with self._ending_on_failure(entry), self.backend.memory.active():
            entry.request.stopwatch.start()
            forward = entry.request.next_pass(sequence, room)
            forward.chunk_rows = partial(self._chunk_rows, sequence)
            if self._reserve(entry, sequence.slots_after(forward)):
                entry.task = Task(entry.request.step(sequence, forward), self.backend)

    def _draft_room(self) -> DraftRoom | None:
        """A drafted row slows every sequence of its batch, for the sake of one."""
        count, cost = len(self.running), self.backend.tuning.row_cost
        if self.backend.manifest.recurrences:  # If a guess is wrong, the rows before it are computed again.
            cost *= 2
        if count > 1 and (self.waiting or count >= self.max_sequences):
            return None
        return DraftRoom(count * cost / (1 + (count - 1) * cost), count == 1)

    def _end_step_if_done(self, entry: Entry) -> None:
        if (task := entry.task) is None or task.work:
            return
        request, was_prefill, entry.task, entry.prefilled = entry.request, not entry.prefilled, None, True
        if task.error:
            return self._end(entry, task.error)
        if was_prefill:
            self._fork(entry)
            self._queue_fill(request)
        if task.result:
            self._preemptions_since_a_token = 0
        for output in task.result[: -1 if request.finished else None]:
            request.deliver(output, False)
        if request.finished:
            with self._ending_on_failure(entry), self.backend.memory.active():
                assert entry.sequence
                entry.sequence.keep_reply(request.generated)
            if entry.sequence:
                self._end(entry, task.result[-1])
        elif request.reader_is_behind():
            request.stopwatch.stop()

    def _fork(self, source: Entry) -> None:
        """Requests with the very same prompt, as for `n` answers, share its prefill."""
        for entry in self._prefilling():
            if entry.request.prompt is source.request.prompt and not entry.has_begun:
                assert entry.sequence and source.sequence
                with self._ending_on_failure(entry), self.backend.memory.active():
                    entry.sequence.fork_from(source.sequence)

    def _queue_fill(self, request: Request[Any]) -> None:
        """Once for all of a prompt's answers."""
        if (fill := request.prompt.fill) and all(each.request.prompt is not fill for each in self.background):
            self.add(Fill(fill))

    def _decoding(self) -> list[Task]:
        return [entry.task for entry in self.running if entry.prefilled and entry.task and entry.task.work]

    def _prefilling(self) -> list[Entry]:
        return [entry for entry in self.running if not entry.prefilled]

    def _preempt(self, entry: Entry) -> None:
        self._requeue(entry)
        self.preemptions += 1
        self._preemptions_since_a_token += 1

    def _requeue(self, entry: Entry) -> None:
        self._free(entry)
        self.running.remove(entry)
        self.waiting.append(entry)

    def _end(self, entry: Entry, outcome: Any) -> None:
        """Its memory is free before its reader hears of it."""
        self._free(entry)
        next(each for each in (self.running, self.waiting, self.background) if entry in each).remove(entry)
        if same_caller := [each for each in self.waiting if each.request.caller is entry.request.caller]:
            self._round += 1
            for each in same_caller:
                each.round = self._round
        if isinstance(outcome, FloatingPointError):
            outcome = not_finite_error(self.backend.manifest.dtype)
            if self.prefix_cache:
                self.prefix_cache.clear()
        elif isinstance(outcome, MemoryError):
            outcome = memory_error(outcome, self.backend.manifest.shape.max_context)
        entry.request.deliver(outcome, True)

    def _free(self, entry: Entry) -> None:
        if entry.sequence:
            self.pool.release(entry.sequence.caches)
        entry.sequence, entry.task, entry.prefilled = None, None, False

    @contextmanager
    def _ending_on_failure(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(entry, error)
