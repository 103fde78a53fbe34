"""Read the file of `--messages`: a list of messages, or the body of a chat request, as the server takes it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lazyllm_runtime.decoding.logprobs import MAX_TOP_LOGPROBS
from lazyllm_runtime.errors import LazyLLMError, require_fields, require_flag, require_integer
from lazyllm_runtime.files import read_json
from lazyllm_runtime.hints import is_harmless
from lazyllm_runtime.llm import DEFAULT_NEW_TOKENS
from lazyllm_runtime.openai_forms import MESSAGE_FIELDS, document_text, message_from_openai, options_from_openai
from lazyllm_runtime.options import RequestOptions
from lazyllm_runtime.pruning.policy_names import PolicyLike
from lazyllm_runtime.text.chat import MAX_MESSAGES

_LENGTHS = "max_completion_tokens", "max_tokens"
_SET_BY_THE_COMMAND = "model", "stream", "stream_options"
_READ = {"messages", "policy", "top_logprobs", *_LENGTHS, *_SET_BY_THE_COMMAND, *RequestOptions.__annotations__}


@dataclass(frozen=True)
class SavedRequest:
    messages: list[dict[str, Any]]
    options: RequestOptions = field(default_factory=lambda: RequestOptions())
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    policy: PolicyLike | None = None


def read_saved_request(file: Path, max_characters: int) -> SavedRequest:
    name = f"the messages file {file}"
    content = read_json(file, name, max_characters)
    messages = content.get("messages") if isinstance(content, dict) else content
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        raise LazyLLMError(f'{name} must hold a list of objects such as {{"role": "user", "content": "Hello"}}')
    if len(messages) > MAX_MESSAGES:
        raise LazyLLMError(f"{name} has {len(messages)} messages, and the limit is {MAX_MESSAGES}")
    if content is messages:
        return SavedRequest(messages)
    _refuse_unread(name, "", content, _READ)
    for index, message in enumerate(messages):
        _refuse_unread(name, f"messages[{index}].", message, MESSAGE_FIELDS)
    lengths = [require_integer(each, content[each], 1) for each in _LENGTHS if content.get(each) is not None]
    return SavedRequest(
        list(map(message_from_openai, messages)),
        _options(content),
        lengths[0] if lengths else DEFAULT_NEW_TOKENS,
        content.get("policy"),
    )


def _refuse_unread(file: str, prefix: str, fields: Mapping[str, Any], read: Collection[str]) -> None:
    for name, value in fields.items():
        if name not in read and not is_harmless(prefix + name, value):
            raise LazyLLMError(f"{file} sets {(prefix + name)[:200]!r}, which lazyllm-run does not implement")


def _options(request: Mapping[str, Any]) -> RequestOptions:
    given = {name: request[name] for name in RequestOptions.__annotations__ if request.get(name) is not None}
    top = request.get("top_logprobs")
    if require_flag("logprobs", given.pop("logprobs", False)):
        given["logprobs"] = require_integer("top_logprobs", 0 if top is None else top, 0, MAX_TOP_LOGPROBS)
    elif top:
        raise LazyLLMError("top_logprobs needs logprobs to be true")
    if isinstance(given.get("documents"), list):
        given["documents"] = [_document(f"documents[{index}]", each) for index, each in enumerate(given["documents"])]
    return options_from_openai(given)


def _document(name: str, document: object) -> str:
    fields = {"text": document} if isinstance(document, str) else require_fields(name, document, ["text"], ["title"])
    if not isinstance(fields["text"], str) or not isinstance(fields.get("title"), str | None):
        raise LazyLLMError(f"the text and title of {name} must be strings")
    return document_text(fields["text"], fields.get("title"))
