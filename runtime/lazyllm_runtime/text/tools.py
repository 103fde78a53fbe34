"""A request's tools: their definitions, and which of them the answer may or must call."""

import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lazyllm_runtime.errors import LazyLLMError, OptionError, blaming, require_fields, require_flag
from lazyllm_runtime.hints import without_hints
from lazyllm_runtime.options import RequestOptions

MAX_TOOLS, MAX_TOOLS_CHARACTERS = 128, 2**18
HERMES, LLAMA_3 = "hermes", "llama3"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    callable: dict[str, Mapping[str, Any]]
    """The schema of each one's parameters, by its name."""
    required: bool
    several: bool
    call_format: str | None
    """The model's own, if it is one that we read."""

    @property
    def arguments_key(self) -> str:
        return "parameters" if self.call_format == LLAMA_3 else "arguments"

    def is_tagged(self, has_grammar: bool) -> bool:
        """Under a grammar, calls have tags only where the answer may be other JSON instead."""
        return not self.required if has_grammar else self.call_format == HERMES


def checked_json(name: str, value: object, most_characters: int) -> Any:
    """A copy, in plain types."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise LazyLLMError(f"{name} is not JSON: {error}") from None
    if len(text) > most_characters:
        raise LazyLLMError(f"{name} has {len(text)} characters as JSON, and the limit is {most_characters}")
    return json.loads(text)


def checked_tools(tools: object) -> list[dict[str, Any]]:
    """In OpenAI's form."""
    with blaming("tools"):
        if not isinstance(tools, list | tuple | None):
            raise LazyLLMError(f"tools must be a list, not {reprlib.repr(tools)}")
        if len(tools or ()) > MAX_TOOLS:
            raise LazyLLMError(f"there are {len(tools or ())} tools, and the limit is {MAX_TOOLS}")
        plain: list[dict[str, Any]] = checked_json("tools", tools or [], MAX_TOOLS_CHARACTERS)
        plain = [_without_hints(tool) for tool in plain]
        names = [_checked_name(f"tools[{index}]", tool) for index, tool in enumerate(plain)]
        for name in (name for name in names if names.count(name) > 1):
            raise LazyLLMError(f"two tools are named {name!r}")
    return plain


def tool_use(options: RequestOptions, call_format: str | None) -> ToolUse | None:
    """None if the answer calls no tool."""
    functions = [tool["function"] for tool in checked_tools(options.get("tools"))]
    schemas = {each["name"]: each.get("parameters") or _NO_PARAMETERS for each in functions}
    choice, parallel = options.get("tool_choice"), options.get("parallel_tool_calls")
    several = parallel is None or require_flag("parallel_tool_calls", parallel)
    if choice == "none" or (choice in (None, "auto") and not schemas):
        return None
    if choice in (None, "auto"):
        if call_format is None:
            raise OptionError(
                "this model writes its calls of tools in neither Hermes's format nor Llama 3's, so tool_choice must "
                "be 'required', 'none' or a named tool",
                "tool_choice",
            )
        return ToolUse(schemas, False, several, call_format)
    with blaming("tool_choice"):
        if not schemas:
            raise LazyLLMError(f"tool_choice is {reprlib.repr(choice)}, but there are no tools")
        if choice == "required":
            return ToolUse(schemas, True, several, call_format)
        if not isinstance(choice, Mapping):
            raise LazyLLMError(f"tool_choice must be none, auto, required or an object, not {reprlib.repr(choice)}")
        if (name := _checked_name("tool_choice", choice)) not in schemas:
            raise LazyLLMError(f"tool_choice names {name!r}, which is not among the tools")
    return ToolUse({name: schemas[name]}, True, False, call_format)


def _without_hints(tool: Any) -> Any:
    """The model should not read them."""
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        return tool
    return without_hints(tool) | {"function": without_hints(tool["function"])}


def _checked_name(owner: str, tool: object) -> str:
    if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
        raise LazyLLMError(f"{owner} has the type {reprlib.repr(tool['type'])}, and only 'function' is implemented")
    function = require_fields(owner, tool, ["function"], ["type"])["function"]
    name = require_fields(f"{owner}.function", function, ["name"], ["description", "parameters", "strict"])["name"]
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII):
        raise LazyLLMError(f"{owner}.function.name takes up to 128 letters, digits and _-.:/, not {reprlib.repr(name)}")
    parameters = function.get("parameters")
    if parameters is not None and not (isinstance(parameters, Mapping) and parameters.get("type") in (None, "object")):
        raise LazyLLMError(f"{owner}.function.parameters must be the JSON schema of an object")
    if not isinstance(function.get("description"), str | None):
        raise LazyLLMError(f"{owner}.function.description must be a string")
    return name
