"""Score tokens by the spelling that they share with the end of the prompt. It needs no layer to have run."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.pruning.scorer import TokenScorer

if TYPE_CHECKING:
    from lazyllm_runtime.pruning.policy import Scorer

_RUN = 5
"""Characters in a match. Tokens would miss "Lisbon" for "lisbon", which a tokenizer splits differently."""

# How byte-level and SentencePiece vocabularies write a space and a line feed, once in lower case.
_SPACES = str.maketrans("\u0121\u010b\u2581\n", "    ")


class OverlapScorer(TokenScorer):
    @classmethod
    def check(cls, settings: "Scorer") -> None:
        if settings.heads:
            raise LazyLLMError("an overlap scorer takes no heads")
        if settings.window == 1:
            raise LazyLLMError("an overlap scorer needs a window of several tokens, such as 48")

    def scores(self) -> Array:
        return self._scores

    @cached_property
    def _scores(self) -> Array:
        memory, spellings = self.prompt.memory, spell(self.prompt.tokenizer, self.prompt.token_ids.tolist())
        return memory.array(overlap_scores(spellings, self.settings.window).astype(memory.widest_float))


def spell(tokenizer: Tokenizer | None, token_ids: Sequence[int]) -> list[str]:
    """With no tokenizer, a token is one character of its own."""
    if tokenizer is None:
        return [chr(token % 0xD800) for token in token_ids]
    spellings = {token: (tokenizer.id_to_token(token) or "?").lower().translate(_SPACES) for token in set(token_ids)}
    return [spellings[token] for token in token_ids]


def overlap_scores(spellings: Sequence[str], window: int) -> NDArray[np.float64]:
    """[tokens] Each run of characters in the last `window` tokens shares one point among its earlier occurrences.

    So a rare run counts for much where it occurs, and a common one for little anywhere.
    """
    owners = np.repeat(np.arange(len(spellings)), [len(spelling) for spelling in spellings])
    characters = np.frombuffer("".join(spellings).encode("utf-32-le"), np.uint32).astype(np.uint64)
    runs = np.zeros(max(0, len(characters) - _RUN + 1), np.uint64)
    for offset in range(_RUN):  # A polynomial hash, which wraps.
        runs = runs * np.uint64(0x100000001B3) + characters[offset : offset + len(runs)]
    split = int(np.searchsorted(owners, len(spellings) - window))
    starts = np.flatnonzero(np.isin(runs[: max(0, split - _RUN + 1)], runs[split:]))
    _, which, counts = np.unique(runs[starts], return_inverse=True, return_counts=True)
    return np.bincount(owners[starts + _RUN - 1], 1 / counts[which], len(spellings)).astype(np.float64)
