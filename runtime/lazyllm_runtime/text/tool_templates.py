"""Find out what a chat template does with tools, and write into the messages whatever it would drop."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import MAX_LINE_CHARACTERS, parse_json
from lazyllm_runtime.results import ToolCall
from lazyllm_runtime.text.answer_reader import AnswerReader
from lazyllm_runtime.text.call_formats import FORMATS, HERMES, TAGGED, CallFormat
from lazyllm_runtime.text.call_forms import CallForm
from lazyllm_runtime.text.call_turns import in_call_order, one_call_a_turn
from lazyllm_runtime.text.chat import Messages
from lazyllm_runtime.text.tools import ToolUse, checked_json

Tools = Sequence[Mapping[str, Any]]

_PROBE = ToolCall("probed_call", {"a": 1})
_OTHER_FORMAT = re.compile(r"[<\[][\w|]*(call|function[=|>]|tool_list)|functools|\bjson\b", re.IGNORECASE)
"""A marker that we do not know, or a request for JSON."""
_INTRODUCTION = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{...}}}}\n</tool_call>'
)


class ToolTemplate:
    def __init__(self, render: Callable[[Messages, Tools | None], str]) -> None:
        def rendered(messages: Messages, tools: Tools | None) -> str:
            with suppress(LazyLLMError):
                return render(messages, tools)
            return ""

        def history(*calls: ToolCall) -> str:
            by_id = {str(index) * 9: each for index, each in enumerate(calls)}
            written = [{"id": name, "type": "function", "function": vars(each)} for name, each in by_id.items()]
            calling = self._as_taken({"role": "assistant", "content": "", "tool_calls": written})
            result = {"role": "tool", "content": "probed_result", "name": _PROBE.name}
            results = [result | {"tool_call_id": name} for name in by_id]
            return rendered([asking, calling, *results], tools) or rendered([asking, calling, asking], tools)

        function = {"name": "probed_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools, asking = [{"type": "function", "function": function}], {"role": "user", "content": "Go."}
        system = {"role": "system", "content": "probed_rule"}
        self._has_system = "probed_rule" in rendered([system, asking], None)
        defined, on_system = rendered([asking], tools), rendered([system | {"tools": "probed_tool"}, asking], None)
        self._defines = "probed_tool" in defined
        self._defines_on_system = not self._defines and "probed_tool" in on_system
        self._takes_text = False
        if not (called := history(_PROBE)):
            self._takes_text = True  # DeepSeek's joins the arguments to a string.
            called = history(_PROBE)
        several = history(_PROBE, ToolCall("probed_second", _PROBE.arguments))
        self._writes_calls, self._writes_results = _PROBE.name in called, "probed_result" in called
        self._drops_calls = self._writes_calls and bool(several) and "probed_second" not in several
        self.call_format: CallFormat | None = HERMES
        if self._writes_calls:
            shared = next((at for at, each in enumerate(called) if defined[at : at + 1] != each), 0)
            self.call_format = _format_written(called, called[shared:])
        elif self._defines or self._defines_on_system:
            self.call_format = _format_asked_for(defined if self._defines else on_system)

    @property
    def call_forms(self) -> tuple[CallForm, ...]:
        """Hermes's is among them unless the template both lists tools and writes calls, since we may ask for it."""
        own = self.call_format.forms if self.call_format else ()
        is_shown = self._defines and self._writes_calls
        return own if is_shown or not own or TAGGED in own else (*own, TAGGED)

    def adapted(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools | None]:
        """What to give the template, by way of `with_calls_written`."""
        chat = [_with_parsed_calls(each, f"chat message {index}") for index, each in enumerate(messages)]
        chat = one_call_a_turn(chat) if self._drops_calls else in_call_order(chat)
        chat = chat if self._writes_results else results_as_text(chat)
        if self._defines or not tools:
            return chat, tools or None
        if self._defines_on_system:  # As Phi-4's wants them.
            chat = chat if chat[0]["role"] == "system" else [{"role": "system", "content": ""}, *chat]
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            return [chat[0] | {"tools": listed}, *chat[1:]], None
        introduction = _INTRODUCTION.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        if chat[0]["role"] == "system" or not self._has_system:
            return [{**chat[0], "content": f"{introduction}\n\n{chat[0]['content']}"}, *chat[1:]], None
        return [{"role": "system", "content": introduction}, *chat], None

    def with_calls_written(self, messages: Messages) -> Messages:
        """This may add special tokens, so it comes after those that the messages spell have been hidden."""
        if self._writes_calls:
            return [self._as_taken(each) for each in messages]
        return [calls_as_text(each, (self.call_format or HERMES).forms[0]) for each in messages]

    def _as_taken(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (self._takes_text and message.get("tool_calls")):
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append({"type": "function", **call, "function": call["function"] | {"arguments": arguments}})
        return {**message, "tool_calls": calls}


def completed(tools: Tools | None) -> Tools | None:
    """With the optional fields that some templates cannot do without."""
    found = []
    for tool in tools or ():
        function = tool["function"] | {"description": tool["function"].get("description") or ""}
        function["parameters"] = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        found.append({"type": "function", "function": function})
    return found or None


def calls_as_text(message: Mapping[str, Any], form: CallForm = TAGGED) -> dict[str, Any]:
    plain = dict(message)
    calls = [ToolCall(**call["function"]) for call in plain.pop("tool_calls", ())]
    return plain | {"content": "\n".join(filter(None, [message["content"], form.written(calls) if calls else ""]))}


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


def _format_written(chat: str, reply: str) -> CallFormat | None:
    """The one with which we get the call back. Several have Hermes's tags around something else."""
    for each in FORMATS:
        text = chat if each.forms[0].opening else reply
        text = text.replace(repr(_PROBE.arguments), json.dumps(_PROBE.arguments))  # Some templates expect a string.
        if AnswerReader(ToolUse({_PROBE.name: {}}, False, False, each.forms)).push(text, is_last=True).calls == [
            _PROBE
        ]:
            return each
    return None


def _format_asked_for(prompt: str) -> CallFormat | None:
    """For a template that lists the tools but writes no calls. Hermes's, unless it shows signs of another."""
    signed = (each for each in FORMATS if each.sign and re.search(each.sign, prompt))
    return next(signed, None if _OTHER_FORMAT.search(prompt) else HERMES)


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
