"""Turn the work that several sequences have asked for into one call of the back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import ForwardBatch, row_slices
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.engine.work import Computation, HeadWork, LayerWork, ScoreWork, SoloWork, WaitWork, Work

_CALLS_A_BUDGET = 4
"""A call cannot be interrupted, so the token budget is spent in this many."""

Kind = TypeVar("Kind", bound=Work)


class Task:
    """One step of one sequence, under way."""

    def __init__(self, computation: Computation[Any], backend: Backend) -> None:
        self._computation, self._backend = computation, backend
        self.work: Work | None = None
        """None once it has ended, with a `result` or an `error`."""
        self.result: Any = None
        self.error: Exception | None = None
        self.resume(None)

    @property
    def layer(self) -> int:
        """The next that it needs. Other work counts as the one after the last."""
        return self.work.layers.start if isinstance(self.work, LayerWork) else self._backend.manifest.shape.layers

    def resume(self, answer: Array) -> None:
        with self.ending_on_failure():
            try:
                self.work = self._computation.send(answer)
            except StopIteration as stop:
                self.work, self.result = None, stop.value

    @contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        try:
            with self._backend.memory.active():
                yield
        except Exception as error:
            self.work, self.error = None, error


class Runner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def token_budget(self) -> int:
        """The prefill between two decode passes, in rows x layers."""
        return self._backend.tuning.prefill_rows * self._backend.manifest.shape.layers

    def advance(self, first: Task, others: Sequence[Task]) -> int:
        """Make one call for `first`, and for those of the others that can share it. Returns its rows x layers."""
        beside = [task for task in others if task.layer == first.layer]
        if isinstance(first.work, HeadWork):
            return self._isolating_failures(self._run_head, _batch(first, first.work, beside, self._fit_the_head))
        if isinstance(work := first.work, SoloWork):
            with first.ending_on_failure():
                first.resume(work.run())
            self._select([first])
            return work.size or self.token_budget
        assert isinstance(first.work, LayerWork)
        batch = _batch(first, first.work, beside, self._fit_the_layers)
        # Stopping where another waits lets the two go on together.
        stops = [task.layer for task in others if task.layer > first.layer]
        return self._isolating_failures(partial(self._run_layers, stops), batch)

    def _select(self, tasks: Sequence[Task]) -> None:
        """Those that have come to a cut are scored together, while their queries hold. Then all wait together."""
        if scoring := {task: task.work for task in tasks if isinstance(task.work, ScoreWork)}:
            self._isolating_failures(self._run_scores, scoring)
        if waiting := {task: task.work for task in tasks if isinstance(task.work, WaitWork)}:
            self._isolating_failures(self._run_wait, waiting)

    def _isolating_failures(self, call: Callable[[dict[Task, Kind]], int], batch: dict[Task, Kind]) -> int:
        """A call that failed can be made again, so each task then tries it alone."""
        if len(batch) > 1:
            with suppress(Exception), self._backend.memory.active():
                return call(batch)
        size = 0
        for task, work in batch.items():
            with task.ending_on_failure():
                size += call({task: work})
        return size

    def _fit_the_layers(self, works: Sequence[LayerWork]) -> bool:
        embed_alike = works[0].layers.start > 0 or len({work.segment.token_ids is None for work in works}) == 1
        segments = [work.segment for work in works]
        return (embed_alike or self._backend.mixes_steps) and self._backend.can_batch(segments)

    def _fit_the_head(self, works: Sequence[HeadWork]) -> bool:
        return self._backend.batches and sum(len(work.states) for work in works) <= self._backend.head_rows

    def _can_join_head(self, works: Sequence[LayerWork], stop: int) -> bool:
        ready = all(work.head_follows and work.layers.stop == stop for work in works)
        return (
            ready and self._backend.joins_head and sum(len(work.segment) for work in works) <= self._backend.head_rows
        )

    def _run_layers(self, stops: Sequence[int], batch: dict[Task, LayerWork]) -> int:
        works = list(batch.values())
        forward, start = ForwardBatch([work.segment for work in works]), works[0].layers.start
        most_layers = max(1, self.token_budget // _CALLS_A_BUDGET // len(forward))
        stop = min(start + most_layers, *stops, *(work.layers.stop for work in works))
        logits = None
        if self._can_join_head(works, stop):
            queries, logits = self._backend.run_to_logits(range(start, stop), forward)
        else:
            queries = self._backend.run_layers(range(start, stop), forward)
        # A task that resumes may embed or score, but runs no layer, so the queries hold for all of them.
        for (task, work), rows in zip(batch.items(), forward.rows, strict=True):
            if stop == work.layers.stop:
                task.resume(queries[rows])
                if logits is not None and task.work:
                    task.resume(logits[rows])
            else:
                task.work = replace(work, layers=range(stop, work.layers.stop))
        self._select([*batch])
        return len(forward) * (stop - start)

    def _run_head(self, batch: dict[Task, HeadWork]) -> int:
        parts = [work.states for work in batch.values()]
        logits = self._backend.logits(parts)
        for task, rows in zip(batch, row_slices(parts), strict=True):
            task.resume(logits[rows])
        return len(logits)

    def _run_scores(self, batch: dict[Task, ScoreWork]) -> int:
        (layer,), windows = {work.layer for work in batch.values()}, [work.windows for work in batch.values()]
        scores = self._backend.importance(layer, [each for own in windows for each in own])
        for task, own in zip(batch, row_slices(windows), strict=True):
            task.resume(scores[own])
        return 0

    def _run_wait(self, batch: dict[Task, WaitWork]) -> int:
        on_host = self._backend.memory.download_all([work.indices for work in batch.values()])
        for task, indices in zip(batch, on_host, strict=True):
            task.resume(indices)
        return 0


def _batch(first: Task, work: Kind, beside: Sequence[Task], fit: Callable[[Sequence[Kind]], bool]) -> dict[Task, Kind]:
    tasks, works = [first], [work]
    for task in beside:
        if isinstance(task.work, type(work)) and fit([*works, task.work]):
            tasks.append(task)
            works.append(task.work)
    return dict(zip(tasks, works, strict=True))
