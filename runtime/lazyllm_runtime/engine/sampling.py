"""Choose the next token from logits."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.errors import LazyLLMError, require_integer, require_number, require_share


class Sampler:
    """Greedy without a temperature. Otherwise temperature, top-k and top-p apply in that order, as in transformers."""

    def __init__(
        self,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._temperature = 0.0 if temperature is None else require_number("temperature", temperature)
        if self._temperature < 0:
            raise LazyLLMError(f"temperature must be at least 0, not {temperature}")
        self._top_p = 1.0 if top_p is None else require_share("top_p", top_p)
        self._top_k = None if top_k is None else require_integer("top_k", top_k, 1)
        self._random = np.random.default_rng(None if seed is None else require_integer("seed", seed, 0))

    def __call__(self, logits: NDArray[np.float32]) -> int:
        if self._temperature == 0:
            return int(logits.argmax())
        tokens = np.arange(len(logits))
        if self._top_k is not None or self._top_p < 1:
            tokens = np.argsort(-logits)[: self._top_k]
        with np.errstate(over="ignore"):  # A tiny temperature sends every loser to -inf, which is right.
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self._temperature)
        cumulative = np.cumsum(weights)
        nucleus = cumulative[np.searchsorted(cumulative, self._top_p * cumulative[-1])]
        return int(tokens[np.searchsorted(cumulative, self._random.random() * nucleus, side="right")])
