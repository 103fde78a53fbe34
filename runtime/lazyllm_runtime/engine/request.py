"""What the scheduler runs. A request outlives its sequence, which is dropped if the request is preempted."""

import reprlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic, perf_counter
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.cache.aux_cache import MOST_STEP_TOKENS
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.decoding.logprobs import logprob_of
from lazyllm_runtime.engine.block_sparse import BlockSparsePrefill
from lazyllm_runtime.engine.decode import Decode
from lazyllm_runtime.engine.forward import ForwardPass
from lazyllm_runtime.engine.images import PrefillWithRegisters
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import Computation, HeadWork
from lazyllm_runtime.errors import LazyLLMError, RequestCancelledError
from lazyllm_runtime.results import Logprob

Output = TypeVar("Output")
Logits = NDArray[np.float32]


@dataclass(frozen=True)
class DraftRoom:
    row_cost: float
    """The share of a step's time that a drafted row would add."""
    is_alone: bool


class Stopwatch:
    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds = seconds
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        return self._seconds + (0 if self._since is None else perf_counter() - self._since)

    def start(self) -> None:
        self._seconds, self._since = self.seconds, perf_counter()

    def stop(self) -> None:
        self._seconds, self._since = self.seconds, None


class Request(ABC, Generic[Output]):
    in_background = False
    """If so, it runs only while the engine has nothing else to do, and is the first to lose its memory."""

    def __init__(self, prompt: PlannedPrompt, cancel: threading.Event | None = None, spent_s: float = 0.0) -> None:
        """`spent_s` is the time that it took to prepare."""
        self.prompt, self._cancel = prompt, cancel
        self.stopwatch = Stopwatch(spent_s)
        self.caller = object()
        """The requests of one call have the same, and share that caller's part of the batch."""
        self.awaited_since = monotonic()
        self.generated: list[int] = []
        self.finished = self.abandoned = False
        self.deliver: Callable[[Output | Exception, bool], object]
        """(an output or a failure, whether it is the last). Whoever reads the request sets this, and the next."""
        self.reader_is_behind: Callable[[], bool] = lambda: False

    def check_cancelled(self) -> None:
        if self.abandoned:
            raise RequestCancelledError("the request was cancelled")
        check_cancelled(self._cancel)

    def prompt_to_start(self, prefix_cache: PrefixCache) -> PlannedPrompt:
        """What the plan counted on may have left the cache while the request waited."""
        other = self.prompt.if_evicted
        return other if other and self.prompt.prefill_work(prefix_cache) > other.plan.prefill_work else self.prompt

    def slots_to_start(self) -> list[int]:
        """By stage, enough to reach its next token, even if it must first catch up."""
        plan = self.prompt.plan
        return plan.slots_after(plan.prefill_slots(), 0, len(self.generated))

    def next_pass(self, sequence: Sequence, room: DraftRoom | None) -> ForwardPass:
        """After the request was preempted, or a step taken back, its sequence catches up on the generated tokens."""
        if not sequence.length:
            return _prefill(self.prompt, sequence.backend)
        # Each token selects for itself where revival is on, so there they go one at a time, as they first did.
        most = 1 if self.prompt.plan.revives else MOST_STEP_TOKENS
        start = sequence.length - len(self.prompt.token_ids)
        return Decode(sequence, np.array(self.generated[start : start + most]))

    def is_catching_up(self, sequence: Sequence) -> bool:
        """After a step."""
        return sequence.length < len(self.prompt.token_ids) + len(self.generated)

    @abstractmethod
    def step(self, sequence: Sequence, forward: ForwardPass) -> Computation[list[Output]]:
        """Step the sequence. Then, unless it is catching up, append to `generated` or set `finished`."""


class Scripted(Request[None]):
    """The caller sees each step's logits, on the engine's thread, and gives the next token or None to end."""

    def __init__(self, prompt: PlannedPrompt, choose: Callable[[Logits], int | None]) -> None:
        super().__init__(prompt)
        self._choose = choose

    def step(self, sequence: Sequence, forward: ForwardPass) -> Computation[list[None]]:
        (logits,) = yield from sequence.step(forward)
        if not self.is_catching_up(sequence):
            token = self._choose(logits)
            if token is None or len(self.generated) == self.prompt.plan.decode_steps:
                self.finished = True
            else:
                self.generated.append(token)
        return [None] * self.finished


def _prefill(prompt: PlannedPrompt, backend: Backend) -> ForwardPass:
    if prompt.visual and prompt.visual.registers:
        return PrefillWithRegisters(backend, prompt.token_ids, prompt.visual)
    if prompt.plan.policy.critiprefill:
        return BlockSparsePrefill(backend, prompt.token_ids, prompt.plan)
    return ForwardPass(backend, prompt.token_ids)


def prompt_logprobs(sequence: Sequence, top: int) -> Computation[list[Logprob]]:
    """After a dense prefill, of each token that it computed but the first."""
    found: list[Logprob] = []
    rows, last = sequence.backend.head_rows, sequence.length - 1
    for start in range(sequence.reused_tokens, last, rows):
        tokens = np.arange(start, min(start + rows, last))
        logits = require_finite((yield HeadWork(sequence.states(tokens))))
        found += map(partial(logprob_of, top=top), sequence.prompt.token_ids[tokens + 1].tolist(), logits)
    return found


def check_cancelled(cancel: threading.Event | None) -> None:
    if cancel is not None and not callable(getattr(cancel, "is_set", None)):
        raise LazyLLMError(f"cancel must be a threading.Event, not {reprlib.repr(cancel)}")
    if cancel is not None and cancel.is_set():
        raise RequestCancelledError("the request was cancelled")


def require_finite(logits: Logits) -> Logits:
    """The scheduler turns the error into advice."""
    if not np.isfinite(logits).all():
        raise FloatingPointError
    return logits
