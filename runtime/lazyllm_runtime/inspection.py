"""An LLM that shows its workings, for calibration and for --explain."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.bundle import Manifest
from lazyllm_runtime.cache_index import Batch, Indices
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.llm import LLM
from lazyllm_runtime.policy import Policy
from lazyllm_runtime.prompts import PromptEncoder
from lazyllm_runtime.stepping import Request

Logits = NDArray[np.float32]
Attention = dict[int, dict[int, NDArray[np.float32]]]
"""Window, then layer: [heads, prompt tokens]."""


class _WatchedExecutor(Executor):
    watched: Attention | None = None

    def run_layers(self, layers: range, batch: Batch) -> None:
        if self.watched is None or len(batch.tokens) == 1:
            super().run_layers(layers, batch)
            return
        for layer in layers:
            super().run_layers(range(layer, layer + 1), batch)
            for window, by_layer in self.watched.items():
                by_layer[layer] = self.attention(layer, window)  # The prompt's last chunk has the last word.


class InspectedLLM(LLM):
    _executor_type = _WatchedExecutor
    _executor: _WatchedExecutor

    prompt_ids: list[int]
    """Of the latest request, like the next two."""
    prefill_depths: Indices
    revivals: list[tuple[Indices, Indices]]
    """For each step after the first, the prompt tokens that went deeper, and the depths that they reached."""

    @property
    def encoder(self) -> PromptEncoder:
        return self._prompts

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    def logits_along(self, prompt: list[int], reply: list[int], policy: Policy, most: int) -> Iterator[Logits]:
        """The logits before each token of `reply`, as if the model had chosen it. The caller may append to `reply`."""
        request = self._new_request(policy, prompt, most)
        with self._turns.finishing(request):
            for index in range(most):
                yield self._step(request, [reply[index - 1]] if index else prompt)

    @contextmanager
    def watching(self, windows: Sequence[int]) -> Iterator[Attention]:
        """Records every layer's attention in a dense prefill."""
        attention: Attention = {window: {} for window in windows}
        self._executor.watched = attention
        try:
            yield attention
        finally:
            self._executor.watched = None

    def _step(self, request: Request, token_ids: list[int], cancel: threading.Event | None = None) -> Logits:
        before, first = request.prompt_depths(), not request.started
        logits = super()._step(request, token_ids, cancel)
        depths = request.prompt_depths()
        if first:
            self.prompt_ids, self.prefill_depths, self.revivals = token_ids, depths, []
        else:
            revived = np.flatnonzero(depths != before)
            self.revivals.append((revived, depths[revived]))
        return logits
