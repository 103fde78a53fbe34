"""Rewrite a JSON schema in terms that llguidance takes. What fits the result also fits the original."""

import math
from collections.abc import Mapping
from typing import Any

from lazyllm_runtime.errors import LazyLLMError

_LARGEST_BOUND = 10**18
"""llguidance cannot write a range that goes further."""
_EXACT, _LONGEST = 2**53, 2**31 - 1
_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_PATTERNS = {f"uuid{version}": _UUID.format(version) for version in range(1, 9)}
"""For pydantic's formats, since it checks a UUID's version."""

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "allOf", "anyOf", "oneOf"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_NAME_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_NOTES = "title", "description", "default", "examples", "$comment"
_ASK_NOTHING: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    **{name: [True, {}] for name in ("unevaluatedProperties", "unevaluatedItems")},
    **{name: [{}] for name in ("dependencies", "dependentRequired", "dependentSchemas")},
}
_CONSTRAIN = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    **dict.fromkeys(
        ("integer", "number"), ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
    ),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
        *("contains", "uniqueItems", "minItems", "maxItems"),
    ),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties"),
        *("propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_CONSTRAIN_ANY = "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"


def constraints(schema: Mapping[str, Any]) -> set[str]:
    """The keywords that ask more of a value than to be of the schema's one type, or of any if it has none."""
    kinds = [schema["type"]] if schema.get("type") else _CONSTRAIN
    return schema.keys() & {*_CONSTRAIN_ANY, *(keyword for kind in kinds for keyword in _CONSTRAIN.get(kind, ()))}


def enforceable(schema: Any) -> Any:
    """Whatever is invalid or cannot be enforced stays, for llguidance to name."""
    if isinstance(schema, list):
        return [enforceable(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    found = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            value = enforceable(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
            value = {name: enforceable(each) for name, each in value.items()}
        elif keyword in ("const", "enum"):
            _require_exact(value)
        if keyword in _ASK_NOTHING and _without_notes(value) in _ASK_NOTHING[keyword]:
            continue
        found[keyword] = _within_reach(keyword, value)
    if isinstance(form := found.get("format"), str) and form not in _FORMATS:
        del found["format"]  # The standard makes it a note.
        if form in _PATTERNS:
            found.setdefault("pattern", _PATTERNS[form])
    return found


def _without_notes(schema: Any) -> Any:
    return {name: schema[name] for name in schema if name not in _NOTES} if isinstance(schema, dict) else schema


def _within_reach(keyword: str, value: Any) -> Any:
    """A bound only ever moves inwards."""
    if type(value) not in (int, float):
        return value
    if keyword in ("maximum", "exclusiveMaximum"):
        return _rounded_down(min(value, _LARGEST_BOUND), keyword != "maximum")
    if keyword in ("minimum", "exclusiveMinimum"):
        return -_rounded_down(min(-value, _LARGEST_BOUND), keyword != "minimum")
    return min(value, _LONGEST) if keyword in ("maxLength", "maxItems", "maxProperties") else value


def _rounded_down(bound: float, is_exclusive: bool) -> float:
    """llguidance reads numbers as doubles, and the nearest may lie outside the range."""
    if bound <= -_LARGEST_BOUND or float(bound) == -_LARGEST_BOUND:
        raise LazyLLMError("the schema allows only numbers near or beyond 10^18, which cannot be enforced")
    is_outside = abs(bound) > _EXACT and (is_exclusive or float(bound) > bound)
    return int(math.nextafter(bound, -math.inf)) if is_outside else bound


def _require_exact(value: Any) -> None:
    """llguidance writes a whole number by way of a double and an int64."""
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _require_exact(each)
    elif isinstance(value, int | float) and abs(value) > _EXACT and value != _as_written(value):
        raise LazyLLMError(f"the schema's constant {str(value)[:40]} is too large to enforce exactly; make it a string")


def _as_written(number: float) -> int:
    """0 for one that is out of range."""
    return min(int(float(number)), 2**63 - 1) if abs(number) <= 2**63 else 0
