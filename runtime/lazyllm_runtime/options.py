"""What a request may ask for, beyond its prompt, length and policy. docs/usage.md describes each."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class ChatOptions(TypedDict, total=False):
    """Those that change the prompt's tokens."""

    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


class MoreOptions(ChatOptions, total=False):
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    stop_token_ids: Sequence[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    response_format: Mapping[str, Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    documents: Sequence[str] | None
    top_documents: int | None
    cache_salt: str | None
    speculate: str | None


class RequestOptions(MoreOptions, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    query: str | None


def require_known(options: Mapping[str, object], kind: type) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
