"""Read the text and JSON files that users write."""

import json
from pathlib import Path
from typing import Any

from lazyllm_runtime.errors import LazyLLMError

MAX_JSON_CHARACTERS = 2**20


def read_text(source: Path | int, name: str, max_characters: int) -> str:
    """Read a path or a file descriptor. A byte-order mark is dropped, and every line ends in a line feed."""
    try:
        with open(source, encoding="utf-8-sig", closefd=isinstance(source, Path)) as file:
            text = file.read(max_characters + 1)
    except UnicodeDecodeError:
        raise LazyLLMError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise LazyLLMError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if "\0" in text:  # UTF-16 with no byte-order mark can be valid UTF-8.
        raise LazyLLMError(f"{name} is not UTF-8 text: it holds NUL bytes; save it as UTF-8")
    if len(text) > max_characters:
        raise LazyLLMError(f"{name} is longer than the limit of {max_characters} characters")
    return text


def read_json(path: Path, name: str, max_characters: int = MAX_JSON_CHARACTERS) -> Any:
    return parse_json(read_text(path, name, max_characters), name)


def parse_json(text: str, name: str) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise LazyLLMError(f"{name} gives the field {key!r} twice")
            fields[key] = value
        return fields

    try:
        return json.loads(text, object_pairs_hook=refuse_repeats)
    except ValueError as error:
        raise LazyLLMError(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise LazyLLMError(f"{name} is nested too deeply") from None
