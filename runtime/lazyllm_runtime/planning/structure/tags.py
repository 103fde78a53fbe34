"""The elements of XML, as prompts use it: with text around it, and often with no escaping."""

import html
import re
from collections import Counter
from dataclasses import dataclass, field

from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure.element import Element, is_prose

TAG = re.compile(r"<(/?)([A-Za-z_][\w.:-]{0,40})(\s[^<>]{0,1000})?>")
_QUOTED = re.compile(r"\"([^\"]*)\"")
_DEEPEST = 32


@dataclass(frozen=True)
class Tagged:
    kind: str
    """Its name, without a number at the end."""
    span: Span
    inner: Span
    children: list["Tagged"] = field(default_factory=list)


def tagged(text: Span) -> list[Tagged]:
    """The outermost pairs of tags that stand as blocks. A tag that is never closed is text."""
    stack: list[tuple[re.Match[str], list[Tagged]]] = []
    opened: Counter[str] = Counter()
    outermost: list[Tagged] = []
    for tag in TAG.finditer(text.whole, text.start, text.stop):
        closes, name = tag[1], tag[2]
        if not closes and not tag[0].endswith("/>") and _starts_a_block(text, tag.start()) and len(stack) < _DEEPEST:
            stack.append((tag, []))
            opened[name] += 1
        elif closes and opened[name]:
            children: list[Tagged] = []
            while True:
                opening, own = stack.pop()
                children, opened[opening[2]] = own + children, opened[opening[2]] - 1
                if opening[2] == name:
                    break
            span, inner = Span(opening.start(), tag.end(), text.whole), text.between(opening.end(), tag.start())
            (stack[-1][1] if stack else outermost).append(Tagged(name.rstrip("0123456789_-"), span, inner, children))
    return outermost + [each for _, own in stack for each in own]


def tag_elements(siblings: list[Tagged]) -> list[Element]:
    texts = [[html.unescape(part.strip()) for part in TAG.split(each.inner.text)[::4]] for each in siblings]
    are_records = not is_prose([max(own, key=len) for own in texts])
    return [
        Element(each.span, each.span.text if are_records else _prose(each, own), are_records, is_marked=True)
        for each, own in zip(siblings, texts, strict=True)
    ]


def _prose(element: Tagged, texts: list[str]) -> str:
    """An attribute may hold its title."""
    attributes = _QUOTED.findall(element.span.whole, element.span.start, element.inner.start)
    return "\n".join(each for each in [*attributes, *texts] if each.strip("-.0123456789"))


def _starts_a_block(text: Span, position: int) -> bool:
    before = text.whole[max(text.start, position - 80) : position].rstrip(" \t")
    return not before or before[-1] in "\n>:"
