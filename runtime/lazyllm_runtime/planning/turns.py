"""Find the turns of a chat that was rendered before it reached us, as a string or as token ids."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from uuid import uuid4

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.text.chat import Messages

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

_ORDERS = (
    (SYSTEM, USER, ASSISTANT, USER),
    (USER, ASSISTANT, USER),
    (USER, SYSTEM, USER),
    (USER, USER),
    (USER, ASSISTANT, TOOL, ASSISTANT, USER),
    (USER, ASSISTANT, TOOL, TOOL),
)


class TurnSplitter:
    """Learns what a chat template writes before each role's text, by rendering short chats."""

    def __init__(self, render: Callable[[Messages], str]) -> None:
        self._roles: dict[str, str] = {}
        """By the text that opens a turn, without white space, which tokenizers move about."""
        self._first_roles: dict[str, str] = {}
        for roles in _ORDERS:
            with suppress(LazyLLMError):  # Many templates refuse some orders, and a model may have none.
                self._learn(render, roles)
        self._opening = _any_of(self._first_roles)
        self._between = _any_of(self._roles)
        self._closing = _any_of({os.path.commonprefix([*filter(None, self._roles)]): ""})  # noqa: RUF071 - not paths

    def message_ends(self, text: str) -> list[int]:
        """Each includes what the template writes there whatever comes next."""
        closings = ((self._closing.match(text, mark.start()), mark) for mark in self._between.finditer(text))
        return [closing.end() if closing else mark.start() for closing, mark in closings]

    def split(self, whole: Span) -> list[tuple[str, Span]]:
        """Each role with its text. Plain text is one turn of the user's."""
        text = whole.whole
        marks = list(self._between.finditer(text))
        if not marks:
            return [(USER, whole)]
        opening = self._opening.search(text, 0, marks[0].start())
        roles = [self._first_roles[_squeezed(opening[0])] if opening else SYSTEM]
        roles += [self._roles[_squeezed(mark[0])] for mark in marks]
        edges = [opening.end() if opening else 0, *(edge for mark in marks for edge in mark.span()), len(text)]
        contents = map(whole.between, edges[::2], edges[1::2])
        return [
            (TOOL if text.startswith("<tool_response>", content.start) else role, content)
            for role, content in zip(roles, contents, strict=True)
        ]

    def _learn(self, render: Callable[[Messages], str], roles: tuple[str, ...]) -> None:
        mark = uuid4().hex
        opening, *between = render([{"role": role, "content": mark} for role in roles]).split(mark)
        if len(between) == len(roles):
            self._first_roles[_squeezed(opening)] = roles[0]
            for text, role in zip(between, [*roles[1:], ASSISTANT], strict=True):
                self._roles.setdefault(_squeezed(text), role)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _any_of(marks: dict[str, str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, marks), key=len, reverse=True)
    return re.compile("|".join(r"\s{0,4}".join(map(re.escape, mark)) for mark in longest_first) or "(?!)")
