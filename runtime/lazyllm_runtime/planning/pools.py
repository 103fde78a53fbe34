"""Gather a prompt's passages into pools, each with the question that it is judged by.

A tool's result is judged by what came before it, so the next turn keeps the same text and the prefix cache holds.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.protection import protections
from lazyllm_runtime.planning.questions import Question, given_question, question_in
from lazyllm_runtime.planning.sources import Message, Source
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure import elements_of
from lazyllm_runtime.planning.structure.element import FEWEST_ELEMENTS, Element
from lazyllm_runtime.planning.turns import ASSISTANT, SYSTEM, TOOL, USER

_LONGEST_OPEN_LINE = 200
_SHORTEST_LONE_PASSAGE = 280
_LONGEST_BACKGROUND = 2000
_REPEATS = 3
"""Something that comes this often is a pattern."""
_LABEL = re.compile(r"^[^\S\n]*+([^:\n]{1,40}):", re.MULTILINE)


@dataclass(frozen=True)
class Candidate:
    message: int
    element: Element
    protection: str = ""
    """Why it stays whatever its score, if it does."""


@dataclass(frozen=True)
class Pool:
    candidates: list[Candidate]
    question: Question | None
    decided_at: int
    """The last message that its first decision depends on."""
    later: Question | None = None
    """The newest question, if it came after that. It may bring passages back."""
    is_result: bool = False
    is_newest: bool = False
    """Whether no pool lies after it."""
    background: str = ""
    """A short system message, which may hold the answer itself."""
    doubt: str = ""
    """Why all of it stays, if that is clear without scores."""

    @property
    def are_records(self) -> bool:
        return self.candidates[0].element.is_record


def read_pools(source: Source, query: str | None, check_cancelled: Callable[[], None]) -> list[Pool]:
    messages = source.messages
    elements = []
    for message in messages:
        check_cancelled()
        elements.append(_elements(message))
    is_plain = not source.is_chat and messages[0].content == Span.of(messages[0].content.whole)
    asked = _Questions(messages, elements, is_plain)
    last_user = max((index for index, each in enumerate(messages) if each.role == USER), default=-1)
    _add_lone_passages(messages[: max(0, last_user)], elements)
    newest = given_question(query) if query else asked.by(last_user)
    pools, current, user = list[Pool](), list[Candidate](), -1
    for index, (message, own) in enumerate(zip(messages, elements, strict=True)):
        user = index if message.role == USER else user
        if not own:
            continue
        candidates = list(map(Candidate, [index] * len(own), own, protections(source, message, own, query)))
        has_had_its_answer = message.role == USER and index < last_user and len(elements[last_user]) > 1 < len(own)
        if message.role == TOOL or has_had_its_answer:
            question = newest if user == last_user else asked.by(user)
            if message.role == TOOL:
                question = (question or Question("")).with_arguments(message.arguments)
            later = newest if user < last_user else None
            pools += _by_kind(Pool(candidates, question, index, later, is_result=message.role == TOOL))
        elif index <= last_user or last_user < 0 or message.role == SYSTEM:
            current += candidates
    if current:
        question = newest or (_open_line(messages[0]) if is_plain and current[0].element.is_record else None)
        opening = messages[0].content
        is_background = messages[0].role == SYSTEM and not elements[0] and len(opening) < _LONGEST_BACKGROUND
        is_background = is_background and question is not asked.in_system
        decided_at = max(last_user, current[-1].message)
        pools += _by_kind(Pool(current, question, decided_at, background=opening.text if is_background else ""))
    newest_at = max((pool.decided_at for pool in pools), default=0)
    return [
        replace(pool, doubt=_doubt(pool, asked, bool(query)), is_newest=pool.decided_at == newest_at) for pool in pools
    ]


class _Questions:
    def __init__(self, messages: Sequence[Message], elements: Sequence[list[Element]], is_plain: bool) -> None:
        self.messages, self._elements, self._is_plain = messages, elements, is_plain
        self._found: dict[int, Question | None] = {}
        self._previous_user, previous = dict[int, int](), -1
        for index, message in enumerate(messages):
            if message.role == USER:
                self._previous_user[index], previous = previous, index
        self._systems = [index for index, each in enumerate(messages) if each.role == SYSTEM][:_REPEATS]
        self.in_system = next(filter(None, map(self._own, self._systems)), None)

    @cached_property
    def system_wants_the_whole(self) -> bool:
        orders = (each.text for index in self._systems for part in self.frame(index) for each in part.sentences())
        return any(map(cues.orders_work_on_the_whole, orders))

    def by(self, user: int) -> Question | None:
        """The user may have asked before sending the passages."""
        if user < 0:
            return self.in_system
        previous = self._previous_user[user]
        own, earlier = self._own(user), self._own(previous) if previous >= 0 else None
        if own:
            return replace(own, earlier=earlier.text if earlier else "")
        return earlier if earlier and not self._elements[previous] else self.in_system

    def frame(self, index: int) -> list[Span]:
        parts = self.messages[index].content.around(each.span for each in self._elements[index])
        return list(dict.fromkeys([parts[0], parts[-1]]))

    def _own(self, index: int) -> Question | None:
        if index not in self._found:
            any_wording = self.messages[index].role == USER and not self._is_plain
            self._found[index] = question_in(self.messages[index].content, self._elements[index], any_wording)
        return self._found[index]


def _elements(message: Message) -> list[Element]:
    found = elements_of(message.content)
    # A reply of a few paragraphs is part of the conversation.
    is_talk = message.role == ASSISTANT and sum(each.is_marked for each in found) < FEWEST_ELEMENTS
    return [] if is_talk or len(found) < 2 else found


def _add_lone_passages(earlier: Sequence[Message], elements: list[list[Element]]) -> None:
    """Some clients send each document as a message of its own."""
    lone = [
        index
        for index, (message, own) in enumerate(zip(earlier, elements, strict=False))
        if message.role in (USER, SYSTEM) and not own and len(message.content) >= _SHORTEST_LONE_PASSAGE
        if not any(cues.asks(each) or each.text.startswith(("I ", "My ", "I'")) for each in message.content.sentences())
    ]
    for index in lone if len(lone) > FEWEST_ELEMENTS else ():
        elements[index] = [Element(earlier[index].content, earlier[index].content.text)]


def _by_kind(pool: Pool) -> Iterator[Pool]:
    for are_records in False, True:
        if own := [each for each in pool.candidates if each.element.is_record == are_records]:
            yield replace(pool, candidates=own)


def _open_line(message: Message) -> Question | None:
    """The line that a plain prompt leaves for the model to finish."""
    line = message.content.text.rpartition("\n")[2]
    return Question(line) if len(line) < _LONGEST_OPEN_LINE else None


def _doubt(pool: Pool, asked: _Questions, is_given: bool) -> str:
    if len(pool.candidates) < FEWEST_ELEMENTS:
        return "there are too few passages to choose among"
    if not pool.is_result and _continues_a_pattern(pool, asked):
        return "the prompt continues a pattern, so every example counts"
    wishes = [sentence for each in (pool.question, pool.later) if each for sentence in each.request]
    if any(map(cues.needs_whole_text, wishes)):
        return "the task needs the whole text"
    if not pool.question or not pool.question.text:
        return "no question was found, or it is too long to match"
    if not is_given and not pool.is_result and asked.system_wants_the_whole:
        return "the system message sets a task on the whole text"
    return ""


def _continues_a_pattern(pool: Pool, asked: _Questions) -> bool:
    """Whether the prompt's last lines are labelled as many before them are, or its passages end in a few labels."""
    texts = [each.element.span.text for each in pool.candidates]
    labels = Counter(label for text in texts for label in _LABEL.findall(text))
    ending = asked.frame(pool.decided_at)[-1].lines()[-2:]
    if any(labels[label] >= max(_REPEATS, len(texts) / 4) for line in ending for label in _LABEL.findall(line.text)):
        return True
    last_lines = (text.rpartition("\n") for text in texts)
    endings = Counter(line for _, is_split, line in last_lines if is_split and _may_be_a_label(line))
    repeated = [count for count in endings.values() if count > 1]
    return len(repeated) > 1 and sum(repeated) > len(texts) / 2


def _may_be_a_label(line: str) -> bool:
    name, colon, _ = line.partition(":")
    return len(line) < 100 and (not cues.names_material(name) if colon else not line.endswith("."))
