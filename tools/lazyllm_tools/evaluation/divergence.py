"""How far a policy's predictions lie from the dense model's, along the dense model's own answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.engine.request import Logits

_LIKELIEST = 64
"""The other tokens count as one outcome, so that dense's predictions are small enough to keep between runs."""


@dataclass(frozen=True)
class Predictions:
    """The dense model's, before each token of its answer."""

    answer: list[int]
    token_ids: list[list[int]]
    chances: list[list[float]]

    @classmethod
    def of(cls, answer: list[int], logits: Sequence[Logits]) -> "Predictions":
        likeliest = [np.argsort(-each, kind="stable")[:_LIKELIEST] for each in logits]
        chances = [_softmax(each)[tokens].tolist() for each, tokens in zip(logits, likeliest, strict=True)]
        return cls(answer, [tokens.tolist() for tokens in likeliest], chances)

    def divergence(self, logits: Sequence[Logits]) -> float:
        """The mean KL(dense || policy) a token, in nats."""
        steps = zip(self.token_ids, self.chances, logits, strict=True)
        pairs = ((_with_rest(np.array(dense)), _with_rest(_softmax(own)[tokens])) for tokens, dense, own in steps)
        return max(0.0, float(np.mean([np.sum(dense * np.log(dense / own)) for dense, own in pairs])))


def _softmax(logits: Logits) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return np.asarray(weights / weights.sum())


def _with_rest(chances: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.maximum(np.append(chances, 1 - chances.sum()), 1e-15)
