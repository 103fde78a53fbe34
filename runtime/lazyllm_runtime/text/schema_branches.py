"""What kinds of value a JSON schema allows. Where strings have no quotes, only that tells "12" from 12."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_SCHEMAS = 1000


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def branches(schema: object, root: Schema) -> list[Schema]:
    """Schemas of which a value must fit one. Each has one `type`, or none if it may be of any.

    What cannot be followed, such as an `allOf` of several, stays in its branch.
    """
    waiting, found = [schema], list[Schema]()
    for _ in range(_MOST_SCHEMAS):  # References may go round.
        if not waiting:
            break
        each = waiting.pop()
        if not isinstance(each, Mapping):
            found += [{}] * (each is not False)
        elif (choices := _choices(each, root)) is not None:
            waiting += reversed(choices)
        else:
            found += _by_type(each)
    return found


def _choices(schema: Schema, root: Schema) -> list[Schema] | None:
    for keyword in "$ref", "allOf", "anyOf", "oneOf":
        given: Any = [_referred(schema.get(keyword), root)] if keyword == "$ref" else schema.get(keyword)
        is_choice = isinstance(given, list) and (keyword != "allOf" or len(given) == 1)
        if is_choice and all(isinstance(each, Mapping) for each in given):
            return [_merged(each, {name: schema[name] for name in schema if name != keyword}) for each in given]
    return None


def _merged(first: Schema, second: Schema) -> Schema:
    """Where they disagree, the result keeps both in an `allOf`."""
    notes = "title", "description", "default", "examples"
    agree = all(first[name] == second[name] for name in first.keys() & second.keys() if name not in notes)
    return {**second, **first} | ({} if agree else {"allOf": [first, second]})


def _referred(reference: object, root: Schema) -> object:
    found: object = root if isinstance(reference, str) and reference.partition("/")[0] == "#" else None
    for step in str(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def _by_type(schema: Schema) -> Iterator[Schema]:
    given = schema.get("type")
    types: list[Any] = [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        yield from ({**schema, "type": each} for each in types or [None])
        return
    for kind in dict.fromkeys(map(type_of, values)):
        if not types or kind in types or (kind == "integer" and "number" in types):
            rest = {name: schema[name] for name in schema if name != "const"}
            yield rest | {"type": kind, "enum": [each for each in values if type_of(each) == kind]}
