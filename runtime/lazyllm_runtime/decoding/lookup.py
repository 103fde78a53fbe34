"""Prompt lookup: guess that the answer goes on as it did where its last tokens came before."""

from collections.abc import Sequence

import numpy as np

from lazyllm_runtime.decoding.drafts import best_length

_PRIOR = 0, 0.2, 0.4, 0.55, 0.65, 0.72, 0.78, 0.82, 0.85, 0.87, 0.89, 0.9, 0.93
"""The chance that a guess is right, by the length of the match."""
_PRIOR_WEIGHT, _MEMORY = 6, 0.97
_LONGEST = len(_PRIOR) - 1


class PromptLookup:
    """It learns from every token how good its guess would have been, so it backs off and comes back at no cost."""

    def __init__(self, prompt_ids: Sequence[int], new_tokens: int) -> None:
        self._tokens = np.empty(len(prompt_ids) + new_tokens, np.int64)
        self._length = max(0, len(prompt_ids) - _LONGEST)
        self._tokens[: self._length] = prompt_ids[: self._length]
        self._matches = np.zeros(len(self._tokens) + 1, np.int64)
        """For each place, how many tokens before it equal the last ones."""
        self._best = 0
        self._right, self._tried = np.zeros((2, len(_PRIOR)))
        for token in prompt_ids[self._length :]:
            self._append(token)

    def add(self, token: int) -> None:
        if matched := min(self._matches[self._best], _LONGEST):
            self._right[matched] = _MEMORY * self._right[matched] + (self._tokens[self._best] == token)
            self._tried[matched] = _MEMORY * self._tried[matched] + 1
        self._append(token)

    def draft(self, most: int, row_cost: float) -> list[int]:
        """As many as give the most tokens for the time, if a further row adds `row_cost` to a step of cost 1."""
        if not (matched := self._matches[self._best]) or most < 1:
            return []
        chances = (_PRIOR_WEIGHT * np.array(_PRIOR) + self._right) / (_PRIOR_WEIGHT + self._tried)
        count = best_length(chances[np.minimum(matched + np.arange(most), _LONGEST)], row_cost)
        # A match that runs into the end of the text is a loop, which goes round again.
        guesses: list[int] = np.resize(self._tokens[self._best : self._length][:count], count).tolist()
        return guesses

    def _append(self, token: int) -> None:
        length = self._length
        self._matches[1 : length + 1] = (self._matches[:length] + 1) * (self._tokens[:length] == token)
        self._tokens[length], self._length = token, length + 1
        self._best = length - int(self._matches[length::-1].argmax())  # The latest of the longest.
