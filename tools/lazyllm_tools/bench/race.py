"""Measure every engine on every workload: memory and load time alone, then speed in turns."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from time import sleep

from lazyllm_runtime import LazyLLMError, Policy
from lazyllm_runtime.engine.request import Logits
from lazyllm_tools.bench.engines import Engine
from lazyllm_tools.bench.worker import TUNED_ALLOCATOR, Call, Loaded, LoadRun, Run, Unloaded, in_worker
from lazyllm_tools.bench.workloads import Workload
from lazyllm_tools.evaluation.divergence import Predictions

logger = logging.getLogger("lazyllm_tools")

_SETTLE_S = 0.1
"""For the last engine's threads to stop spinning."""
_KL_TEXT, _KL_REPLY = 384, 64
"""In tokens: the start of the longest prompt, of which the end is predicted."""


@dataclass
class Entrant:
    name: str
    engine: Engine
    policy: Policy | None = None
    """None for a peer."""
    version: str = ""
    precision: str = ""
    divergence: float | None = None
    """From float32. None for a pruning policy, whose cost lazyllm-eval measures."""
    load_s: float = 0.0
    peak_bytes: list[int] = field(default_factory=list)
    """By workload."""
    runs: list[list[Run]] = field(default_factory=list)
    """By workload, then round."""
    load_runs: list[list[LoadRun]] = field(default_factory=list)
    """Likewise, with many clients."""


class Race:
    def __init__(
        self, workloads: Sequence[Workload], new_tokens: int, threads: int, progress: Callable[[str, int, int], None]
    ) -> None:
        self._workloads, self._new_tokens, self._threads, self._progress = workloads, new_tokens, threads, progress
        self._longest = max((prompt for workload in workloads for prompt in workload.prompts), key=len)
        self.entrants: list[Entrant] = []
        self.skipped: dict[str, str] = {}

    @contextmanager
    def skipping_on_failure(self, name: str, is_peer: bool = True) -> Iterator[None]:
        try:
            yield
        except LazyLLMError as error:
            if not is_peer:
                raise
            self.skipped[name] = " ".join(str(error).split())
            self.entrants = [each for each in self.entrants if each.policy is not None or each.name != name]
            logger.warning("skipped %s: %s", name, self.skipped[name])

    def measure_memory(self) -> None:
        """A new process each, with the ordinary allocator. The workloads are in rising order, and so are the peaks."""
        for index, entrant in enumerate(entrants := self.entrants):
            self._progress(f"Memory of {entrant.name}", index, len(entrants))
            with self._guarding(entrant), self._worker(entrant.engine, {}) as call:
                entrant.load_s, *_ = call(Loaded.describe)
                for workload in self._workloads:
                    call(Loaded.run, workload.prompts[0], self._new_tokens, entrant.policy)
                    entrant.peak_bytes.append(call(Loaded.peak_bytes))

    def measure_divergence(self, reference: Engine) -> None:
        text = self._longest[:_KL_TEXT]
        prompt = text[: max(len(text) - _KL_REPLY, -(-len(text) // 2))]
        reply = text[len(prompt) :] or text

        @cache
        def logits(engine: Engine) -> list[Logits]:
            with in_worker({}, Unloaded, engine, self._threads) as call:
                return list(call(Unloaded.logits_along, prompt, reply))

        exact = Predictions.of(reply, logits(reference))
        for index, entrant in enumerate(entrants := self.entrants):
            self._progress(f"Accuracy of {entrant.name}", index, len(entrants))
            if entrant.policy in (None, Policy()):
                with self._guarding(entrant):
                    entrant.divergence = exact.divergence(logits(entrant.engine))

    def measure_speed(self) -> None:
        def run(call: Call, entrant: Entrant, index: int, turn: int) -> None:
            prompt = self._workloads[index].prompts[turn]
            entrant.runs[index].append(call(Loaded.run, prompt, self._new_tokens, entrant.policy))

        self._take_turns(len(self._workloads[0].prompts), run)

    def measure_load(self, clients: int, rounds: int) -> None:
        """The prompts are shared out among the rounds."""

        def run(call: Call, entrant: Entrant, index: int, turn: int) -> None:
            prompts = self._workloads[index].prompts[turn::rounds]
            entrant.load_runs[index].append(call(Loaded.run_load, prompts, clients, self._new_tokens, entrant.policy))

        self._take_turns(rounds, run)

    def _take_turns(self, rounds: int, run: Callable[[Call, Entrant, int, int], None]) -> None:
        """Our policies share a process. All processes stay loaded, so that a round's runs are close in time."""
        with ExitStack() as workers:
            calls: dict[Engine, Call] = {}
            for index, entrant in enumerate(entrants := self.entrants):
                self._progress(f"Warming up {entrant.name}", index, len(entrants))
                entrant.runs, entrant.load_runs = [[] for _ in self._workloads], [[] for _ in self._workloads]
                with self._guarding(entrant):
                    if entrant.engine not in calls:
                        calls[entrant.engine] = workers.enter_context(self._worker(entrant.engine, TUNED_ALLOCATOR))
                        calls[entrant.engine](Loaded.run, self._longest, 2, entrant.policy)
                    _, entrant.version, entrant.precision = calls[entrant.engine](Loaded.describe)
            for turn in range(rounds):
                for index, workload in enumerate(self._workloads):
                    done, total = turn * len(self._workloads) + index, rounds * len(self._workloads)
                    self._progress(f"Round {turn + 1}, {workload.mean_tokens} tokens", done, total)
                    first = turn % len(self.entrants)
                    for entrant in [*self.entrants[first:], *self.entrants[:first]]:
                        sleep(_SETTLE_S)
                        with self._guarding(entrant):
                            run(calls[entrant.engine], entrant, index, turn)

    def _guarding(self, entrant: Entrant) -> AbstractContextManager[None]:
        return self.skipping_on_failure(entrant.name, is_peer=entrant.policy is None)

    def _worker(self, engine: Engine, environment: dict[str, str]) -> AbstractContextManager[Call]:
        return in_worker(environment, Loaded, engine, self._threads, len(self._longest) + self._new_tokens)
