"""Find out what a chat template does with tools, and write in Hermes's format whatever it would drop."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import MAX_LINE_CHARACTERS, parse_json
from lazyllm_runtime.text.chat import Messages
from lazyllm_runtime.text.tool_calls import CLOSING_TAG, OPENING_TAG
from lazyllm_runtime.text.tools import HERMES, LLAMA_3, checked_json

Tools = Sequence[Mapping[str, Any]]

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
        call = {"id": "123456789", "type": "function", "function": {"name": "probed_call", "arguments": {"a": 1}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probed_result", "tool_call_id": call["id"], "name": "probed_call"}
        defined = rendered([asking], tools)
        with_result = rendered([asking, calling, result], tools)
        called = with_result or rendered([asking, calling, asking], tools)
        self._defines, self._writes_calls = "probed_tool" in defined, "probed_call" in called
        self._writes_results = "probed_result" in with_result
        self._has_system = "probed_rule" in rendered([{"role": "system", "content": "probed_rule"}, asking], None)
        self.call_format: str | None = None
        shown = called if self._writes_calls else defined
        if re.search(OPENING_TAG + r"\s*\{", shown):
            self.call_format = HERMES
        elif re.search(r'\{"name": ("probed_call"|function name), "parameters"', shown):
            self.call_format = LLAMA_3
        elif not self._writes_calls:
            self.call_format = HERMES

    def adapted(self, messages: Messages, tools: Tools) -> tuple[Messages, Tools | None]:
        """What to give the template."""
        chat: list[dict[str, Any]] = []
        for index, message in enumerate(map(dict, messages)):
            if message.get("tool_calls"):
                message = self._with_calls(message, f"chat message {index}")
            elif message["role"] == "tool" and not self._writes_results:
                message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
                if messages[index - 1]["role"] == "tool" and chat:  # Such templates want the roles to alternate.
                    message["content"] = f"{chat.pop()['content']}\n{message['content']}"
            chat.append(message)
        if self._defines or not tools:
            return chat, tools or None
        introduction = _INTRODUCTION.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        if chat[0]["role"] == "system" or not self._has_system:
            return [{**chat[0], "content": f"{introduction}\n\n{chat[0]['content']}"}, *chat[1:]], None
        return [{"role": "system", "content": introduction}, *chat], None

    def _with_calls(self, message: dict[str, Any], name: str) -> dict[str, Any]:
        calls = message.pop("tool_calls")
        if not isinstance(calls, list | tuple):
            raise LazyLLMError(f"the tool_calls of {name} must be a list")
        calls = [_with_parsed_arguments(call, name) for call in calls]
        if self._writes_calls:
            return {**message, "tool_calls": calls}
        written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        tagged = (f"{OPENING_TAG}\n{each}\n{CLOSING_TAG}" for each in written)
        return {**message, "content": "\n".join(filter(None, [message["content"], *tagged]))}


def _with_parsed_arguments(call: object, name: str) -> dict[str, Any]:
    """OpenAI's clients send the arguments as text, and templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LazyLLMError(f"each tool call in {name} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"the arguments of a tool call in {name}")
    arguments = checked_json(f"the arguments of a tool call in {name}", arguments, MAX_LINE_CHARACTERS)
    return {**call, "function": {"name": function["name"], "arguments": arguments}}
