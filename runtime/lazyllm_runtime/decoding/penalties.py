"""Penalties and biases on logits, as OpenAI and transformers define them."""

import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.errors import LazyLLMError, blaming, require_between, require_integer
from lazyllm_runtime.options import RequestOptions


class Penalties:
    """For one answer."""

    def __init__(self, options: RequestOptions, vocab_size: int, prompt_ids: Sequence[int]) -> None:
        def number(name: str, default: float, least: float, most: float) -> float:
            given = options.get(name)
            with blaming(name):
                return default if given is None else require_between(name, given, least, most)

        self._presence, self._frequency = number("presence_penalty", 0, -2, 2), number("frequency_penalty", 0, -2, 2)
        self._repetition = number("repetition_penalty", 1, 0.01, 100)
        with blaming("logit_bias"):
            bias = _checked_bias(options.get("logit_bias"), vocab_size)
        self._biased, self._biases = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        self._in_prompt = np.unique(np.array(prompt_ids if self._repetition != 1 else [], np.int64))
        self._counts: Counter[int] = Counter()

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if not (self._presence or self._frequency or self._repetition != 1 or len(self._biased)):
            return logits
        logits, generated = logits.copy(), np.fromiter(self._counts, np.int64)
        logits[self._biased] += self._biases
        seen = np.append(self._in_prompt, generated)
        logits[seen] *= np.where(logits[seen] > 0, 1 / self._repetition, self._repetition)
        logits[generated] -= self._presence + self._frequency * np.fromiter(self._counts.values(), np.float32)
        return logits

    def add(self, token: int) -> None:
        self._counts[token] += 1


def _checked_bias(bias: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(bias, Mapping | None):
        raise LazyLLMError(f"logit_bias must map token ids to numbers, not {reprlib.repr(bias)}")
    return {
        require_integer("a token id in logit_bias", token, 0, vocab_size - 1): require_between(
            "a value in logit_bias", value, -100, 100
        )
        for token, value in (bias or {}).items()
    }
