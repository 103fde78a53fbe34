"""Who gets a place in the batch next, and who loses one. Callers share the places evenly."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lazyllm_runtime.engine.request import Request
from lazyllm_runtime.engine.runner import Task
from lazyllm_runtime.engine.sequence import Sequence as TokenSequence

_AGEING = 4
"""Later requests may overtake a prefill until they have had this many times its own work."""


@dataclass(eq=False)
class Entry:
    """A request in the scheduler. What it holds of the KV pool is in `sequence.caches`, and nowhere else."""

    request: Request[Any]
    work: int = 0
    """Of its prefill, in rows x layers."""
    urgency: tuple[int, int] = 0, 0
    """Its deadline on the scheduler's clock, and its number. The lowest is prefilled first, and preempted last."""
    round: int = 0
    """When a caller's request ends, its waiting ones move to a new round, behind those of other callers."""
    sequence: TokenSequence | None = None
    task: Task | None = None
    prefilled: bool = False

    @property
    def has_begun(self) -> bool:
        return bool(self.task or (self.sequence and self.sequence.length))

    @property
    def is_paused(self) -> bool:
        return self.request.reader_is_behind()


def deadline(entry: Entry, others: Iterable[Entry], clock: int) -> int:
    """A prompt queues behind its own caller's, so that a large batch is not ahead of everyone who comes later."""
    own = (each for each in others if each.request.caller is entry.request.caller and not each.prefilled)
    ahead = {id(each.request.prompt): each.work for each in own if each.request.prompt is not entry.request.prompt}
    return clock + sum(ahead.values()) + _AGEING * entry.work


def next_to_admit(waiting: Iterable[Entry], running: Iterable[Entry]) -> Entry | None:
    held, ready = _places(running), (each for each in waiting if not each.is_paused)
    return min(ready, key=lambda each: (held[each.request.caller], each.round, each.urgency), default=None)


def next_to_preempt(running: Sequence[Entry]) -> Entry:
    held = _places(running)
    return max(running, key=lambda each: (each.is_paused, held[each.request.caller], each.urgency))


def gives_way(holder: Entry, newcomer: Entry, running: Iterable[Entry]) -> bool:
    """The holder's caller is left with no fewer places than the newcomer's, so it cannot take this one back."""
    held = _places(running)
    return holder.is_paused or held[holder.request.caller] >= held[newcomer.request.caller] + 2


def callers_with_no_place(waiting: Iterable[Entry], running: Iterable[Entry]) -> int:
    return len({each.request.caller for each in waiting} - _places(running).keys())


def _places(running: Iterable[Entry]) -> Counter[object]:
    return Counter(each.request.caller for each in running)
