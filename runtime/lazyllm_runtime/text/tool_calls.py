"""Take the calls of tools out of an answer's text as it comes."""

import json
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from lazyllm_runtime.results import ToolCall

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"
_LLAMA_TAG = "<|python_tag|>"
_SURROGATE = re.compile("[\ud800-\udfff]")
_BEFORE_BARE_CALL = re.compile(rf"[\s;]*(?:{re.escape(_LLAMA_TAG)}\s*)?")


class ToolCallParser:
    """Hermes puts each call between tags, anywhere in the text. Llama 3's are bare JSON, at the start of it.

    What turns out not to be a call of one of `names` stays text. White space around a call is dropped.
    """

    def __init__(self, names: Collection[str], tagged: bool, several: bool) -> None:
        self._names, self._tagged, self._several = names, tagged, several
        self._held, self._calls, self._after_call, self._is_prose = "", 0, False, False

    @property
    def is_done(self) -> bool:
        return self._calls > 0 and not self._several

    def push(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """The text that is now known not to be a call, and the calls that are now whole."""
        self._held += text
        shown, calls = "", []
        while self._held and not self.is_done:
            found, length = (self._next_tagged if self._tagged else self._next_bare)(is_last)
            if not length:
                break
            if found:
                calls.append(found)
            else:
                shown += self._held[:length].lstrip() if self._after_call else self._held[:length]
            self._held, self._after_call = self._held[length:], bool(found)
            self._calls += bool(found)
        return shown, calls

    def _next_tagged(self, is_last: bool) -> tuple[ToolCall | None, int]:
        """A call or None for text, and how much of what is held that is: 0 if it is too early to say."""
        held = self._held
        start = held.find(OPENING_TAG)
        if start < 0:
            partial = next(size for size in range(len(OPENING_TAG))[::-1] if held.endswith(OPENING_TAG[:size]))
            return None, len(held if is_last else held[: len(held) - partial].rstrip())
        if before := held[:start].rstrip():
            return None, len(before)
        inside = start + len(OPENING_TAG)
        if CLOSING_TAG not in held and not is_last:
            return None, 0
        value, end = _json_at(held, inside)
        closing = re.compile(rf"\s*(?:{CLOSING_TAG}|$)" if is_last else rf"\s*{CLOSING_TAG}").match(held, end)
        if closing and (call := self._call(value)):
            return call, closing.end()
        return None, inside if closing or is_last else 0  # Else that closing tag may lie in a string.

    def _next_bare(self, is_last: bool) -> tuple[ToolCall | None, int]:
        held = self._held
        start = _BEFORE_BARE_CALL.match(held).end()  # type: ignore[union-attr]
        if not self._is_prose and _LLAMA_TAG.startswith(held[start:]):
            return None, len(held) if is_last and (held[start:] or not self._calls) else 0
        if not self._is_prose and held[start] == "{":
            value, end = _json_at(held, start)
            if call := self._call(value):
                return call, end
            if value is None and not is_last:
                return None, 0
        self._is_prose = True
        return None, len(held)

    def _call(self, value: object) -> ToolCall | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in self._names:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _json_at(arguments, 0)[0]
        return ToolCall(name, arguments) if isinstance(arguments, dict) else None


def _json_at(text: str, start: int) -> tuple[object, int]:
    """With where it ends; None if none is whole there."""
    with suppress(ValueError, RecursionError):
        value, end = _DECODER.raw_decode(text, len(text) - len(text[start:].lstrip()))
        # An escape can spell half of a surrogate pair, which no client could encode.
        return json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))), end
    return None, start


def _finite_float(text: str) -> float:
    """Python reads 1e999 as infinity, which JSON cannot spell."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _finite_int(text: str) -> int:
    return int(text) if len(text) <= sys.float_info.max_10_exp else int(_finite_float(text))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_float=_finite_float, parse_int=_finite_int, parse_constant=_refuse)
