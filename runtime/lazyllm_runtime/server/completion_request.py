"""Turn the body of a request into the library's arguments."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError, OptionError, PromptTooLongError
from lazyllm_runtime.openai_forms import document_text, message_from_openai, options_from_openai
from lazyllm_runtime.options import ChatOptions, RequestOptions
from lazyllm_runtime.planning.questions import check_query
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import named_policy, resolve_policy
from lazyllm_runtime.server.api_errors import ApiError, unsupported
from lazyllm_runtime.server.bodies import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    Message,
    Part,
    ReplyBody,
    TokenizeBody,
    missing,
    read_body,
)
from lazyllm_runtime.server.settings import Settings
from lazyllm_runtime.text.prompts import Prompt

MAX_CHOICES = 1024
"""Prompts x n."""


@dataclass(frozen=True)
class CompletionRequest:
    chat: bool
    policy: Policy
    options: RequestOptions
    stream: bool
    stream_usage: bool
    usage_in_every_chunk: bool
    prompts: Sequence[Prompt] = ()
    n: int = 1
    max_new_tokens: int | None = None
    """None for as many as there is room for. With `echo` it may be 0."""
    echo: bool = False


def read_request(content: bytes, chat: bool, settings: Settings, manifest: Manifest) -> CompletionRequest:
    body = read_body(ChatBody, content) if chat else read_body(CompletionBody, content)
    require_model(body.model, settings)
    request, echo = shared_request(body, settings, manifest), isinstance(body, CompletionBody) and body.echo
    prompts: Any
    if isinstance(body, ChatBody):
        prompts = [_messages(body.messages, manifest)]
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs", "invalid_value")
        request.options["logprobs"] = body.top_logprobs if body.logprobs else None
    else:
        is_several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts = body.prompt if is_several else [body.prompt]
        request.options["prompt_logprobs"] = body.logprobs if echo else None
        if not body.max_tokens and not echo:
            raise ApiError(400, "max_tokens must be a whole number of at least 1, not 0", "max_tokens", "invalid_value")
    if (choices := len(prompts) * body.n) > MAX_CHOICES:
        raise ApiError(400, f"prompts x n is {choices}, and the limit is {MAX_CHOICES}", "prompt", "invalid_value")
    length = body.max_completion_tokens or body.max_tokens
    return replace(request, prompts=prompts, n=body.n, max_new_tokens=length, echo=echo)


def shared_request(body: GenerationBody, settings: Settings, manifest: Manifest) -> CompletionRequest:
    """With what all routes spell alike, and no prompt yet."""
    given = {name: value for name, value in body if name in RequestOptions.__annotations__ and value is not None}
    options = options_from_openai({"temperature": 1.0, **manifest.generation_defaults, **given})
    if isinstance(body, ReplyBody):
        options["documents"] = [document_text(each.text, each.title) for each in body.documents or ()]
    with blamed_on("query"):
        options["query"] = check_query(body.query)
    policy = settings.policy
    if body.policy is not None:
        with blamed_on("policy"):  # A name is never taken for a path.
            named = named_policy(body.policy, manifest) if isinstance(body.policy, str) else body.policy
            policy = resolve_policy(named, manifest)
    streaming = body.stream_options
    return CompletionRequest(
        isinstance(body, ReplyBody),
        policy,
        options,
        body.stream,
        bool(streaming and streaming.include_usage),
        bool(streaming and streaming.continuous_usage_stats),
    )


def read_tokenize(content: bytes, settings: Settings, manifest: Manifest) -> tuple[Prompt, ChatOptions, bool]:
    """With whether a string gets the tokenizer's start token."""
    body = read_body(TokenizeBody, content)
    require_model(body.model, settings)
    options = cast(ChatOptions, {name: getattr(body, name) for name in ChatOptions.__annotations__})
    if body.messages is None:
        if body.prompt is None:
            raise missing("prompt")
        return body.prompt, options, body.add_special_tokens is not False
    if body.prompt is not None:
        raise ApiError(400, "give prompt or messages, not both", "prompt", "invalid_value")
    if body.add_special_tokens:
        raise unsupported("add_special_tokens", "add_special_tokens in a chat")
    return _messages(body.messages, manifest), options, True


def require_model(name: str | None, settings: Settings) -> None:
    if name is not None and name != settings.model_name:
        message = f"the model {name[:200]!r} does not exist; this server has {settings.model_name!r}"
        raise ApiError(404, message, "model", "model_not_found")


@contextmanager
def blamed_on(param: str) -> Iterator[None]:
    """Unless the error names an option."""
    try:
        yield
    except LazyLLMError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
        raise ApiError(400, str(error), (isinstance(error, OptionError) and error.option) or param, code) from None


def require_vision(part: str, manifest: Manifest) -> None:
    if not manifest.vision:
        message = f"{part} is an image, but this model reads only text"
        raise ApiError(400, message, f"{part}.type", "unsupported_parameter")


def _part(part: Part, name: str, manifest: Manifest) -> dict[str, Any]:
    """It is never of the library's type "image", which takes a path."""
    if part.type == "image_url":
        require_vision(name, manifest)
    if getattr(part, part.type) is None:
        raise missing(f"{name}.{part.type}")
    if part.text is not None and part.image_url:
        raise ApiError(400, f"{name} must have a text or an image_url, not both", name, "invalid_value")
    fields: Any = {"type": True, "text": True, "refusal": True, "image_url": {"url", "detail"}}
    return part.model_dump(include=fields, exclude_none=True)


def _messages(messages: Sequence[Message], manifest: Manifest) -> list[dict[str, Any]]:
    found = []
    for index, message in enumerate(messages):
        if message.content is None and message.role not in ("assistant", "tool"):
            raise missing(f"messages[{index}].content")
        calls = [
            call.model_dump(include={"id": True, "type": True, "function": {"name", "arguments"}}, exclude_none=True)
            for call in message.tool_calls
        ]
        parts = [
            _part(part, f"messages[{index}].content[{place}]", manifest)
            for place, part in enumerate(message.content or ())
        ]
        found.append(message_from_openai({**dict(message), "content": parts, "tool_calls": calls}))
    return found
