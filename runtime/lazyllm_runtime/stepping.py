"""The LazyLLM loop (Fu et al., 2024). Prefill and every decode step are the same procedure, on every back end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache_index import CacheIndex, Indices
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.policy import Policy, kept_count


@dataclass(frozen=True)
class Stretch:
    """Layers with no cut between them, so they compute the same tokens."""

    layers: range
    slots: CacheIndex
    keep: int | None
    """How many prompt tokens go on after the last layer; None at the end of the model."""


class Request:
    """The state of one sequence. Nothing in the executor's buffers is read before this request has written it."""

    def __init__(self, executor: Executor, policy: Policy, prompt_tokens: int, capacity: int) -> None:
        self._executor = executor
        self._prompt_tokens = prompt_tokens
        self._length = 0
        self._depth = np.zeros(capacity, np.int64)
        self._stretches = _plan(policy, executor.shape.layers, prompt_tokens, capacity)

    def step(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Append the prompt, or one generated token, and return the logits [vocab] of the next."""
        if self._length == 0:
            self._executor.reset()
        new_ids = np.asarray(token_ids)
        for indices in self._chunks(np.arange(len(new_ids))):
            self._executor.embed(new_ids[indices], self._length + indices)
        self._length += len(new_ids)

        selected = np.ones(self._length, np.bool_)
        depth = self._depth[: self._length]
        for stretch in self._stretches:
            todo = np.flatnonzero(selected & (depth == stretch.layers.start))  # new and revived tokens
            for tokens in self._chunks(todo):
                self._executor.run_layers(stretch.layers, stretch.slots.admit(tokens, selected))
            depth[todo] = stretch.layers.stop
            if stretch.keep is not None:
                self._cut(stretch, selected, stretch.keep)
        return self._executor.logits()

    def prompt_tokens_per_layer(self) -> list[int]:
        """How many prompt tokens each layer has computed so far."""
        depth = self._depth[: self._prompt_tokens]
        return [int(np.count_nonzero(depth > layer)) for layer in range(self._executor.shape.layers)]

    def _cut(self, stretch: Stretch, selected: NDArray[np.bool_], keep: int) -> None:
        # The last prompt token always takes one of the places, and generated tokens stay on top of them.
        candidates = np.flatnonzero(selected[: self._prompt_tokens - 1])
        selected[candidates] = False
        if keep > 1:
            scores = self._executor.importance(stretch.layers[-1], window=1)
            best = self._executor.top_k(scores, stretch.slots.slot_of_token[candidates], keep - 1)
            selected[candidates[best]] = True

    def _chunks(self, tokens: Indices) -> Iterator[Indices]:
        """The short chunk comes first, so that the last rows, whose queries give the scores, are in one chunk."""
        size = self._executor.chunk_rows
        for stop in range((len(tokens) - 1) % size + 1, len(tokens) + 1, size):
            yield tokens[max(0, stop - size) : stop]


def _plan(policy: Policy, layer_count: int, prompt_tokens: int, capacity: int) -> list[Stretch]:
    keep_before_layer: dict[int, int] = {}
    remaining = prompt_tokens
    for cut in policy.cuts:
        keep = kept_count(cut, prompt_tokens)
        # A cut that drops nothing, or has no layer after it, changes nothing.
        if keep < remaining and cut.layer + 1 < layer_count:
            keep_before_layer[cut.layer + 1] = remaining = keep
    return [
        Stretch(range(start, stop), CacheIndex(capacity), keep_before_layer.get(stop))
        for start, stop in pairwise([0, *keep_before_layer, layer_count])
    ]
