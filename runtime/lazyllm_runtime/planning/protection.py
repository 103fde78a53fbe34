"""Which passages stay whatever their score: instructions, rules, and what the caller has marked."""

import re
from collections.abc import Sequence

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.sources import Message, Source
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure.element import Element
from lazyllm_runtime.planning.turns import SYSTEM, TOOL

_INSTRUCTION = "it gives instructions"
_RULE = "it may be a rule of the system message"
_MOST_RULES = 0.2
"""If more of a system message's passages than this state rules, the rest are their background."""
_LONGEST_ANNOUNCEMENT = 300
_OF_A_TOOL = re.compile(r'"(?:parameters|arguments|input_schema)"\s*:\s*\{')


def protections(source: Source, message: Message, elements: Sequence[Element], query: str | None) -> list[str]:
    """For each element, why it stays, or nothing."""
    if not message.is_prunable:
        return ["its message is not to be pruned"] * len(elements)
    found = [_own_protection(source, message, each, query) for each in elements]
    for index in (0, -1) if message.role != TOOL else ():
        found[index] = found[index] or _not_one_of_them(elements[index], elements)
    if message.role != SYSTEM:
        return found
    start = _start_of_material(message.content, elements)
    are_rules = [
        reason == _INSTRUCTION or _may_be_a_rule(each, is_announced=each.span.start >= start)
        for each, reason in zip(elements, found, strict=True)
    ]
    for is_material in False, True:
        own = [index for index, each in enumerate(elements) if (each.span.start >= start) == is_material]
        are_all_rules = sum(are_rules[index] for index in own) > _MOST_RULES * len(own)
        for index in own:
            found[index] = found[index] or (_RULE if are_all_rules or are_rules[index] else "")
    return found


def _own_protection(source: Source, message: Message, element: Element, query: str | None) -> str:
    text = element.span.text
    if not source.may_drop(element.span) or (message.role != TOOL and _OF_A_TOOL.search(text)):
        return "it holds a special token, or a tool's definition or call"
    if query and query in text and 2 * len(query) > len(text):
        return "it is the question"
    return _INSTRUCTION if message.role != TOOL and cues.instructs(Span.of(element.text)) else ""


def _not_one_of_them(element: Element, elements: Sequence[Element]) -> str:
    """Nothing but its wording tells the writer's own paragraph from the first or the last of the plain passages."""
    if element.is_marked or element.is_record or not cues.is_the_writers_own(element.text):
        return ""
    alike = sum(cues.is_the_writers_own(each.text) for each in elements)
    return "it reads as the writer's own words, unlike the others" if 3 * alike <= len(elements) else ""


def _may_be_a_rule(element: Element, is_announced: bool) -> bool:
    """A help page says "you must" too, so a document has to speak of the model's own task to count."""
    text = Span.of(element.text)
    if is_announced or element.is_marked:
        return cues.instructs(text, least_share=1 / 6)
    return any(map(cues.orders, text.sentences())) if element.is_record else cues.may_state_a_rule(text)


def _start_of_material(content: Span, elements: Sequence[Element]) -> int:
    """Where the message says that documents follow, as in "Use this context". If it never does, its end."""
    frames = content.around(each.span for each in elements)
    for frame, element in zip(frames, elements, strict=False):
        opening = element.span.lines()[0]
        sentences = frame.sentences()
        if opening != element.span and len(opening) < 40:
            sentences.append(opening)
        if any(map(_announces, sentences)):
            return element.span.start
    return content.stop


def _announces(sentence: Span) -> bool:
    is_a_label = len(sentence) < 40 and not sentence.text.endswith(".")
    points = is_a_label or sentence.text.endswith(":") or cues.points_to_material(sentence.text)
    return len(sentence) < _LONGEST_ANNOUNCEMENT and points and cues.names_material(sentence.text)
