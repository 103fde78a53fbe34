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
from lazyllm_runtime.text.call_formats import BARE, TAGGED
from lazyllm_runtime.text.call_forms import CallForm

MAX_TOOLS, MAX_TOOLS_CHARACTERS = 128, 2**18
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    callable: dict[str, Mapping[str, Any]]
    """The schema of each one's parameters, by its name."""
    required: bool
    several: bool
    forms: tuple[CallForm, ...]
    enforced: tuple[str, ...] = ()
    """The tools whose arguments are held to their schema."""
    only_at_start: bool = False
    """Whether text before a call makes it text too."""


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


def tool_use(options: RequestOptions, forms: tuple[CallForm, ...], has_schema: bool) -> ToolUse | None:
    """None if the answer calls no tool. `forms` are the model's own, if we read them."""
    functions = [tool["function"] for tool in checked_tools(options.get("tools"))]
    schemas = {each["name"]: each.get("parameters") or _NO_PARAMETERS for each in functions}
    choice, parallel = options.get("tool_choice"), options.get("parallel_tool_calls")
    several = parallel is None or require_flag("parallel_tool_calls", parallel)
    if choice == "none" or (choice in (None, "auto") and not schemas):
        return None
    marked = tuple(form for form in forms if form.opening)
    if choice in (None, "auto"):
        if not forms:
            raise OptionError(
                "this model writes its calls of tools in a format that we do not read, so tool_choice must "
                "be 'required', 'none' or a named tool",
                "tool_choice",
            )
        if has_schema:  # A bare call could not be told from an answer in JSON.
            return ToolUse(schemas, False, several, marked if marked == forms else (*marked, TAGGED), (*schemas,), True)
        strict = tuple(each["name"] for each in functions if each.get("strict"))
        return ToolUse(schemas, False, several, forms, strict, only_at_start=marked != forms)
    with blaming("tool_choice"):
        if not schemas:
            raise LazyLLMError(f"tool_choice is {reprlib.repr(choice)}, but there are no tools")
        if choice != "required":
            if not isinstance(choice, Mapping):
                raise LazyLLMError(f"tool_choice must be none, auto, required or an object, not {reprlib.repr(choice)}")
            if (name := _checked_name("tool_choice", choice)) not in schemas:
                raise LazyLLMError(f"tool_choice names {name!r}, which is not among the tools")
            schemas, several = {name: schemas[name]}, False
    return ToolUse(schemas, True, several, (*forms, BARE) if marked == forms else forms, (*schemas,), True)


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
