"""Find out what a chat template does with tools, and write in Hermes's format whatever it would drop."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import MAX_LINE_CHARACTERS, parse_json
from lazyllm_runtime.results import ToolCall
from lazyllm_runtime.text.call_turns import in_call_order, one_call_a_turn
from lazyllm_runtime.text.chat import Messages
from lazyllm_runtime.text.tool_calls import CLOSING_TAG, OPENING_TAG, ToolCallParser
from lazyllm_runtime.text.tools import HERMES, LLAMA_3, checked_json

Tools = Sequence[Mapping[str, Any]]

_PROBE = ToolCall("probed_call", {"a": 1})
_OTHER_FORMAT = re.compile(r"[<\[][\w|]*(call|function[=|>]|tool_list)|functools|\bjson\b", re.IGNORECASE)
"""Such as Granite 3.3's <|tool_call|>, or a request for JSON."""
_INTRODUCTION = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n"
    f'{OPENING_TAG}\n{{{{"name": "its name", "arguments": {{{{...}}}}}}}}\n{CLOSING_TAG}'
)


class ToolTemplate:
    def __init__(self, render: Callable[[Messages, Tools | None], str]) -> None:
        def rendered(messages: Messages, tools: Tools | None) -> str:
            with suppress(LazyLLMError):
                return render(messages, tools)
            return ""

        function = {"name": "probed_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools, asking = [{"type": "function", "function": function}], {"role": "user", "content": "Go."}
        call = {"id": "123456789", "type": "function", "function": {"name": _PROBE.name, "arguments": _PROBE.arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probed_result", "tool_call_id": call["id"], "name": _PROBE.name}
        defined = rendered([asking], tools)
        with_result = rendered([asking, calling, result], tools)
        called = with_result or rendered([asking, calling, asking], tools)
        self._defines, self._writes_calls = "probed_tool" in defined, _PROBE.name in called
        self._writes_results = "probed_result" in with_result
        second = {**call, "id": "987654321", "function": {"name": "probed_second", "arguments": _PROBE.arguments}}
        after = [result, {**result, "tool_call_id": second["id"]}] if with_result else [asking]
        several = rendered([asking, {**calling, "tool_calls": [call, second]}, *after], tools)
        self._drops_calls = self._writes_calls and bool(several) and "probed_second" not in several
        self._has_system = "probed_rule" in rendered([{"role": "system", "content": "probed_rule"}, asking], None)
        self.call_format: str | None
        if self._writes_calls:
            shared = next((at for at, each in enumerate(called) if defined[at : at + 1] != each), 0)
            self.call_format = _format_written(called, called[shared:])
        else:
            self.call_format = _format_asked_for(defined) if self._defines else HERMES

    def adapted(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools | None]:
        """What to give the template."""
        chat = [_with_parsed_calls(each, f"chat message {index}") for index, each in enumerate(messages)]
        chat = one_call_a_turn(chat) if self._drops_calls else in_call_order(chat)
        chat = chat if self._writes_calls else [calls_as_text(each) for each in chat]
        chat = chat if self._writes_results else results_as_text(chat)
        if self._defines or not tools:
            return chat, tools or None
        introduction = _INTRODUCTION.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        if chat[0]["role"] == "system" or not self._has_system:
            return [{**chat[0], "content": f"{introduction}\n\n{chat[0]['content']}"}, *chat[1:]], None
        return [{"role": "system", "content": introduction}, *chat], None


def completed(tools: Tools | None) -> Tools | None:
    """With the optional fields that some templates cannot do without."""
    found = []
    for tool in tools or ():
        function = tool["function"] | {"description": tool["function"].get("description") or ""}
        function["parameters"] = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        found.append({"type": "function", "function": function})
    return found or None


def calls_as_text(message: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(message)
    written = (json.dumps(call["function"], ensure_ascii=False) for call in plain.pop("tool_calls", ()))
    tagged = (f"{OPENING_TAG}\n{each}\n{CLOSING_TAG}" for each in written)
    return plain | {"content": "\n".join(filter(None, [message["content"], *tagged]))}


def results_as_text(messages: Messages) -> list[dict[str, Any]]:
    """Results in a row share a turn, since such templates want the roles to alternate."""
    chat: list[dict[str, Any]] = []
    for are_results, run in groupby(map(dict, messages), lambda each: each["role"] == "tool"):
        if are_results:
            text = "\n".join(f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            chat.append({"role": "user", "content": text})
        else:
            chat += run
    return chat


def _format_written(chat: str, reply: str) -> str | None:
    """A format is ours only if our parser gets the call back. GLM has Hermes's tags around something else."""
    for name, text in (HERMES, chat), (LLAMA_3, reply):
        text = text.replace(repr(_PROBE.arguments), json.dumps(_PROBE.arguments))  # Some templates expect a string.
        if ToolCallParser([_PROBE.name], name == HERMES, several=False).push(text, is_last=True)[1] == [_PROBE]:
            return name
    return None


def _format_asked_for(prompt: str) -> str | None:
    """For a template that lists the tools but writes no calls. Hermes's, unless it shows signs of another."""
    if re.search(OPENING_TAG + r"""\s*\{+\s*["'](name|arguments)["']""", prompt):
        return HERMES
    if '{"name": function name, "parameters"' in prompt:
        return LLAMA_3
    return None if _OTHER_FORMAT.search(prompt) else HERMES


def _with_parsed_calls(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return dict(message)
    if not isinstance(calls, list | tuple):
        raise LazyLLMError(f"the tool_calls of {name} must be a list")
    return {**message, "tool_calls": [_with_parsed_arguments(call, name) for call in calls]}


def _with_parsed_arguments(call: object, name: str) -> dict[str, Any]:
    """OpenAI's clients send the arguments as text, and templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LazyLLMError(f"each tool call in {name} needs a function with a name")
    arguments, owner = function.get("arguments") or {}, f"the arguments of a tool call in {name}"
    if isinstance(arguments, str):
        with suppress(LazyLLMError):
            arguments = checked_json(owner, parse_json(arguments.strip() or "{}", owner), MAX_LINE_CHARACTERS) or {}
    if not isinstance(arguments, Mapping):  # A model may write anything, or be cut short.
        arguments = {"arguments": arguments}
    arguments = checked_json(owner, arguments, MAX_LINE_CHARACTERS)
    return {**call, "function": {"name": function["name"], "arguments": arguments}}
