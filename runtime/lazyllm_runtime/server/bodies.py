"""The bodies of requests, as pydantic models. Null means absent."""

import json
import reprlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from lazyllm_runtime.decoding.logprobs import MAX_TOP_LOGPROBS
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import parse_json
from lazyllm_runtime.hints import SWITCHED_OFF, is_harmless, is_thought
from lazyllm_runtime.request_maker import MAX_ANSWERS
from lazyllm_runtime.server.api_errors import ApiError, unsupported
from lazyllm_runtime.text.chat import MAX_MESSAGES

MAX_STOPS, MAX_DOCUMENTS = 64, 10_000


def must_be(kind: str) -> WrapValidator:
    """One message, in place of one for each member of a union."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("must_be", kind) from None

    return WrapValidator(validate)


def at_most(limit: int) -> BeforeValidator:
    """Pydantic's `max_length` would read the items first."""

    def validate(value: Any) -> Any:
        if isinstance(value, list) and len(value) > limit:
            raise PydanticCustomError("too_many", f"has {len(value)} items, and the limit is {limit}")
        return value

    return BeforeValidator(validate)


Text = Annotated[str, must_be("a string")]
Flag = Annotated[bool, must_be("true or false")]
Object = Annotated[dict[str, Any], must_be("a JSON object")]
Count = Annotated[int, Field(ge=1), must_be("a whole number of at least 1")]
Share = Annotated[float, Field(ge=0, le=1), must_be("from 0 to 1")]
Penalty = Annotated[float, Field(ge=-2, le=2), must_be("from -2 to 2")]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), must_be(f"a whole number from 0 to {MAX_TOP_LOGPROBS}")]
_Stop = Annotated[str, Field(min_length=1)]
_Ids = Annotated[list[int], Field(fail_fast=True)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True)
    unknown: Any = None
    """The other fields."""

    @model_validator(mode="before")
    @classmethod
    def _sort(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            raise PydanticCustomError("must_be", "a JSON object")
        given = {name: value for name, value in content.items() if value is not None}
        known = {name: given.pop(name) for name in cls.model_fields if name in given and name != "unknown"}
        return known | {"unknown": given}


class ImageUrl(Fields):
    url: Text
    detail: Text | None = None


class Part(Fields):
    type: Literal["text", "refusal", "image_url"]
    text: Text | None = None
    refusal: Text | None = None
    image_url: Annotated[
        ImageUrl | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ] = None


class Function(Fields):
    name: Text
    arguments: Annotated[str | dict[str, Any], must_be("a string of JSON")] = "{}"


class ToolCall(Fields):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | None = None
    name: Text | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: Text | None = None
    refusal: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = None
    prune: Flag | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any, info: ValidationInfo) -> Any:
        if not isinstance(content, str | list):
            raise PydanticCustomError("must_be", "a string")
        if isinstance(content, list) and info.data.get("role") == "assistant":
            return [each for each in content if not is_thought(each)]
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Document(Fields):
    text: Text
    title: Text = ""


def _as_document(content: Any) -> Any:
    return {"text": content} if isinstance(content, str) else content


class StreamOptions(Fields):
    include_usage: Flag = False
    continuous_usage_stats: Flag = False


class ChatFields(Fields):
    """Those that decide a chat's tokens."""

    model: Text | None = None
    tools: Annotated[list[Any], must_be("a list")] | None = None
    chat_template_kwargs: Object | None = None
    continue_final_message: Flag | None = None
    add_generation_prompt: Flag | None = None


Messages = Annotated[list[Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]


class TokenizeBody(ChatFields):
    prompt: Text | None = None
    messages: Messages | None = None
    add_special_tokens: Flag | None = None


class GenerationBody(Fields):
    """What every route that generates takes."""

    model: Text | None = None
    temperature: Annotated[float, Field(ge=0, le=2), must_be("from 0 to 2")] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), must_be("a whole number of at least 1, or 0 or -1 for all")] | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63)), must_be(f"a whole number of at least {-(2**63)}")] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, must_be("a number")] | None = None
    logit_bias: Annotated[dict[_TokenId, float], must_be("an object of token ids and numbers")] | None = None
    stop: Annotated[
        _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None,
        must_be(f"a string or a list of up to {MAX_STOPS}, and none may be empty"),
    ] = None
    stop_token_ids: Annotated[_Ids, must_be("a list of token ids")] | None = None
    ignore_eos: Flag | None = None
    stream: Flag = False
    stream_options: StreamOptions | None = None
    policy: Annotated[str | dict[str, Any], must_be("a name or an object")] | None = None
    query: Text | None = None
    cache_salt: Text | None = None
    speculate: Text | None = None


class ChoicesBody(GenerationBody):
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS), must_be(f"a whole number from 1 to {MAX_ANSWERS}")] = 1
    response_format: Object | None = None


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        str | _Ids | Annotated[list[str | _Ids], Field(fail_fast=True)],
        must_be("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[int, Field(ge=0), must_be("a whole number of at least 1")] = 16
    logprobs: Annotated[Top | None, BeforeValidator(lambda given: None if given is False else given)] = None
    echo: Flag = False


class ReplyBody(GenerationBody, ChatFields):
    """What a chat completion and a response both take."""

    top_logprobs: Top = 0
    tool_choice: Annotated[str | dict[str, Any], must_be("a string or an object")] | None = None
    parallel_tool_calls: Flag | None = None
    documents: (
        Annotated[
            list[Annotated[Document, BeforeValidator(_as_document)]], Field(fail_fast=True), at_most(MAX_DOCUMENTS)
        ]
        | None
    ) = None
    top_documents: Count | None = None


class ChatBody(ChoicesBody, ReplyBody):
    messages: Messages
    max_tokens: Count | None = None
    logprobs: Flag = False


Body = TypeVar("Body", bound=Fields)


def read_body(kind: type[Body], body: bytes) -> Body:
    try:
        found = kind.model_validate(parse_json(body.decode("utf-8-sig"), "the request body"))
    except UnicodeDecodeError:
        raise ApiError(400, "the request body is not UTF-8") from None
    except LazyLLMError as error:
        raise ApiError(400, str(error)) from None
    except ValidationError as error:
        raise _api_error(error.errors(include_url=False)[0]) from None
    for name, value in _unknown_fields(found, ""):
        if not is_harmless(name, value):
            but = f", other than as {json.dumps(SWITCHED_OFF[name][0])}," if name in SWITCHED_OFF else ""
            raise unsupported(name[:200], f"the option {name[:200]!r}{but}")
    return found


def missing(name: str) -> ApiError:
    return ApiError(400, f"{name} is required", name, "missing_required_parameter")


def _api_error(fault: ErrorDetails) -> ApiError:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    given = reprlib.repr(fault["input"])
    if not name:
        return ApiError(400, "the request body must be a JSON object")
    if fault["type"] == "missing":
        return missing(name)
    if fault["type"] == "literal_error" and isinstance(fault["input"], str):
        return unsupported(name, f"the {fault['loc'][-1]} {given}")
    if fault["type"] == "too_many":
        return ApiError(400, f"{name} {fault['msg']}", name, "invalid_value")
    kind = {
        "must_be": fault["msg"],
        "too_short": "a list of one or more messages",
        "list_type": "a list",
        "literal_error": "a string",
    }.get(fault["type"], "of another type")
    return ApiError(400, f"{name} must be {kind}, not {given}", name, "invalid_value")


def _unknown_fields(body: Fields, prefix: str) -> Iterator[tuple[str, Any]]:
    yield from ((prefix + name, value) for name, value in body.unknown.items())
    for name, value in body:
        if isinstance(value, Fields):
            yield from _unknown_fields(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Fields):
            for index, item in enumerate(value):
                yield from _unknown_fields(item, f"{prefix}{name}[{index}].")
