"""Read a value that a model wrote, as JSON or in a notation that differs from it only in its tokens."""

import json
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

GEMMA_QUOTE = '<|"|>'
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
# LFM2.5's template does not escape an apostrophe, so one ends a string only where a value may end.
_PYTHON_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.|'(?!\s*(?:[,:)\]}]|$)))*+'"""
_PYTHON_TOKEN = re.compile(rf"\s*(?:(?P<text>{_PYTHON_STRING})|(?P<key>[\w.-]+)\s*=|(?P<other>[\w.+-]+|\S))", re.DOTALL)
_GEMMA_TOKEN = re.compile(
    r'\s*(?:<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s<{}\[\],:][^<{}\[\],:]*+):|(?P<other>[\w.+-]+|\S))', re.DOTALL
)
_ESCAPE = re.compile(r"""\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)|\"""", re.DOTALL)


def json_at(text: str, start: int) -> tuple[Any, int]:
    """With where it ends. Like the others, it raises ValueError if no whole value is there."""
    try:
        value, end = _DECODER.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
        # An escape can spell half of a surrogate pair, which no client could encode.
        return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))), end
    except RecursionError:
        raise ValueError("nested too deeply") from None


def python_at(text: str, start: int) -> tuple[Any, int]:
    """A literal, or the keyword arguments of a call with their brackets."""
    return _translated(text, start, _PYTHON_TOKEN, lambda quoted: f'"{_ESCAPE.sub(_json_escape, quoted[1:-1])}"')


def gemma_at(text: str, start: int) -> tuple[Any, int]:
    """Keys are bare, and strings lie unescaped between two of a special token."""
    return _translated(text, start, _GEMMA_TOKEN, json.dumps)


def _translated(text: str, at: int, token: re.Pattern[str], as_string: Callable[[str], str]) -> tuple[Any, int]:
    written: list[str] = []
    closers: list[str] = []
    while closers or not written:
        if not (found := token.match(text, at)):
            raise ValueError("cut short")
        at, other = found.end(), found["other"]
        if other is None:
            written.append(as_string(found["text"]) if found["key"] is None else f"{json.dumps(found['key'])}:")
        elif other in ("{", "[", "("):
            brackets = "{}" if other == "{" or (other == "(" and not written) else "[]"
            written.append(brackets[0])
            closers.append(brackets[1])
        elif other in ("}", "]", ")") and closers:
            written[-1] = written[-1].removesuffix(",") + closers.pop()
        else:
            written.append(PYTHON_WORDS.get(other, other))
    value, end = json_at(whole := " ".join(written), 0)
    if end < len(whole):  # 2024-01-01 starts as a number does.
        raise ValueError("not a value")
    return value, at


def _json_escape(found: re.Match[str]) -> str:
    escaped = found[1] or '"'
    if len(escaped) == 3:
        return f"\\u00{escaped[1:]}"
    if len(escaped) == 5 or escaped in '"\\/bfnrt':
        return f"\\{escaped}"
    return "'" if escaped == "'" else f"\\\\{escaped}"


def _finite_float(text: str) -> float:
    """Python reads 1e999 as infinity, which JSON cannot spell."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _finite_int(text: str) -> int:
    return int(text) if len(text) <= sys.float_info.max_10_exp else int(_finite_float(text))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Models write line feeds in strings as they are.
_DECODER = json.JSONDecoder(parse_float=_finite_float, parse_int=_finite_int, parse_constant=_refuse, strict=False)
