"""The weighted sum of a policy's scorers.

The back end computes attention. What is left is a few sums over one number a token, which the host does, so that every
back end and every stored engine has every scorer.
"""

from collections.abc import Sequence

import numpy as np

from lazyllm_runtime.pruning.policy import Scorer
from lazyllm_runtime.pruning.scorer import Floats, LayerAttention, ScoredPrompt, TokenScorer
from lazyllm_runtime.pruning.scorers import scorer_kinds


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
    def __init__(self, scorers: Sequence[Scorer], prompt: ScoredPrompt, candidates: slice) -> None:
        self._scorers = [scorer_kinds()[settings.kind](settings, prompt) for settings in scorers]
        self._candidates = candidates
        self._pooled: dict[TokenScorer, tuple[Floats, Floats]] = {}
        """A scorer's latest scores, and the same after `spread`."""

    def reads(self, layer: int) -> bool:
        return any(scorer.reads(layer) for scorer in self._scorers)

    def read(self, attention: LayerAttention) -> None:
        for scorer in self._scorers:
            if scorer.reads(attention.layer):
                scorer.read(attention)

    def next_step(self) -> None:
        for scorer in self._scorers:
            scorer.next_step()

    def total(self) -> Floats:
        """[up to the last candidate]"""
        total = np.zeros(self._candidates.stop)
        for scorer in self._scorers:
            if (scores := scorer.scores()) is not None:
                settings = scorer.settings
                if scorer not in self._pooled or self._pooled[scorer][0] is not scores:
                    pooled = spread(scores[: len(total)], self._candidates, settings.pool, settings.shift)
                    self._pooled[scorer] = scores, pooled
                total += settings.weight * self._pooled[scorer][1]
        # Running sums leave noise where scores should tie.
        return total.round(12)
