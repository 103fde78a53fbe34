"""Read the text and JSON files that users write."""

import json
import os
import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from lazyllm_runtime.errors import LazyLLMError

MAX_JSON_CHARACTERS = 2**20
MAX_LINE_CHARACTERS = 2**24
MAX_NESTING = 100
MAX_JSON_PARTS = 2**22
"""Parsed, each can take a hundred bytes."""
_JSON_PART = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)


def read_text(source: Path | int, name: str, max_characters: int) -> str:
    """Read a path or a file descriptor. A byte-order mark is dropped, and every line ends in a line feed."""
    try:
        with open(source, encoding="utf-8-sig", closefd=isinstance(source, Path)) as file:
            text, size = file.read(max_characters + 1), os.fstat(file.fileno()).st_size
    except UnicodeDecodeError:
        raise LazyLLMError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise LazyLLMError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if "\0" in text:  # UTF-16 with no byte-order mark can be valid UTF-8.
        raise LazyLLMError(f"{name} is not UTF-8 text: it holds NUL bytes; save it as UTF-8")
    if len(text) > max_characters:
        known_size = f"has {size} bytes, and " if size else ""  # A pipe has none.
        raise LazyLLMError(f"{name} {known_size}is longer than the limit of {max_characters} characters")
    return text


def read_json(path: Path, name: str, max_characters: int = MAX_JSON_CHARACTERS) -> Any:
    return parse_json(read_text(path, name, max_characters), name)


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value, with its file and line. Blank lines are skipped."""
    try:
        # Bad bytes become surrogates, so that their line can be named.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number in count(1):
                line, where = file.readline(MAX_LINE_CHARACTERS + 1), f"{path}, line {number}"
                if not line:
                    return
                if re.search("[\0\udc80-\udcff]", line):
                    raise LazyLLMError(f"{where} is not UTF-8 text; save the file as UTF-8")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise LazyLLMError(f"{where} is longer than the limit of {MAX_LINE_CHARACTERS} characters")
                if line.strip():
                    yield where, parse_json(line.strip(), where, is_line=True)
    except OSError as error:
        raise LazyLLMError(f"cannot read {path}: {error.strerror}") from None


def parse_json(text: str, name: str, is_line: bool = False) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise LazyLLMError(f"{name} gives the field {key!r} twice")
            fields[key] = value
        return fields

    if len(text) > MAX_JSON_PARTS and next(islice(_JSON_PART.finditer(text), MAX_JSON_PARTS, None), None):
        raise LazyLLMError(f"{name} is over the limit of {MAX_JSON_PARTS} strings, commas and opening brackets")
    try:
        content = json.loads(text, object_pairs_hook=refuse_repeats)
        _check_nesting(content)
        return content
    except json.JSONDecodeError as error:
        place = (
            f"column {error.colno}; JSONL has one whole object a line"
            if is_line
            else f"line {error.lineno}, column {error.colno}"
        )
        raise LazyLLMError(f"{name} is not valid JSON: {error.msg.removesuffix(' at')} at {place}") from None
    except ValueError as error:
        raise LazyLLMError(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise LazyLLMError(f"{name} is nested too deeply; the limit is {MAX_NESTING} levels") from None


def _check_nesting(content: Any) -> None:
    level = [content]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise RecursionError
