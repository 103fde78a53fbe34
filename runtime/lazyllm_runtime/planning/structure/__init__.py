"""Split a message into the elements of its own structure, and take some of them out again."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure.brackets import bracketed
from lazyllm_runtime.planning.structure.element import FEWEST_ELEMENTS, Element
from lazyllm_runtime.planning.structure.paragraphs import text_elements
from lazyllm_runtime.planning.structure.tags import Tagged, tag_elements, tagged

SHORTEST_TEXT = 1000
"""In bytes. A shorter text stays whole."""
_LONGEST_ELEMENT = 6000
_GAP = re.compile(r"\s*+(,?)\s*+")

Structure = tuple[Span, list[Element]]


def elements_of(text: Span) -> list[Element]:
    """In order, and apart from each other."""
    return _elements(text, tagged(text)) if _is_long(text) else []


def removal(dropped: Sequence[Element], text: Span) -> list[Span]:
    """What to delete from `text`: the elements, each run of them with one of the separators beside it."""
    runs: list[Element] = []
    for element in dropped:
        gap = runs and _GAP.fullmatch(text.whole, runs[-1].span.stop, element.span.start)
        if gap and bool(gap[1]) == element.is_listed:
            runs[-1] = Element(runs[-1].span.through(element.span), "", is_listed=element.is_listed)
        else:
            runs.append(element)
    return [_with_a_separator(run, text) for run in runs]


def _is_long(text: Span) -> bool:
    return len(text) >= SHORTEST_TEXT or len(text.text.encode(errors="replace")) >= SHORTEST_TEXT


def _elements(text: Span, tags: list[Tagged]) -> list[Element]:
    """Whichever of JSON and XML is outside the other gives the structure. What lies between is read as text."""
    values = [(span, own) for span, own in bracketed(text) if own or _is_long(span)]
    starts = [span.start for span, _ in values]

    def is_quoted(tag: Tagged) -> bool:
        before = bisect_right(starts, tag.span.start)
        return bool(before) and values[before - 1][0].stop > tag.span.start

    structures: list[Structure] = []
    found = [*values, *_tag_structures([tag for tag in tags if not is_quoted(tag)])]
    for span, own in sorted(found, key=lambda each: each[0]):
        if not structures or structures[-1][0].stop <= span.start:
            structures.append((span, own))
    between = (part for part in text.around(span for span, _ in structures) if _is_long(part))
    inner = [each for _, own in structures for each in own]
    fewest = FEWEST_ELEMENTS if inner else 1
    outer = [each for own in map(text_elements, between) if len(own) >= fewest for each in own]
    return sorted(inner + outer, key=lambda each: each.span)


def _tag_structures(tags: list[Tagged]) -> Iterator[Structure]:
    """Tags that repeat are elements, unless they alternate with others. The rest are looked into."""
    repeated = [kind for kind, count in Counter(tag.kind for tag in tags).items() if count >= FEWEST_ELEMENTS]
    siblings = [tag for tag in tags if [tag.kind] == repeated and not cues.names_instructions(tag.kind)]
    elements = {each.span: each for each in tag_elements(siblings)} if siblings else {}
    for tag in tags:
        if tag.span in elements and len(tag.span) <= _LONGEST_ELEMENT:
            yield tag.span, [elements[tag.span]]
        elif tag.kind == "tool_response" or not cues.names_instructions(tag.kind):
            inner = _elements(tag.inner, tag.children) if _is_long(tag.inner) else []
            yield tag.span, inner or ([elements[tag.span]] if tag.span in elements else [])
        else:
            yield tag.span, []


def _with_a_separator(run: Element, text: Span) -> Span:
    """In a list, the one with a comma. Otherwise the narrower, so that a blank line after a table stays."""
    span, before = run.span, text.whole[max(text.start, run.span.start - 200) : run.span.start][::-1]
    left, right = _GAP.match(before), _GAP.match(text.whole, span.stop, text.stop)
    assert left and right
    if run.is_listed:
        goes_left = not right[1]
    elif left[1] or right[1]:
        return span
    else:
        goes_left = right.end() == text.stop or 0 < left[0].count("\n") < right[0].count("\n")
    return (
        Span(span.start - left.end(), span.stop, span.whole) if goes_left else Span(span.start, right.end(), span.whole)
    )
