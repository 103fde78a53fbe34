"""Where a request in OpenAI's form differs from the library's. The server and `lazyllm-run` both read such requests."""

from collections.abc import Mapping
from typing import Any, cast

from lazyllm_runtime.options import RequestOptions

MESSAGE_FIELDS = (
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("refusal", "reasoning_content", "reasoning", "prune"),
)


def options_from_openai(given: Mapping[str, Any]) -> RequestOptions:
    """A value of the wrong type stays, for the library to refuse."""
    options = dict(given)
    if options.get("top_p") == 0:  # An empty nucleus leaves the best token.
        options |= {"temperature": 0, "top_p": None}
    if options.get("top_k") in (0, -1):
        del options["top_k"]
    if type(options.get("seed")) is int:
        options["seed"] %= 2**64
    if isinstance(biases := options.get("logit_bias"), dict):
        options["logit_bias"] = {_token_id(token): bias for token, bias in biases.items()}
    return cast(RequestOptions, options)


def message_from_openai(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {name: given[name] for name in MESSAGE_FIELDS if given.get(name) is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if (refusal := message.pop("refusal", None)) and not message.get("content"):
        message["content"] = [{"type": "text", "text": refusal}]
    if reasoning := message.pop("reasoning", None):  # Templates know it by its older name.
        message.setdefault("reasoning_content", reasoning)
    return {name: value for name, value in message.items() if name in ("content", "prune") or value not in ("", [])}


def document_text(text: str, title: str | None) -> str:
    return f"{title}: {text}" if title else text


def _token_id(key: str) -> int | str:
    return int(key) if key.isdecimal() and len(key) < 10 else key
