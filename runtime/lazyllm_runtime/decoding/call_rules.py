"""The grammar of calls in a model's own form, held to each tool's schema.

llguidance enforces only JSON. In the other notations we write the rules for strings, and for the objects and arrays
that hold them. Those allow only values that fit the schema, though not all of them.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from lazyllm_runtime.decoding.lark import ANY_TEXT, Lark, either, quoted, within_depth
from lazyllm_runtime.decoding.schemas import constraints, enforceable
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.text.call_forms import LAYOUT_PIECE, CallForm, Tags
from lazyllm_runtime.text.json_values import GEMMA_QUOTE, PYTHON_WORDS
from lazyllm_runtime.text.schema_branches import Schema, branches

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HEX = "[0-9a-f]{1,4}"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|([0-9]+D)?T[0-9]+(H([0-9]+M)?|M([0-9]+S)?|S))",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "uri": r"[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+(#[a-zA-Z0-9._~/-]*)?",
}
_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_LOOKS_LIKE = {"integer": _NUMBER, "number": _NUMBER, "object": r"\{(?s:.*)", "array": r"\[(?s:.*)"}
_WRITTEN = {
    "string": {"enum", "pattern", "format", "minLength", "maxLength"},
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
}
"""The keywords that our own rules enforce."""
_KEY = "/[a-zA-Z_][a-zA-Z0-9_.-]{0,63}/"
_ALL_TYPES = "string", "number", "boolean", "null", "array", "object"


def calls_rule(lark: Lark, form: CallForm, schemas: Mapping[str, Schema], several: bool) -> str:
    """All that follows the form's opening."""
    calls = []
    for name, parameters in schemas.items():
        with within_depth():
            arguments = _Arguments(lark, {"type": "object", **parameters}).rule(form)
        calls.append(_layout(lark, form.call.replace("$name", name), arguments))
    call = lark.rule(" | ".join(calls))
    more = f"({_layout(lark, form.separator)} {call})*" if several and form.separator is not None else ""
    return lark.rule(f"{_layout(lark, form.start)} {call} {more} {_layout(lark, form.closing)}")


def _layout(lark: Lark, layout: str, arguments: str = "") -> str:
    others = {"$arguments": arguments, "$id": "/[a-zA-Z0-9]{1,9}/", "(": "(", ")": ")?"}
    pieces = LAYOUT_PIECE.findall(layout)
    return " ".join(f"{quoted(each)}?" if each.isspace() else others.get(each) or lark.literal(each) for each in pieces)


class _Arguments:
    def __init__(self, lark: Lark, parameters: Schema) -> None:
        self._lark, self._root = lark, parameters
        self._gemma_rules: dict[str, str] = {}

    def rule(self, form: CallForm) -> str:
        lark, notation = self._lark, form.arguments
        if notation == "json":
            return lark.json(self._root)
        objects = [each for each in self._branches(self._root) if each.get("type") == "object"]
        if notation == "gemma":
            return either([self._gemma_branch(each) for each in objects])
        choices = []
        for owner in objects:
            if isinstance(notation, Tags):
                before, after = _layout(lark, notation.before_key), _layout(lark, notation.after_key)
                members = [
                    (f"{before} {key} {after} {self._tagged(each, notation)}", times)
                    for key, each, times in _members(owner)
                ]
                choices.append(self._in_order(members, "") or '""')
            else:
                members = [(f'{key} "=" {self._python(each)}', times) for key, each, times in _members(owner)]
                choices.append(f'"(" {self._in_order(members, _layout(lark, ", "))} ")"')
        return either(choices)

    def _branches(self, schema: object) -> list[Schema]:
        found = [enforceable(each) for each in branches(schema, self._root)]
        if not found:
            raise LazyLLMError("the schema allows no value for an argument")
        return found

    def _in_order(self, members: list[tuple[str, str]], separator: str) -> str:
        """Each comes once, or as its `?` or `*` says."""
        whole = rest = ""
        for member, times in reversed(members):
            member = self._lark.rule(member)
            later = f"({separator} {member}){times} {rest}"
            first = f"{member} {later if times == '*' else rest}"
            whole = self._lark.rule(first if not times else f"{first} | {whole}" if whole else f"({first})?")
            rest = self._lark.rule(later)
        return whole

    def _json(self, schema: Schema) -> str:
        """A part of the parameters, whose references still lead into the whole."""
        plain = {name: value for name, value in schema.items() if (name, value) != ("type", None)}
        if '"$ref"' not in json.dumps(plain):
            return self._lark.json(plain)
        moved = json.dumps({"$defs": {"root": self._root}, "allOf": [plain]})
        return self._lark.json(json.loads(re.sub(r'(?<!\\)"\$ref": "#', '"$ref": "#/$defs/root', moved)))

    def _tagged(self, schema: object, tags: Tags) -> str:
        """An unquoted string may not look like a value of another type that its schema would refuse."""
        lark, allowed, closing = self._lark, self._branches(schema), tags.padding + tags.closing
        if any(each.get("type") is None and not constraints(each) for each in allowed):
            allowed = [{"type": "string"}]
        texts = [_string(each, tags.closing) for each in allowed if each.get("type") == "string"]
        others = [each for each in allowed if each.get("type") != "string"]
        for each in others:
            if constraints(each) and each.get("type") in _LOOKS_LIKE:
                texts = [f"({text} & ~/\\s*{_LOOKS_LIKE[each['type']]}\\s*/)" for text in texts]
        texts += _python_words(others)
        choices = [f"{self._json(each)} {lark.literal(closing)}" for each in others]
        choices += [lark.closed(either(texts), closing)] if texts else []
        return f"{lark.literal(tags.padding)} {either(choices)}"

    def _python(self, schema: object) -> str:
        allowed = self._branches(schema)
        single = [_string(each, "'") for each in allowed if each.get("type") == "string"]
        choices = [self._lark.terminal(f'"\'" ({each} & /[^\\\\]*/) "\'"') for each in single]
        return either([*choices, *_python_words(allowed), *map(self._json, allowed)])

    def _gemma(self, schema: object) -> str:
        """Named before it is written, since a schema may hold itself."""
        if (key := json.dumps(schema)) not in self._gemma_rules:
            self._gemma_rules[key] = self._lark.new_name()
            self._lark.define(self._gemma_rules[key], either([*map(self._gemma_branch, self._branches(schema))]))
        return self._gemma_rules[key]

    def _gemma_branch(self, schema: Schema) -> str:
        lark, kind = self._lark, schema.get("type")
        if kind is None:
            return either([self._gemma_branch({**schema, "type": each}) for each in _ALL_TYPES])
        if kind == "string":
            return f"{lark.literal(GEMMA_QUOTE)} {lark.closed(_string(schema, GEMMA_QUOTE), GEMMA_QUOTE)}"
        if kind == "object":  # Its template sorts the keys.
            listed = sorted(_members(schema), key=lambda member: member[0].lower())
            members = [(f'{key} ":" {self._gemma(each)}', times) for key, each, times in listed]
            return f'"{{" {self._in_order(members, quoted(","))} "}}"'
        return f'"[" {self._gemma_items(schema)} "]"' if kind == "array" else self._json(schema)

    def _gemma_items(self, schema: Schema) -> str:
        """A tuple comes whole, and nothing follows it."""
        _require_written(schema)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if first := schema.get("prefixItems"):
            if not least <= len(first) <= (len(first) if most is None else most):
                raise LazyLLMError("the schema has 'prefixItems' of another length than it allows")
            return ' "," '.join(map(self._gemma, first))
        if most == 0 or schema.get("items") is False:
            return ""
        item = self._gemma(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){_repeated(max(0, least - 1), most and most - 1)}'
        return f"({item} {more})" + "?" * (not least)


def _members(schema: Schema) -> list[tuple[str, Any, str]]:
    """Each one's key, schema, and how often it comes. Keys that are not listed come only if none is."""
    _require_written(schema)
    others, required = schema.get("additionalProperties", True), schema.get("required", [])
    listed = dict(schema.get("properties", {}))
    listed |= {key: others for key in required if key not in listed}
    for key in (key for key in listed if not re.fullmatch(r"[\w.-]+", key)):
        raise LazyLLMError(f"this model's form of call cannot hold the key {key[:80]!r}")
    members = [(quoted(key), each, "" if key in required else "?") for key, each in listed.items()]
    return members or ([] if others is False else [(_KEY, others, "*")])


def _string(schema: Schema, closing: str) -> str:
    """A terminal's expression for its text, which never holds `closing`."""
    _require_written(schema)
    parts = [ANY_TEXT, f"~({ANY_TEXT} {quoted(closing)} {ANY_TEXT})"]
    if "enum" in schema:
        parts.append(either([quoted(each) for each in schema["enum"]]))
    if schema.keys() & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.){_repeated(schema.get('minLength', 0), schema.get('maxLength'))}/")
    if "format" in schema:
        parts.append(_regex(_FORMATS[schema["format"]]))
    if (pattern := schema.get("pattern")) is not None:
        inner = re.sub(r"(?<!\\)\$$", "", pattern.removeprefix("^"))
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "(?s:.*)" if pattern.endswith(inner) else ""
        parts.append(_regex(f"{before}(?:{inner}){after}"))
    return "(" + " & ".join(parts) + ")"


def _python_words(allowed: list[Schema]) -> list[str]:
    """Several templates write True, False and None, and so their models do."""
    words: list[str] = []
    for word, spelling in PYTHON_WORDS.items():
        value, kind = json.loads(spelling), "null" if word == "None" else "boolean"
        if any(each.get("type") == kind and value in each.get("enum", [value]) for each in allowed):
            words += quoted(word), quoted(spelling)
    return words


def _require_written(schema: Schema) -> None:
    for keyword in sorted(constraints(schema) - _WRITTEN[schema["type"]]):
        raise LazyLLMError(f"the schema has {keyword!r}, which cannot be enforced in this model's form of call")


def _repeated(least: int, most: int | None) -> str:
    return f"{{{int(least)},{'' if most is None else int(most)}}}"


def _regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|/|\n", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
    return f"/{escaped}/"
