"""How many guesses are worth checking."""

import numpy as np
from numpy.typing import NDArray

_LEAST_GAIN = 1.05
_STREAMS_COST = 0.15
"""In rows' costs: what all of a token's streams may add up to."""


def best_length(chances: NDArray[np.floating], row_cost: float) -> int:
    """The most tokens for the time, given each guess's chance if those before it are right. A step costs 1."""
    gains = (1 + chances.cumprod().cumsum()) / (1 + row_cost * np.arange(1, len(chances) + 1))
    return int(gains.argmax()) + 1 if len(gains) and gains.max() >= _LEAST_GAIN else 0


def stream_count(trained: int, row_cost: float) -> int:
    return min(trained, max(1, round(_STREAMS_COST / row_cost)))


def draft_of_streams(logits: NDArray[np.float32], row_cost: float) -> list[int]:
    """[streams, vocab] Each stream's best token, for as long as it is sure enough."""
    chances = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    guesses: list[int] = logits[: best_length(chances, row_cost)].argmax(1).tolist()
    return guesses
