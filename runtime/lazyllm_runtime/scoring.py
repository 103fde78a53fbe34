"""A policy's scorers, for one request.

The back end computes attention. What is left is a few sums over one number a token, which the host does, so that every
back end and every stored engine has every scorer.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache_index import CacheIndex
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.overlap import overlap_scores
from lazyllm_runtime.policy import Policy, Scorer

Floats = NDArray[np.floating]


def spread(scores: Floats, candidates: slice, pool: int = 1, shift: int = 0) -> Floats:
    """[..., tokens] Zero all but the candidates, scale to a sum of 1, and smooth with a triangle `pool` wide.

    The first token and the newest draw most attention whatever they say, and would drown their neighbours.
    """
    shares = np.zeros(scores.shape)
    shares[..., candidates] = scores[..., candidates]
    shares /= np.maximum(shares.sum(-1, keepdims=True), np.finfo(np.float64).tiny)
    if pool == 1:
        return shares
    box = pool // 2 + 1  # A triangle is two boxes, and a box is a difference of running sums.
    shares = np.pad(shares, [(0, 0)] * (scores.ndim - 1) + [(box + 1 + shift, box - 1 - shift)])
    for _ in range(2):
        sums = shares.cumsum(-1)
        shares = (sums[..., box:] - sums[..., :-box]) / box
    return shares


class Scores:
    def __init__(
        self, policy: Policy, cut_layers: Sequence[int], candidates: slice, spell: Callable[[], Sequence[str]]
    ) -> None:
        self._scorers = policy.scorers or [Scorer()]
        self._candidates = candidates
        self._spell = spell
        self._terms: dict[int, Floats] = {}
        """By scorer, [up to the last candidate]."""
        self._spread_terms: dict[int, Floats] = {}
        self._heads_at: dict[int, dict[int, list[int]]] = {}
        """Layer, then scorer. No heads stands for all of them."""
        for index, scorer in enumerate(self._scorers):
            if scorer.kind == "attention" and not scorer.heads:
                for layer in cut_layers:
                    self._heads_at.setdefault(layer, {})[index] = []
            for layer, head in scorer.heads:
                if cut_layers and layer <= cut_layers[-1]:
                    self._heads_at.setdefault(layer, {}).setdefault(index, []).append(head)
        self._prefill = True

    def next_step(self) -> None:
        """A wider window is of the prompt's last tokens, which run once, so its score stands. The others start over."""
        self._prefill = False
        for index, scorer in enumerate(self._scorers):
            if scorer.window == 1:
                self._terms.pop(index, None)

    def reads(self, layer: int) -> bool:
        return bool(self._active(layer))

    def read(self, executor: Executor, layer: int, slots: CacheIndex) -> None:
        """Add the attention of `layer`, which has just run."""
        active, tokens = self._active(layer), slots.tokens
        for window in {self._scorers[index].window for index in active}:
            attention = executor.attention(layer, window)
            for index, heads in active.items():
                if self._scorers[index].window == window:
                    term = np.zeros(self._candidates.stop)
                    in_reach = tokens < len(term)
                    term[tokens[in_reach]] = (attention[heads] if heads else attention).sum(0)[in_reach]
                    self._terms[index] = term + self._terms.get(index, 0) if heads else term
                    self._spread_terms.pop(index, None)

    def total(self) -> Floats:
        """[up to the last candidate]"""
        total = np.zeros(self._candidates.stop)
        for index, scorer in enumerate(self._scorers):
            if scorer.kind == "overlap" and index not in self._terms:
                self._terms[index] = overlap_scores(self._spell(), scorer.window)[: len(total)]
            if index in self._terms:
                if index not in self._spread_terms:
                    self._spread_terms[index] = spread(self._terms[index], self._candidates, scorer.pool, scorer.shift)
                total += scorer.weight * self._spread_terms[index]
        # Running sums leave noise where scores should tie.
        return total.round(12)

    def _active(self, layer: int) -> dict[int, list[int]]:
        readers = self._heads_at.get(layer, {})
        return {index: heads for index, heads in readers.items() if self._prefill or self._scorers[index].window == 1}
