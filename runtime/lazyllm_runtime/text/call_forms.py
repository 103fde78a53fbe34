"""A way of writing calls, described once for reading it and for enforcing it.

A layout is literal text, but for this: white space may be left out, brackets mark what is optional, and `$name`, `$id`
and `$arguments` stand for those.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any, Literal

from lazyllm_runtime.results import ToolCall
from lazyllm_runtime.text.json_values import GEMMA_QUOTE, gemma_at, json_at, python_at
from lazyllm_runtime.text.schema_branches import Schema, branches, type_of

LAYOUT_PIECE = re.compile(r"\$[a-z]+|[()\s]|[^$()\s]+")
BARE_CALL = r'\{\s*"(name|type|id|parameters|arguments)"'
"""How a call starts where nothing marks it."""
_PATTERNS = {"$name": r"(?P<name>[\w.:/-]++)", "$id": r"\w*", "(": "(?:", ")": ")?"}
_READERS = {"json": json_at, "python": python_at, "gemma": gemma_at}


@dataclass(frozen=True)
class Tags:
    """Arguments one by one, with strings unquoted."""

    before_key: str
    after_key: str
    closing: str
    padding: str = ""
    """On either side of a value."""

    def read(self, text: str, at: int, after: str, schema: Schema) -> tuple[dict[str, Any], int]:
        """`after` is the layout that follows the last. A value may hold the closing tag, if neither follows it."""
        ahead = f"(?={_pattern(self.before_key)}|{_pattern(after)})"
        opening = f"{_pattern(self.before_key)}(?P<key>[^<>\n]+?){_pattern(self.after_key)}"
        argument, arguments = re.compile(f"{opening}(?P<value>.*?){re.escape(self.closing)}{ahead}", re.DOTALL), {}
        while found := argument.match(text, at):
            key, value = found["key"].strip(), found["value"].removeprefix(self.padding).removesuffix(self.padding)
            arguments[key], at = _typed(value, key, schema), found.end()
        return arguments, at


@dataclass(frozen=True)
class CallForm:
    opening: str
    """The exact text that tells a call from an answer. With none, calls are read only at the answer's start."""
    call: str
    closing: str = ""
    arguments: Literal["json", "python", "gemma"] | Tags = "json"
    start: str = ""
    """Between the opening and the first call."""
    separator: str | None = None
    """If several calls may share an opening."""

    @property
    def spelling(self) -> str:
        """It holds every special token of the form."""
        tags = astuple(self.arguments) if isinstance(self.arguments, Tags) else ()
        quote = GEMMA_QUOTE if self.arguments == "gemma" else ""
        return " ".join([self.opening, self.start, self.call, self.closing, *tags, quote])

    def read(self, text: str, at: int, schemas: Mapping[str, Schema], is_last: bool) -> tuple[list[ToolCall], int]:
        """The calls that follow an opening, and where they end. Raises ValueError if they are not whole."""
        calls, at = [], _match(" " + self.start, text, at).end()
        while True:
            call, at = self._read_call(text, at, schemas)
            calls.append(call)
            with suppress(ValueError):
                return calls, _match(" " + self.closing, text, at).end()
            if is_last and "".join(self.closing.split()).startswith("".join(text[at:].split())):
                return calls, len(text)
            if self.separator is None:
                raise ValueError("not closed")
            at = _match(self.separator, text, at).end()

    def written(self, calls: Sequence[ToolCall]) -> str:
        """For a template that leaves calls to its caller. Such models take JSON or Python."""
        head, _, tail = self.call.partition("$arguments")
        write = _as_keywords if self.arguments == "python" else _as_json
        texts = [head.replace("$name", _as_json(each.name)[1:-1]) + write(each.arguments) + tail for each in calls]
        blocks = texts if self.separator is None else [self.separator.join(texts)]
        return "\n".join(self.opening + self.start + each + self.closing for each in blocks)

    def _read_call(self, text: str, at: int, schemas: Mapping[str, Schema]) -> tuple[ToolCall, int]:
        if self.call.startswith("{"):
            value, at = json_at(text, at)
            return _call_in(value), at
        head, _, tail = self.call.partition("$arguments")
        named = _match(head, text, at)
        if isinstance(self.arguments, Tags):
            arguments, at = self.arguments.read(text, named.end(), tail, schemas.get(named["name"], {}))
        else:
            arguments, at = _READERS[self.arguments](text, named.end())
        return _call_in({"name": named["name"], "arguments": arguments}), _match(tail, text, at).end()


@cache
def _pattern(layout: str) -> str:
    pieces = LAYOUT_PIECE.findall(layout)
    return "".join(r"\s*" if each.isspace() else _PATTERNS.get(each) or re.escape(each) for each in pieces)


def _match(layout: str, text: str, at: int) -> re.Match[str]:
    if found := re.compile(_pattern(layout)).match(text, at):
        return found
    raise ValueError(f"not {layout}")


def _call_in(value: object) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    name, arguments = fields.get("name", fields.get("tool_name")), fields.get("arguments", fields.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json_at(arguments, 0)[0]
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return ToolCall(name, arguments)


def _typed(text: str, key: str, parameters: Schema) -> Any:
    """The text itself, unless it spells another kind of value that the argument's schema allows."""
    allowed: list[Schema] = []
    for owner in branches(parameters, parameters):
        listed = owner.get("properties")
        is_listed = isinstance(listed, Mapping) and key in listed
        allowed += branches(owner["properties"][key] if is_listed else owner.get("additionalProperties"), parameters)
    types = {each.get("type") for each in allowed}
    if any(isinstance(each.get("enum"), list) and text in each["enum"] for each in allowed):
        return text
    with suppress(ValueError):
        value, end = python_at(text, 0)
        kinds = {type_of(value), *["number"] * (type(value) is int)}
        is_wanted = "string" not in types or (kinds - {"string"}) & types
        if is_wanted and not text[end:].strip() and not text.lstrip().startswith(("(", "'")):
            return value
    return text


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_keywords(arguments: Mapping[str, Any]) -> str:
    texts = {key: _as_json(value) if isinstance(value, str) else repr(value) for key, value in arguments.items()}
    return "(" + ", ".join(f"{key}={text}" for key, text in texts.items()) + ")"
