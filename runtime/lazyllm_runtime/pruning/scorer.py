"""What a kind of scorer implements. The kinds are in scorers/."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from tokenizers import Tokenizer

from lazyllm_runtime.backends.memory import Array, Indices, Memory

if TYPE_CHECKING:
    from lazyllm_runtime.pruning.policy import Scorer


@dataclass(frozen=True)
class ScoredPrompt:
    token_ids: Indices
    tokenizer: Tokenizer | None
    cut_layers: Sequence[int]
    memory: Memory
    """Where the scores are."""


class LayerAttention(Protocol):
    """Of a layer that has just run on the newest tokens."""

    layer: int
    tokens: Indices
    """[filled] The token in each slot."""
    drafted: int
    """How many of the last rows are drafts."""

    def on_device(self, window: int, drafts: int = 0) -> Array:
        """[heads, filled] The mean attention of the last `window` rows, were only the first `drafts` drafts there."""


class TokenScorer(ABC):
    """One term of each prompt token's score, for one sequence. Pooling and weighing are done for it."""

    max_window: ClassVar[int] = 4096
    reads_queries: ClassVar[bool] = False
    """Whether the tokens in its window must be computed, and so cannot come from a cache."""

    def __init__(self, settings: "Scorer", prompt: ScoredPrompt) -> None:
        self.settings, self.prompt = settings, prompt

    @classmethod
    @abstractmethod
    def check(cls, settings: "Scorer") -> None:
        """Raise a LazyLLMError for settings that this kind does not take."""

    @abstractmethod
    def scores(self) -> Array | None:
        """[prompt tokens], or [1 + drafted, prompt tokens] if each row has its own. None if there are none yet.

        In the prompt's `memory`. Return the same array until they change.
        """

    def reads(self, layer: int) -> bool:
        """Whether `read` is to be called for this layer, in this step."""
        return False

    def read(self, attention: LayerAttention) -> None:
        raise NotImplementedError

    def next_step(self) -> None:  # noqa: B027 - optional
        pass
