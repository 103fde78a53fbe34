"""Choose the next token from logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.errors import LazyLLMError, require_between, require_integer, require_number, require_share

_BLOCK, _MARGIN, _LEAST_FLOAT32_TEMPERATURE = 256, 1e-5, 1e-30


class Sampler:
    """Greedy without a temperature. Otherwise that, top-k, top-p and min-p apply in this order, as in transformers."""

    def __init__(
        self,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        min_p: float | None = None,
    ) -> None:
        self._temperature = 0.0 if temperature is None else require_number("temperature", temperature)
        if self._temperature < 0:
            raise LazyLLMError(f"temperature must be at least 0, not {temperature}")
        self._top_p = 1.0 if top_p is None else require_share("top_p", top_p)
        self._top_k = None if top_k is None else require_integer("top_k", top_k, 1)
        self._min_p = 0.0 if min_p is None else require_between("min_p", min_p, 0, 1)
        self._random = np.random.default_rng(None if seed is None else require_integer("seed", seed, 0))

    def __call__(self, logits: NDArray[np.float32]) -> int:
        if self._temperature == 0:
            return int(logits.argmax())
        if self._top_k is None and self._top_p == 1:
            weights = self._weights(logits, logits.max(), np.float64)
            return self._draw(np.cumsum(weights * (weights >= self._min_p) if self._min_p else weights))
        # Sorting values is many times faster than sorting indices, and a value is enough to find its token again.
        best = logits if self._top_k is None else np.partition(logits, -min(self._top_k, len(logits)))[-self._top_k :]
        rising = np.sort(best)
        tail_length, tail_weight = self._tail(rising)
        ranked = rising[tail_length:][::-1]
        weights = self._weights(ranked, ranked[0], np.float64)
        likely = np.count_nonzero(weights >= self._min_p) if self._min_p else len(weights)
        cumulative = np.cumsum(weights, out=weights)
        nucleus = np.searchsorted(cumulative, self._top_p * (cumulative[-1] + tail_weight)) + 1
        rank = self._draw(cumulative[: min(nucleus, likely)])
        return int(np.flatnonzero(logits == ranked[rank])[np.count_nonzero(ranked[:rank] == ranked[rank])])

    def _tail(self, rising: NDArray[np.float32]) -> tuple[int, float]:
        """How many tokens top-p surely leaves out, and their weight. Only the others need double precision."""
        if len(rising) <= _BLOCK or self._temperature < _LEAST_FLOAT32_TEMPERATURE:
            return 0, 0.0
        weights = self._weights(rising, rising[-1], np.float32)
        up_to_block = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK), dtype=np.float64).cumsum()
        blocks = int(np.searchsorted(up_to_block, (1 - self._top_p - _MARGIN) * up_to_block[-1]))
        return blocks * _BLOCK, float(up_to_block[blocks - 1]) if blocks else 0.0

    def _weights(self, logits: NDArray[np.float32], best: np.float32, dtype: type[np.floating]) -> NDArray[Any]:
        weights = np.subtract(logits, best, dtype=dtype)
        with np.errstate(over="ignore"):  # A tiny temperature sends every loser to -inf, which is right.
            weights /= min(self._temperature, float(np.finfo(dtype).max))
        return np.exp(weights, out=weights)

    def _draw(self, cumulative: NDArray[np.float64]) -> int:
        return int(np.searchsorted(cumulative, self._random.random() * cumulative[-1], side="right"))
