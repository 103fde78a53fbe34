"""LazyLLM's Aux Cache."""

import numpy as np

from lazyllm_runtime.backends.memory import Array, Indices

MOST_STEP_TOKENS = 64
"""In a step after the prefill."""


def aux_rows(prompt_tokens: int, decode_steps: int) -> int:
    return prompt_tokens + min(decode_steps, MOST_STEP_TOKENS)


class AuxCache:
    """Each token's hidden state, at whatever depth it has reached. A pruned token waits here until it is revived."""

    def __init__(self, states: Array, prompt_tokens: int, first_token: int = 0) -> None:
        self.states = states
        """[at least `aux_rows`, hidden]"""
        self.first_token = first_token
        """The rows before it hold nothing."""
        self._prompt_tokens = prompt_tokens

    def rows(self, tokens: Indices) -> Indices:
        """A generated token passes every layer in one step, so later ones take over its row."""
        first = self._prompt_tokens
        return np.where(tokens < first, tokens, first + (tokens - first) % MOST_STEP_TOKENS)
