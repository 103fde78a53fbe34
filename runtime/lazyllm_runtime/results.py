"""What a request returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Stats:
    ttft_s: float
    """Seconds to the first token, tokenising included."""
    total_s: float
    """Seconds to the last token. The time a stream waits for its reader is left out."""
    prompt_tokens: int
    prefill_tokens_per_layer: list[int]
    """Tokens that each layer computed before the first token."""
    prompt_computed: float
    """Share of prompt tokens x layers computed by the end, revivals included."""
    reused_tokens: int = 0
    """Prompt tokens that came from the prefix cache or a document cache. That work is not in the two above."""
    route: str = "dense"
    """What the policy chose for this request: dense, cuts, passages, cached, critiprefill or superposition."""
    reused_layers: int = 0
    """How many layers the reused tokens had passed."""


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """The generated tokens, with the one that ended the answer."""
    finish_reason: Literal["stop", "length"]
    stats: Stats


@dataclass(frozen=True)
class Answer(Completion):
    documents: list[int]
    """The indices of the documents that it drew on, the most salient first."""


@dataclass(frozen=True)
class Chunk:
    """One generated token of a stream."""

    text: str
    """Empty while a character or a possible stop string is incomplete."""
    token_id: int
    completion: Completion | None = None
    """The whole result, on the last chunk."""
