"""The elements of JSON, of JSON lines, and of Python's lists as `str` prints them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure.element import FEWEST_ELEMENTS, Element, is_prose

_START = re.compile(r"""(?<![\w\])])(?:\[\s*+(?:["'{\[]|\w++\()|\{\s*+["'])""")
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_TOKEN = re.compile(rf"{_STRING}|[][{{}}(),]|\n[^\S\n]*+\n(?=\w)", re.DOTALL)
_VALUE = re.compile(rf"({_STRING})(\s*+:)?|[-+.\w]++(=?)", re.DOTALL)
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++')
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_DEEPEST = 32


@dataclass
class _Container:
    bracket: str
    start: int
    stop: int = 0
    commas: list[int] = field(default_factory=list)
    children: list["_Container"] = field(default_factory=list)

    def items(self, text: Span) -> list[Span]:
        commas = (Span(at, at + 1, text.whole) for at in self.commas)
        return [each for each in Span(self.start + 1, self.stop - 1, text.whole).around(commas) if each]


def bracketed(text: Span) -> list[tuple[Span, list[Element]]]:
    """Each value, or run of JSON lines, with its elements."""
    runs: list[list[_Container]] = []
    for value in _values(text):
        if runs and not text.between(runs[-1][-1].stop, value.start):
            runs[-1].append(value)
        else:
            runs.append([value])
    found = []
    for run in runs:
        spans = [Span(value.start, value.stop, text.whole) for value in run]
        if len(run) >= FEWEST_ELEMENTS:
            elements = _elements(spans, is_listed=False)
        else:
            elements = [each for value in run for each in _inner_elements(value, text)]
        found.append((spans[0].through(spans[-1]), elements))
    return found


def string_values(text: str) -> list[str]:
    """Of JSON, without its keys."""
    return _strings(Span.of(text))


def _values(text: Span) -> Iterator[_Container]:
    """A failed attempt is not read again, which keeps the time linear."""
    position = text.start
    while start := _START.search(text.whole, position, text.stop):
        stack: list[_Container] = []
        position = text.stop
        for token in _TOKEN.finditer(text.whole, start.start(), text.stop):
            mark, position = text.whole[token.start()], token.end()
            if mark in _CLOSING and len(stack) < _DEEPEST:
                stack.append(_Container(mark, token.start()))
            elif mark == ",":
                stack[-1].commas.append(token.start())
            elif mark == _CLOSING[stack[-1].bracket]:
                closed = stack.pop()
                closed.stop = position
                if not stack:
                    yield closed
                    break
                stack[-1].children.append(closed)
            elif mark not in "\"'":
                break
        if stack and max(len(each.commas) for each in stack) >= FEWEST_ELEMENTS:
            yield _Container("", stack[0].start, position)  # It was cut short, and has no items to choose among.


def _inner_elements(value: _Container, text: Span) -> list[Element]:
    lists = list(_lists(value, text))
    # Lists of one length may belong together by position, as ids and their documents do.
    lengths = Counter(map(len, lists))
    return [each for items in lists if lengths[len(items)] == 1 for each in _elements(items, is_listed=True)]


def _lists(value: _Container, text: Span) -> Iterator[list[Span]]:
    """The outermost arrays of many items. An object counts as one if its members are all alike."""
    items = value.items(text)
    is_even = len(items) >= FEWEST_ELEMENTS and 3 * max(map(len, items)) < 2 * (value.stop - value.start)
    if is_even and (value.bracket == "[" or (value.bracket == "{" and _are_alike(items))):
        yield items
        return
    for child in value.children:
        key = text.whole[max(value.start, child.start - 40) : child.start].replace("'", '"').split('"')[-2:-1]
        if not any(map(cues.names_instructions, key)):
            yield from _lists(child, text)


def _are_alike(members: list[Span]) -> bool:
    """As in a map from ids to documents, and unlike the fields of one thing."""
    return len({each.whole[each.stop - 1] for each in members}) == 1 and 8 * min(map(len, members)) > max(
        map(len, members)
    )


def _elements(items: list[Span], is_listed: bool) -> list[Element]:
    strings = [_strings(item) for item in items]
    are_records = not is_prose([max(own, key=len, default="") for own in strings])
    return [
        Element(item, _unescaped(item.text) if are_records else _prose(own), are_records, True, is_listed)
        for item, own in zip(items, strings, strict=True)
    ]


def _strings(item: Span) -> list[str]:
    """Its values, without their keys."""
    found = _VALUE.finditer(item.whole, item.start, item.stop)
    return [_unescaped(each[1][1:-1]) if each[1] else each[0] for each in found if not (each[2] or each[3])]


def _prose(strings: list[str]) -> str:
    """An index or a retriever's score says nothing of the subject."""
    return "\n".join(each for each in strings if each.strip("-+.0123456789"))


def _unescaped(text: str) -> str:
    plain = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text).replace("\\'", "'")
    return plain.encode(errors="replace").decode()  # An escape may spell half of a surrogate pair.
