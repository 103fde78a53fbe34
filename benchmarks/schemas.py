"""Varied JSON schemas, for structured.py and the tests."""


def record(**properties: dict) -> dict:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string", "maxLength": 40}
SCHEMAS = {
    "a person": record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}, retired={"type": "boolean"}),
    "a review": record(mood={"enum": ["good", "bad", "mixed"]}, score={"type": "number", "minimum": 0, "maximum": 1}),
    "a list of colours": {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 4},
    "a booking": record(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}
    ),
    "a pet, or none": record(pet={"anyOf": [record(kind={"const": "cat"}, name=TEXT), {"type": "null"}]}),
    "a journey": record(start={"$ref": "#/$defs/place"}, end={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(city=TEXT)}},
    "a family tree": record(name=TEXT, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
    "a book": {"type": "object", "properties": {"title": TEXT, "year": {"type": "integer"}}, "required": ["title"]},
    "a point": {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "integer"}], "items": False},
    "a café's menu": record(
        plat={"enum": ["crêpe", "寿司", 'a "special"']}, price={"type": "integer", "multipleOf": 5}
    ),
}
