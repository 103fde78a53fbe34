"""Turn a request to /v1/responses into a chat. Nothing is stored, so its input holds the whole conversation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.openai_forms import message_from_openai
from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.bodies import (
    Count,
    Fields,
    Flag,
    Object,
    ReplyBody,
    Text,
    at_most,
    missing,
    must_be,
    read_body,
)
from lazyllm_runtime.server.completion_request import CompletionRequest, require_model, require_vision, shared_request
from lazyllm_runtime.server.settings import Settings
from lazyllm_runtime.text.chat import MAX_MESSAGES

Json = dict[str, Any]

_CHAT_TERMS = {"messages": "input", "response_format": "text.format", "logprobs": "top_logprobs"}
_CHAT_PATHS = {
    "response_format": (r"\bresponse_format(\.json_schema)?", "text.format"),
    "tools": (r"^(tools\[\d+\])\.function", r"\1"),
    "tool_choice": (r"^tool_choice\.function", "tool_choice"),
}
"""By the option at fault: how the library's message names a field, and how this route does."""


class InputPart(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal", "input_image"]
    text: Text | None = None
    refusal: Text | None = None
    image_url: Text | None = None
    detail: Text | None = None
    logprobs: Any = None


Parts = Annotated[
    list[InputPart],
    Field(fail_fast=True),
    BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]


class Item(Fields):
    """One class for every type, so that an error names a field and not a member of a union."""

    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    prune: Flag | None = None
    call_id: Text | None = None
    name: Text | None = None
    arguments: Text = "{}"
    output: Parts | None = None
    summary: Parts | None = None


class TextOptions(Fields):
    format: Object | None = None


class ResponseBody(ReplyBody):
    input: (
        Annotated[
            list[Item],
            Field(min_length=1, fail_fast=True),
            at_most(MAX_MESSAGES),
            BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
        ]
        | None
    ) = None
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    text: TextOptions | None = None
    include: Annotated[list[str], must_be("a list of strings")] = Field(default_factory=list)
    metadata: Object = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    store: Flag = False
    background: Flag = False
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None


@dataclass(frozen=True)
class ResponseRequest(CompletionRequest):
    repeated: Json = field(default_factory=dict)
    """The fields that a response gives back."""
    items: Sequence[int | None] = ()
    """For each message of the chat, its place in `input`."""


def read_response_request(content: bytes, settings: Settings, manifest: Manifest) -> ResponseRequest:
    body = read_body(ResponseBody, content)
    require_model(body.model, settings)
    for name in ("previous_response_id", "conversation", "prompt", "store", "background"):
        if getattr(body, name) not in (None, False):
            raise not_stored(name, name)
    if body.input is None:
        raise missing("input")
    request, text_format = shared_request(body, settings, manifest), body.text and body.text.format
    options = request.options
    options["tools"] = [_nested(tool, "function") for tool in body.tools or ()]
    options["tool_choice"] = _nested(body.tool_choice, "function")
    options["response_format"] = _nested(text_format or None, "json_schema")
    options["logprobs"] = (
        body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None
    )
    repeated = {
        **{name: getattr(body, name) for name in ("instructions", "max_output_tokens", "metadata", "top_logprobs")},
        **{name: options.get(name) for name in ("temperature", "top_p")},
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": text_format or {"type": "text"}},
    }
    chat = _chat(body.instructions, body.input, manifest)
    messages = [message_from_openai(message) for _, message in chat]
    request = replace(request, prompts=[messages], max_new_tokens=body.max_output_tokens)
    return ResponseRequest(**vars(request), repeated=repeated, items=[index for index, _ in chat])


def not_stored(what: str, param: str | None = None, status: int = 400) -> ApiError:
    message = (
        f"{what} needs stored responses, which this server does not implement; "
        "send the whole conversation as input, and leave store out or false"
    )
    return ApiError(status, message, param, "unsupported_parameter")


def in_response_terms(error: ApiError) -> ApiError:
    fields = error.body["error"]
    if renaming := _CHAT_PATHS.get(fields["param"]):
        fields["message"] = re.sub(*renaming, fields["message"])
    fields["param"] = _CHAT_TERMS.get(fields["param"], fields["param"])
    return error


def _nested(flat: Any, kind: str) -> Any:
    """A chat has the fields one level down. What is of another type stays, for the library to refuse."""
    if not isinstance(flat, dict) or flat.get("type") != kind or kind in flat:
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type" and value is not None}}


def _chat(instructions: str | None, items: Sequence[Item], manifest: Manifest) -> list[tuple[int | None, Json]]:
    """Each message with its first item's index. A reply's thought, text and calls come apart, and are joined again."""
    chat: list[tuple[int | None, Json]] = []
    if instructions:
        chat.append((None, {"role": "system", "content": [{"type": "text", "text": instructions}]}))
    for index, item in enumerate(items):
        message, last = _message(item, f"input[{index}]", manifest), chat[-1][1] if chat else {}
        # Results must follow the message that has their calls, so nothing after a call starts another.
        joins = item.type == "function_call" or last.get("tool_calls") or not last.get("content")
        if joins and message["role"] == last.get("role") == "assistant":
            for name in ("content", "tool_calls", "thoughts"):
                last.setdefault(name, []).extend(message.pop(name, ()))
            last |= message
        elif item.type != "reasoning" or message["thoughts"]:
            chat.append((index, message))
    return [(index, each | {"reasoning_content": "\n\n".join(each.get("thoughts", ()))}) for index, each in chat]


def _message(item: Item, name: str, manifest: Manifest) -> Json:
    def required(field: str) -> Any:
        if (value := getattr(item, field)) is None:
            raise missing(f"{name}.{field}")
        return value

    def parts(field: str) -> list[Json]:
        return [_part(part, f"{name}.{field}[{place}]", manifest) for place, part in enumerate(required(field))]

    if item.type == "item_reference":
        raise not_stored("an item_reference", name)
    if item.type == "message":
        return {"role": required("role"), "content": parts("content"), "name": item.name, "prune": item.prune}
    if item.type == "function_call_output":
        result = {"tool_call_id": item.call_id, "name": item.name, "prune": item.prune}
        return {"role": "tool", "content": parts("output"), **result}
    if item.type == "function_call":
        function = {"name": required("name"), "arguments": item.arguments}
        call = {"id": required("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "content": [], "tool_calls": [call]}
    thoughts = [each.text for each in item.content or item.summary or () if each.text]
    return {"role": "assistant", "content": [], "thoughts": thoughts}


def _part(part: InputPart, name: str, manifest: Manifest) -> Json:
    field = {"input_image": "image_url", "refusal": "refusal"}.get(part.type, "text")
    if field == "image_url":
        require_vision(name, manifest)
    if (value := getattr(part, field)) is None:
        raise missing(f"{name}.{field}")
    if field == "image_url":
        return {"type": field, field: {"url": value} | ({"detail": part.detail} if part.detail else {})}
    return {"type": "text", "text": value}
