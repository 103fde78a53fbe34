"""The LazyLLM loop (Fu et al., 2024). Prefill and every decode step are the same procedure, on every back end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.cache_index import CacheIndex, Indices
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.overlap import spell
from lazyllm_runtime.policy import Policy, kept_count
from lazyllm_runtime.scoring import Scores

_TOKENS_PER_TRIGGER = 8


@dataclass(frozen=True)
class Stretch:
    """Layers with no cut between them, so they compute the same tokens."""

    layers: range
    slots: CacheIndex
    places: int | None
    """How many unprotected prompt tokens go on after the last layer; None at the end of the model."""


class Request:
    """The state of one sequence. Nothing in the executor's buffers is read before this request has written it."""

    def __init__(
        self, executor: Executor, policy: Policy, prompt: Sequence[int], capacity: int, tokenizer: Tokenizer | None
    ) -> None:
        self._executor = executor
        self._policy = policy
        self._prompt_tokens = len(prompt)
        self._length = 0
        self._depth = np.zeros(capacity, np.int64)
        self._candidates = candidates_of(policy, len(prompt))
        self._stretches = _plan(policy, executor.shape.layers, len(prompt), capacity)
        cut_layers = [stretch.layers[-1] for stretch in self._stretches[:-1]]
        self._scores = Scores(policy, cut_layers, self._candidates, cache(lambda: spell(tokenizer, prompt)))
        # The paper's selection has a graph of its own, which keeps the scores on the device.
        self._as_published = not policy.scorers and policy.revive is None

    def step(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Append the prompt, or one generated token, and return the logits [vocab] of the next."""
        prefill = self._length == 0
        if prefill:
            self._executor.reset()
        new_ids = np.asarray(token_ids)
        for indices in self._chunks(np.arange(len(new_ids))):
            self._executor.embed(new_ids[indices], self._length + indices)
        self._length += len(new_ids)

        selected = np.ones(self._length, np.bool_)
        depth = self._depth[: self._length]
        scoring = not self._as_published and (prefill or self._policy.revive != 0)
        for stretch in self._stretches:
            todo = np.flatnonzero(selected & (depth == stretch.layers.start))  # new and revived tokens
            for tokens in self._chunks(todo):
                self._run(stretch, tokens, selected, scoring and tokens[-1] == todo[-1])
            depth[todo] = stretch.layers.stop
            if stretch.places is not None:
                # Protected and generated tokens are not candidates, so they stay.
                candidates = self._candidates.start + np.flatnonzero(selected[self._candidates])
                selected[candidates] = False
                if prefill or self._policy.revive is None:
                    selected[self._best(stretch, candidates, stretch.places)] = True
                else:
                    selected[self._kept_and_revived(stretch, candidates, self._policy.revive)] = True
        self._scores.next_step()
        return self._executor.logits()

    def prompt_depths(self) -> Indices:
        """[prompt tokens] How many layers each has passed so far."""
        return self._depth[: self._prompt_tokens].copy()

    def prompt_tokens_per_layer(self) -> list[int]:
        """How many prompt tokens each layer has computed so far."""
        depth = self._depth[: self._prompt_tokens]
        return [int(np.count_nonzero(depth > layer)) for layer in range(self._executor.shape.layers)]

    def _run(self, stretch: Stretch, tokens: Indices, selected: NDArray[np.bool_], scoring: bool) -> None:
        """Only the newest layer's queries are held, so the pass stops after each layer that a scorer reads."""
        batch, start = stretch.slots.admit(tokens, selected), stretch.layers.start
        for layer in stretch.layers:
            read = scoring and self._scores.reads(layer)
            if read or layer == stretch.layers[-1]:
                self._executor.run_layers(range(start, layer + 1), batch)
                start = layer + 1
            if read:
                self._scores.read(self._executor, layer, stretch.slots)

    def _best(self, stretch: Stretch, candidates: Indices, count: int) -> Indices:
        """Ties go to the earlier position."""
        if count == 0:
            return candidates[:0]
        if self._as_published:
            scores = self._executor.importance(stretch.layers[-1], window=1)
            return candidates[self._executor.top_k(scores, stretch.slots.slot_of_token[candidates], count)]
        return self._ranked(candidates)[:count]

    def _kept_and_revived(self, stretch: Stretch, candidates: Indices, budget: int) -> Indices:
        """What has passed the cut stays. More come only when one of the very best is missing, and then a whole budget.

        A pass with two rows costs nearly as much as one with dozens, so reviving a few in every step would be slow.
        """
        if budget:
            candidates = self._ranked(candidates)
        waiting = self._depth[candidates] == stretch.layers.stop
        if waiting[: -(-budget // _TOKENS_PER_TRIGGER)].any():
            waiting[np.flatnonzero(waiting)[:budget]] = False
        return candidates.compress(~waiting)

    def _ranked(self, candidates: Indices) -> Indices:
        return candidates[np.argsort(-self._scores.total()[candidates], kind="stable")]

    def _chunks(self, tokens: Indices) -> Iterator[Indices]:
        """The short chunk comes first, so that the last rows, whose queries give the scores, are in one chunk."""
        size = self._executor.chunk_rows
        for stop in range((len(tokens) - 1) % size + 1, len(tokens) + 1, size):
            yield tokens[max(0, stop - size) : stop]


def candidates_of(policy: Policy, prompt_tokens: int) -> slice:
    """The prompt tokens that a cut may drop. The last is never one."""
    stop = max(0, prompt_tokens - max(1, policy.protect_last))
    return slice(min(policy.protect_first, stop), stop)


def _plan(policy: Policy, layer_count: int, prompt_tokens: int, capacity: int) -> list[Stretch]:
    candidates = candidates_of(policy, prompt_tokens)
    remaining = candidates.stop - candidates.start
    protected = prompt_tokens - remaining
    places_before_layer: dict[int, int] = {}
    for cut in policy.cuts if prompt_tokens >= policy.min_prompt_tokens else ():
        places = max(kept_count(cut, prompt_tokens), policy.min_keep, protected) - protected
        # A cut that drops nothing, or has no layer after it, changes nothing.
        if places < remaining and cut.layer + 1 < layer_count:
            places_before_layer[cut.layer + 1] = remaining = places
    return [
        Stretch(range(start, stop), CacheIndex(capacity), places_before_layer.get(stop))
        for start, stop in pairwise([0, *places_before_layer, layer_count])
    ]
