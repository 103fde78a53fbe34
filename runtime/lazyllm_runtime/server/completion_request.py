"""Read the body of a completion or chat request."""

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError, require_integer, require_number
from lazyllm_runtime.model import RequestOptions
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import named_policy, resolve_policy
from lazyllm_runtime.routing.router import check_query
from lazyllm_runtime.server.api_errors import ApiError, unsupported
from lazyllm_runtime.server.settings import Settings
from lazyllm_runtime.text.files import parse_json
from lazyllm_runtime.text.prompts import Prompt

Value = TypeVar("Value")

_COMPLETION_TOKENS = 16
_MAX_STOPS = 4
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_LABELS = "user", "safety_identifier", "prompt_cache_key"
"""They name the caller, and ask for nothing."""
_SWITCHED_OFF: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0, 0.0],
    "presence_penalty": [0, 0.0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "metadata": [{}],
    "stream_options.include_obfuscation": [False],
}
"""Options that we lack, with the values that ask for nothing. Many clients send them all."""


@dataclass(frozen=True)
class CompletionRequest:
    chat: bool
    prompt: Prompt
    max_new_tokens: int | None
    """None for as many as there is room for."""
    policy: Policy
    options: RequestOptions
    stream: bool
    stream_usage: bool


def read_request(body: bytes, chat: bool, settings: Settings, manifest: Manifest) -> CompletionRequest:
    fields = _Fields(_parse(body))
    require_model(fields.take("model", _text, settings.model_name), settings)
    prompt: Prompt = fields.require("messages", _messages) if chat else fields.require("prompt", _prompt)
    max_new_tokens = fields.take("max_tokens", _count, None if chat else _COMPLETION_TOKENS)
    top_p = fields.take("top_p", _up_to(1), 1.0)
    temperature = fields.take("temperature", _up_to(2), 1.0)
    request = CompletionRequest(
        chat,
        prompt,
        fields.take("max_completion_tokens", _count, max_new_tokens) if chat else max_new_tokens,
        fields.take("policy", lambda _, policy: _policy(policy, manifest), settings.policy),
        RequestOptions(
            temperature=temperature if top_p else 0,  # An empty nucleus leaves the best token.
            top_p=top_p or None,
            top_k=fields.take("top_k", _count, None),
            seed=fields.take("seed", lambda name, seed: require_integer(name, seed, -(2**63)) % 2**64, None),
            stop=fields.take("stop", _stop, None),
            query=fields.take("query", lambda _, query: check_query(query), None),
        ),
        fields.take("stream", _flag, False),
        fields.take("stream_options", _wants_usage, False),
    )
    for label in _LABELS:
        fields.take(label, _text, None)
    fields.refuse_the_rest()
    return request


def require_model(name: str, settings: Settings) -> None:
    if name != settings.model_name:
        message = f"the model {name[:200]!r} does not exist; this server has {settings.model_name!r}"
        raise ApiError(404, message, "model", "model_not_found")


class _Fields:
    """A JSON object, in which null means absent."""

    def __init__(self, content: object, name: str = "") -> None:
        if not isinstance(content, dict):
            raise ApiError(400, f"{name or 'the request body'} must be a JSON object", name or None)
        self._prefix = name and f"{name}."
        self._left = {self._prefix + key: value for key, value in content.items() if value is not None}

    def take(self, name: str, read: Callable[[str, Any], Value], default: Value) -> Value:
        return self.require(name, read) if self._prefix + name in self._left else default

    def require(self, name: str, read: Callable[[str, Any], Value]) -> Value:
        name = self._prefix + name
        if name not in self._left:
            raise ApiError(400, f"{name} is required", name, "missing_required_parameter")
        try:
            return read(name, self._left.pop(name))
        except LazyLLMError as error:
            raise ApiError(400, str(error), name, "invalid_value") from None

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            harmless = _SWITCHED_OFF.get(name, [[]] if self._prefix else [])
            if not any(type(value) is type(each) and value == each for each in harmless):
                but = f", other than as {json.dumps(_SWITCHED_OFF[name][0])}," if name in _SWITCHED_OFF else ""
                raise unsupported(name[:200], f"the option {name[:200]!r}{but}")


def _parse(body: bytes) -> object:
    try:
        return parse_json(body.decode("utf-8-sig"), "the request body")
    except UnicodeDecodeError:
        raise ApiError(400, "the request body is not UTF-8") from None
    except LazyLLMError as error:
        raise ApiError(400, str(error)) from None


def _prompt(name: str, prompt: Any) -> Prompt:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported(name, f"a batch of prompts in {name!r}")
        prompt = prompt[0]
    if not isinstance(prompt, str | list) or (prompt and isinstance(prompt[0], dict)):
        raise LazyLLMError(f"{name} must be a string or a list of token ids")
    return prompt


def _messages(name: str, messages: Any) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise LazyLLMError(f"{name} must be a list of one or more messages")
    return [_message(_Fields(message, f"{name}[{index}]")) for index, message in enumerate(messages)]


def _message(fields: _Fields) -> dict[str, str]:
    role, speaker = fields.require("role", _role), fields.take("name", _text, "")
    content = fields.take("content", _content, None)
    fields.refuse_the_rest()  # First, since a call of a tool has no content.
    message = {"role": role, "content": fields.require("content", _content) if content is None else content}
    return message | {"name": speaker} if speaker else message


def _role(name: str, role: Any) -> str:
    if _text(name, role) not in _ROLES:
        raise unsupported(name, f"the role {reprlib.repr(role)}")
    return _ROLES[role]


def _content(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return _text(name, content)
    texts = []
    for index, part in enumerate(content):
        fields = _Fields(part, f"{name}[{index}]")
        if (kind := fields.require("type", _text)) != "text":
            raise unsupported(f"{name}[{index}].type", f"content of the type {reprlib.repr(kind)}")
        texts.append(fields.require("text", _text))
        fields.refuse_the_rest()
    return "\n".join(texts)


def _policy(policy: Any, manifest: Manifest) -> Policy:
    if not isinstance(policy, str | Mapping):
        raise LazyLLMError(f"policy must be a name or an object, not {reprlib.repr(policy)}")
    return resolve_policy(named_policy(policy, manifest) if isinstance(policy, str) else policy, manifest)


def _stop(name: str, stop: Any) -> list[str]:
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > _MAX_STOPS or not all(isinstance(each, str) and each for each in stops):
        raise LazyLLMError(f"{name} must be a string or a list of up to {_MAX_STOPS}, and none may be empty")
    return stops


def _wants_usage(name: str, options: Any) -> bool:
    fields = _Fields(options, name)
    wanted = fields.take("include_usage", _flag, False)
    fields.refuse_the_rest()
    return wanted


def _up_to(most: int) -> Callable[[str, Any], float]:
    def read(name: str, value: Any) -> float:
        if not 0 <= require_number(name, value) <= most:
            raise LazyLLMError(f"{name} must be from 0 to {most}, not {value}")
        return float(value)

    return read


def _count(name: str, value: Any) -> int:
    return require_integer(name, value, 1)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise LazyLLMError(f"{name} must be a string, not {reprlib.repr(value)}")
    return value


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise LazyLLMError(f"{name} must be true or false, not {reprlib.repr(value)}")
    return value
