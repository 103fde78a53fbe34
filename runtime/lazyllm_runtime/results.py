"""What a request returns."""

from dataclasses import dataclass, field
from typing import Any, Literal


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
    """What the policy chose: dense, cuts, passages, cached, critiprefill, superposition or registers."""
    reused_layers: int = 0
    """How many layers the reused tokens had passed."""
    drafted_tokens: int = 0
    """Guesses that speculative decoding had the model check."""
    accepted_tokens: int = 0
    """Those that were right. Each saved a pass of the model."""


@dataclass(frozen=True)
class Passage:
    """A part of the prompt that could be dropped."""

    message: int | None
    """Its index in the chat. None for a string or token ids."""
    span: tuple[int, int]
    """In characters, of the message's content or of the prompt's text."""
    score: float | None
    """From 0 to 1, and higher the likelier it is needed. None if it was not scored."""
    kept: bool
    reason: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Preview:
    """What a request would do from cold."""

    route: str
    reason: str
    text: str
    """The prompt that the model would see, with its special tokens."""
    computed_share: float
    """Of dense's prefill."""
    passages: list[Passage]


@dataclass(frozen=True)
class Logprob:
    """As the model gave them, before any temperature, penalty or grammar."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens in its place, best first."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class _Generated:
    text: str
    token_ids: list[int]
    """The generated tokens, with the one that ended the answer."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    stats: Stats


@dataclass(frozen=True)
class Completion(_Generated):
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)
    reasoning: str | None = field(default=None, kw_only=True)
    """A reasoning model's thought, which `text` leaves out."""
    logprobs: list[Logprob] | None = field(default=None, kw_only=True)
    prompt_logprobs: list[Logprob] | None = field(default=None, kw_only=True)
    """Of each prompt token but the first."""


@dataclass(frozen=True)
class _FromDocuments(_Generated):
    documents: list[int]
    """The indices of the documents that it drew on, the most salient first."""


@dataclass(frozen=True)
class Answer(Completion, _FromDocuments):
    """The second base keeps `documents` the fifth field, as it was released."""


@dataclass(frozen=True)
class Chunk:
    """One generated token of a stream."""

    text: str
    """Empty while a character, a possible stop string or a tool call is incomplete."""
    token_id: int
    completion: Completion | None = None
    """The whole result, on the last chunk."""
    logprob: Logprob | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Those that this token completed."""
    reasoning: str = ""
    """Its part of the thought."""
