"""Tell a prompt's passages, which may be dropped, from its frame: the instructions, the question and the chat."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

from lazyllm_runtime.routing import cues
from lazyllm_runtime.routing.spans import Span
from lazyllm_runtime.routing.turns import ASSISTANT, SYSTEM, USER, Turn

# Lengths are in characters.
_LONGEST_PASSAGE = 1200
_HEADING = 100
_RECORD = 200
"""Lines that are mostly shorter than this are records, not passages."""
_LONGEST_SPEAKER = 30
_LONGEST_QUESTION = 400
_SHORT_TURN = 300
_MOST_FRAME_LINES = 16
_LEAST_SHARE = {SYSTEM: 0.5, USER: 0.25}
"""A system turn, or the user's last, holds passages only if it is this much of the prompt."""
_REPEATS = 3
"""Something that comes this often is a pattern."""


@dataclass(frozen=True)
class Layout:
    passages: list[Span]
    are_records: bool
    """Whether they are short items, such as rows, examples, or lines of code or of a transcript."""
    question: str
    """Empty if none was found."""
    open_line: str
    """The line that a plain prompt leaves for the model to finish."""
    task: str
    """The frame of the system's turns and of the user's last."""
    request: list[str]
    """The sentences of the question, and the others in the frame of the user's last turn."""
    follows_an_answer: bool
    """Whether the question comes after an earlier exchange, to which it may refer."""
    continues_a_pattern: bool


@dataclass(frozen=True)
class _Parts:
    """Of one turn."""

    role: str
    head: Span
    body: Span
    tail: Span


def read_layout(turns: list[Turn], query: str | None = None) -> Layout:
    whole = turns[0].content
    last_user = max((index for index, turn in enumerate(turns) if turn.role == USER), default=0)
    parts = [_parts(turn, is_short=_is_short(turn, index, last_user)) for index, turn in enumerate(turns)]
    asked_in, asking = _find_question(parts[: last_user + 1])
    if query and (start := whole.whole.rfind(query)) >= 0:
        asking = [*asking, Span(start, start + len(query), whole.whole)]
    items = [(part.role, _items(part.body)) for part in parts if part.body]
    are_records = _are_records([part.body for part in parts], [item for _, own in items for item in own])
    passages = [
        passage
        for role, own in items
        for passage in _passages(role, own, are_records)
        if not any(map(passage.overlaps, asking))
    ]
    instructing = [parts[last_user], *(part for part in parts if part.role == SYSTEM)]
    last_lines = turns[last_user].content.lines()[-1:]
    return Layout(
        passages,
        are_records,
        query or " ".join(map(_without_label, asking)).strip(),
        last_lines[0].text if last_lines and len(turns) == 1 and len(last_lines[0]) < _RECORD else "",
        "\n".join(span.text for part in instructing for span in (part.head, part.tail)),
        [each.text for each in [*asking, *parts[last_user].tail.sentences(), *parts[last_user].head.sentences()]],
        any(part.role == ASSISTANT for part in parts[:asked_in]),
        _continues_a_pattern(parts, last_lines, asking),
    )


def _is_short(turn: Turn, index: int, last_user: int) -> bool:
    least_share = _LEAST_SHARE[turn.role] if turn.role == SYSTEM or index == last_user else 0
    being_answered = index > last_user and turn.content.stop >= len(turn.content.whole.rstrip())
    return being_answered or len(turn.content) < max(_SHORT_TURN, least_share * len(turn.content.whole))


def _parts(turn: Turn, is_short: bool) -> _Parts:
    content = turn.content
    start, stop = content.start, content.stop
    if is_short:
        stop = start
    else:
        lines = content.lines()
        start = max((span.stop for span in _frame(lines, from_the_end=False)), default=start)
        stop = max(start, min((span.start for span in _frame(lines, from_the_end=True)), default=stop))
    return _Parts(turn.role, *map(content.between, (content.start, start, stop), (start, stop, content.stop)))


def _frame(lines: list[Span], from_the_end: bool) -> list[Span]:
    """The questions and instructions that are met, going inwards, before the first passage."""
    step = -1 if from_the_end else 1
    found: list[Span] = []
    for line in lines[::step][:_MOST_FRAME_LINES]:
        sentences = line.sentences()[::step]
        is_question = len(line) <= _LONGEST_QUESTION and any(map(cues.asks, sentences))
        if is_question or cues.instruction_share(line) > 1 / 3 or all(map(cues.introduces, sentences)):
            found.append(line)
        elif len(line) > _HEADING and not (from_the_end and _follows_a_label(line)):
            # A question that ends a paragraph of many is as likely to be the text's own.
            if len(lines) >= _REPEATS and len(line) <= _LONGEST_PASSAGE:
                return [*found, *takewhile(cues.instructs, sentences)]
            return [*found, *takewhile(lambda each: cues.asks(each) or cues.instructs(each), sentences)]
    return found


def _follows_a_label(line: Span) -> bool:
    before = line.between(max(0, line.start - _HEADING), line.start).lines()[-1:]
    return any(cues.question_label(each.text) == each.text for each in before)


def _find_question(parts: list[_Parts]) -> tuple[int, list[Span]]:
    """The index of its turn, and its sentences."""
    *earlier, last = parts
    found = _questions_in(last)
    if not last.body and last.role == USER:  # A short message is all question, however it is worded.
        found = found or [each for each in last.tail.sentences() if not cues.instructs(each)]
        return len(earlier), found
    if any(each.overlaps(last.tail) or cues.question_label(each.text) for each in found):
        return len(earlier), found
    # The user may have asked before sending the passages, and what opens them may be only a heading.
    for role in USER, SYSTEM:
        for index, part in reversed(list(enumerate(earlier))):
            if part.role == role and not part.body:
                before = _questions_in(part) or (role == USER and part.tail.sentences()) or []
                if before and not (found and role == SYSTEM):
                    return index, [*before, *found]
    return len(earlier), found


def _questions_in(part: _Parts) -> list[Span]:
    """With the sentences beside them, which may say what they are about."""
    inner = [line for line in part.body.lines() if len(line) <= _LONGEST_QUESTION and cues.asks(line)]
    labelled = [line for line in inner if cues.question_label(line.text)]
    frames = [part.tail] if len(inner) >= _REPEATS - 1 and not _has_label(part.head) else [part.head, part.tail]
    found = [
        sentence
        for frame in frames
        for paragraph in frame.paragraphs()
        if any(map(cues.asks, paragraph.sentences())) or _follows_a_label(paragraph)
        for sentence in paragraph.sentences()
        if cues.asks(sentence) or not (cues.instructs(sentence) or cues.introduces(sentence))
    ]
    alone = [line for line in inner if line in part.body.paragraphs()] if len(inner) == 1 else []
    return found or (labelled if len(labelled) == 1 else alone)


def _has_label(frame: Span) -> bool:
    return any(cues.question_label(line.text) for line in frame.lines())


def _without_label(sentence: Span) -> str:
    return sentence.text.removeprefix(cues.question_label(sentence.text)).strip()


def _items(body: Span) -> list[Span]:
    return [piece for paragraph in body.paragraphs() for piece in paragraph.pieces(_LONGEST_PASSAGE)]


def _are_records(bodies: list[Span], items: list[Span]) -> bool:
    paragraphs = {paragraph for body in bodies for paragraph in body.paragraphs()}
    is_prose = {item: item in paragraphs and "\n" not in item.text for item in items}
    short = (len(item) for item in items if len(item) < (_HEADING if is_prose[item] else _RECORD))
    labels = Counter(item.text.partition(":")[0] for item in items if ":" in item.text[:_LONGEST_SPEAKER])
    speakers = [count for count in labels.values() if count >= _REPEATS]
    is_transcript = len(speakers) > 1 and sum(speakers) > 0.8 * len(items) and max(speakers) > min(speakers) + 1
    return is_transcript or sum(short) > sum(map(len, items)) / 2


def _passages(role: str, items: list[Span], are_records: bool) -> list[Span]:
    """The first record may be a table's header, and the last the one to finish."""
    items = items[1:-1] if are_records else _joined(items)
    if role != SYSTEM:
        return [item for item in items if cues.instruction_share(item) < 1 / 2]
    return [
        item for item in items if not cues.may_state_a_rule(item) and (are_records or cues.is_english_prose(item.text))
    ]


def _joined(items: list[Span]) -> list[Span]:
    """Each with its heading and what carries it on. One that is out of place may be an instruction, and is left out."""
    short = median([len(item) for item in items if len(item) >= _HEADING] or [_HEADING]) / 2
    opening, count = Counter(map(_opening, items)).most_common(1)[0]
    are_marked = count > 0.7 * len(items)
    passages: list[Span] = []
    start = None
    for index, item in enumerate(items):
        is_marked = are_marked and _opening(item) == opening
        if len(item) < _HEADING and cues.is_heading(item) and 0 < index < len(items) - 1:
            start = item.start if start is None else start
            continue
        follows = passages and index and passages[-1].stop == items[index - 1].stop
        if (
            follows
            and not is_marked
            and cues.carries_on(item)
            and item.stop - passages[-1].start <= 2 * _LONGEST_PASSAGE
        ):
            if not cues.instruction_share(item):
                passages[-1] = Span(passages[-1].start, item.stop, item.whole)
        elif is_marked or (len(item) >= short and not are_marked):
            passages.append(Span(item.start if start is None else start, item.stop, item.whole))
        start = None
    return passages


def _opening(item: Span) -> str:
    """The same for "[1] ..." and "[12] ..."."""
    return re.sub(r"\d+", "0", item.text[:_HEADING].split()[0])


def _continues_a_pattern(parts: list[_Parts], last_lines: list[Span], asking: list[Span]) -> bool:
    """Whether the prompt's last lines are labelled as many before them are, or its items end in a few labels."""
    lines = [line.text for part in parts for line in part.body.lines()]
    starts = Counter(line.partition(":")[0] for line in lines if ":" in line[:_HEADING])
    own = [span.text.partition(":")[0] for span in [*last_lines, *asking] if ":" in span.text[:_HEADING]]
    if any(starts[label] >= _REPEATS for label in own):
        return True
    examples = [each.lines() for part in parts for each in part.body.paragraphs()]
    endings = Counter(each[-1].text for each in examples if len(each) > 1 and len(each[-1]) < _HEADING)
    repeated = [count for count in endings.values() if count > 1]
    return len(repeated) > 1 and sum(repeated) > len(examples) / 2
