"""Compute tokens after cached ones, at positions of the caller's choosing, and hand back their keys and values."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache.prefixes import CachedPrefix
from lazyllm_runtime.engine.engine import Engine
from lazyllm_runtime.engine.forward import ForwardPass
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.request import Request, check_cancelled, prompt_logprobs, require_finite
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import Computation
from lazyllm_runtime.pruning.plan import make_plan
from lazyllm_runtime.pruning.policy import Policy

Extended = tuple[CachedPrefix, list[float]]
"""On the host, with the log-probability of each new token after the first, if they were asked for."""


class Extender:
    def __init__(self, engine: Engine, cancel: threading.Event | None) -> None:
        check_cancelled(cancel)
        self.shape, self._engine, self._cancel = engine.scheduler.backend.manifest.shape, engine, cancel
        self._rows = engine.scheduler.backend.cache_rows

    def prompt(
        self, prefixes: list[CachedPrefix], token_ids: list[int], positions: NDArray[Any], decode_steps: int = 0
    ) -> PlannedPrompt:
        """`positions` covers the prefixes too."""
        every_id = np.array([0] * sum(map(len, prefixes)) + token_ids)  # A dense plan never reads a cached token's id.
        plan = make_plan(Policy(), self.shape.layers, len(every_id), decode_steps)
        held = [CachedPrefix(self._rows.as_held(each.keys_and_values)) for each in prefixes]
        return PlannedPrompt(every_id, plan, None, positions, held)

    def extend(
        self, prefixes: list[CachedPrefix], token_ids: list[int], positions: NDArray[Any], scored: bool
    ) -> Extended:
        return self._engine.result(_Extension(self.prompt(prefixes, token_ids, positions), self._cancel, scored))


class _Extension(Request[Extended]):
    def __init__(self, prompt: PlannedPrompt, cancel: threading.Event | None, scored: bool) -> None:
        super().__init__(prompt, cancel)
        self._scored = scored

    def step(self, sequence: Sequence, forward: ForwardPass) -> Computation[list[Extended]]:
        require_finite((yield from sequence.step(forward)))
        backend, new = sequence.backend, range(sequence.reused_tokens, sequence.length)
        found = (yield from prompt_logprobs(sequence, 0)) if self._scored else []
        shape, dtype, rows = backend.manifest.shape, backend.manifest.dtype, backend.cache_rows
        saved = backend.memory.zeros((shape.layers, 2, shape.kv_heads, len(new), rows.widest), dtype)
        sequence.caches.kv_cache.read(range(shape.layers), new, saved)
        self.finished = True
        return [(CachedPrefix(rows.as_computed(backend.memory.download(saved))), [each.logprob for each in found])]
