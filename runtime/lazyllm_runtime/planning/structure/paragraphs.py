"""The elements of plain text and Markdown: paragraphs with their headings, and the rows of tables and logs."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from statistics import median

from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure.element import FEWEST_ELEMENTS, Element, is_prose

# Lengths are in characters.
LONGEST_QUESTION = 400
_LONGEST_PASSAGE = 2400
_LONGEST_ROW = 200
_HEADING = 100
_MOST_FRAME_LINES = 16
_MOST_PASSED = 250
"""Of short lines, such as the choices after a question, on the way to a line of the frame."""
_FEWEST_ROWS = 8

_FENCE = re.compile(r"^[ \t]{0,3}(?:```|~~~).*", re.MULTILINE)
_DIVIDER = re.compile(r"^[ \t]{0,3}(?:[-=*_#~][ \t]?){3,}+\r?$", re.MULTILINE)
_MARKER = re.compile(
    r"^[ \t]{0,8}(?:#{1,6}(?= )|[\[(=*<-]{0,6} ?(?:[^\W\d]{1,12}[ _#]{0,2}){0,2}\d{1,5}(?:[\]):]| [(=*-]|\*\*|\r?$)"
    r"|\d{1,4}\.(?= )|[-*\u2022](?= )|(?:Title|Source|URL|File|Content|page_content|file_path):)",
    re.MULTILINE,
)
_OPENING_LABEL = re.compile(r"[^\W\d]{1,12}(?: [^\W\d]{1,12})? ?:[ \t]")
_CODE_LINE = re.compile(r"^[ \t]{2,}.*[=(]|[;{}]\r?$", re.MULTILINE)


def text_elements(text: Span) -> list[Element]:
    """The questions and instructions at its ends are in none."""
    marker, marked = _commonest_marker(text)
    body = _without_frame(text, set(marked))
    blocks = list(_blocks(body))
    if not blocks or 2 * sum(len(block) for block in blocks if _is_code(block)) > len(body):
        return []
    if rows := _rows(blocks, body):
        has_prose = is_prose([max(row.text.split("|")[1:], key=len, default="") for row in rows])
        return [Element(row, row.text, is_record=not has_prose) for row in rows]
    starts = [Span(at, at, text.whole) for at in marked if body.start <= at < body.stop]
    if len(starts) < FEWEST_ELEMENTS or any(len(_FENCE.findall(each.text)) % 2 for each in body.around(starts)):
        return _paragraphs(blocks, body)
    opening, *sections = body.around(starts)
    if len(opening) > len(body) / 3:
        return _paragraphs(blocks, body)
    return _sections(sections, marker)


def _commonest_marker(text: Span) -> tuple[str, list[int]]:
    """What opens each passage, such as "[0]" or "###", and where. Of several, the one that spreads furthest."""
    places: dict[str, list[int]] = {}
    for found in _MARKER.finditer(text.whole[text.start : text.stop]):
        marker = found[0].lstrip(" \t")
        places.setdefault(re.sub(r"\d+", "0", marker.strip()), []).append(text.start + found.end() - len(marker))

    def reach(marker: str) -> tuple[bool, bool, int]:
        own = places[marker]
        spreads = len(own) >= FEWEST_ELEMENTS and own[-1] - own[0] > len(text) / 2
        return spreads, not _is_bullet(marker), own[-1] - own[0]

    best = max(places, key=reach, default="")
    if not best or not reach(best)[0] or (_is_bullet(best) and not _fills(text, places[best])):
        return "", []
    return best, places[best]


def _is_bullet(marker: str) -> bool:
    return marker in ("-", "*", "\u2022", "0.", "0)", "(0)")


def _fills(text: Span, starts: list[int]) -> bool:
    """Whether a list is the text, and not a part of some of its passages."""
    items = text.around(Span(at, at, text.whole) for at in starts)[1:-1]
    return 5 * sum(len(each.paragraphs()) > 1 for each in items) < len(items) and (
        2 * sum(len(each.paragraphs()[0]) for each in items) > len(text)
    )


def _without_frame(text: Span, marked: set[int]) -> Span:
    lines = text.lines()
    start = max((span.stop for span in _frame(lines, marked, from_the_end=False)), default=text.start)
    stop = min((span.start for span in _frame(lines, marked, from_the_end=True)), default=text.stop)
    body = text.between(start, max(start, stop))
    first = next((line for line in body.lines()[:_MOST_FRAME_LINES] if len(line) > _HEADING), body)
    label = _OPENING_LABEL.match(body.whole, first.start, first.stop)
    if label and cues.names_material(label[0]) and body.text.count(label[0]) == 1:
        return body.between(label.end(), body.stop)  # As in "Context: The first passage".
    return body


def _frame(lines: list[Span], marked: set[int], from_the_end: bool) -> list[Span]:
    """The questions and instructions that are met, going inwards, before the first passage."""
    step = -1 if from_the_end else 1
    found, passed = list[Span](), 0
    for depth, line in enumerate(lines[::step][:_MOST_FRAME_LINES]):
        sentences = line.sentences()
        is_question = len(line) <= LONGEST_QUESTION and _is_question(sentences)
        if passed > _MOST_PASSED or (line.start in marked and not cues.question_label(line.text)):
            break
        is_order = not _is_wrapped(line) and (cues.instructs(line) or all(map(cues.introduces, sentences)))
        passed += len(line)
        if is_question or is_order or _is_edge(line, depth):
            found, passed = [*found, line], 0
        elif len(line) > _HEADING and not (from_the_end and follows_a_label(line)):
            if len(lines) > 2:  # Then a question that ends a paragraph is as likely to be the text's own.
                break
            return [*found, *takewhile(lambda each: cues.asks(each) or cues.instructs(each), sentences[::step])]
    return found


def _is_question(sentences: list[Span]) -> bool:
    """One that its own answer follows belongs to a passage."""
    after = list(takewhile(lambda each: not cues.asks(each), reversed(sentences)))
    is_labelled = bool(cues.question_label(sentences[0].text))
    return is_labelled or (len(after) < len(sentences) and all(cues.orders(each) for each in after[-1:]))


def _is_wrapped(line: Span) -> bool:
    """Whether it goes on with the sentence of the line before."""
    before = line.whole[max(0, line.start - 3) : line.start].replace("\r", "")
    return line.text[0].islower() and before.endswith("\n") and before[-2:-1] not in ".?!:\n"


def _is_edge(line: Span, depth: int) -> bool:
    """A fence that stands first or last may be one of a pair around JSON or XML."""
    return depth == 0 and bool(_FENCE.match(line.text))


def follows_a_label(line: Span) -> bool:
    before = line.between(max(0, line.start - _HEADING), line.start).lines()[-1:]
    return any(cues.question_label(each.text) == each.text for each in before)


def _blocks(text: Span) -> Iterator[Span]:
    """Parted by blank lines and dividers. Fenced code is one block, unless the fence holds most of the text."""
    fences = [text.start + at for found in _FENCE.finditer(text.text) for at in found.span()]
    fenced = [Span(start, stop, text.whole) for start, stop in zip(fences[::4], fences[3::4], strict=False)]
    for between, code in zip(text.around(fenced), [*fenced, None], strict=True):
        dividers = (
            Span(*found.span(), text.whole) for found in _DIVIDER.finditer(text.whole, between.start, between.stop)
        )
        for part in between.around(dividers):
            yield from part.paragraphs()
        if code:
            yield code


def _is_code(block: Span) -> bool:
    return bool(_FENCE.match(block.text.lstrip())) or 3 * len(_CODE_LINE.findall(block.text)) > len(block.lines())


def _rows(blocks: list[Span], body: Span) -> list[Span]:
    """If short lines, or the turns of a transcript, are most of the text. A header and the last row are left out."""
    lines = body.lines()
    labels = Counter(line.text.partition(":")[0] for line in lines if ":" in line.text[: _HEADING // 2])
    speakers = [count for count in labels.values() if count > 2]
    is_transcript = len(speakers) > 1 and sum(speakers) > 0.8 * len(lines) and _are_speakers(speakers)
    if len(blocks) >= FEWEST_ELEMENTS and 3 * max(map(len, blocks)) < len(body):
        are_rows = not is_prose([block.text for block in blocks if not _is_heading(block)] or [""])
        return blocks[1:-1] if are_rows or (is_transcript and len(blocks) > 0.8 * len(lines)) else []
    is_table = 2 * sum(line.text.startswith("|") for line in lines) > len(lines)
    is_wrapped = 3 * sum(line.text[0].islower() and " " in line.text[:16] for line in lines) > 2 * len(lines)
    are_short = 2 * sum(len(line) for line in lines if len(line) < _LONGEST_ROW) > len(body)
    if len(lines) < _FEWEST_ROWS or not (is_table or is_transcript or (are_short and not is_wrapped)):
        return []
    rows = (row for block in blocks for row in block.lines()[1:] if row.text.strip("|-: "))
    return [row for row in rows if row != lines[-1] or is_table]


def _are_speakers(counts: list[int]) -> bool:
    """The fields of documents, such as "Title:" and "Text:", each come as often as the others."""
    return max(counts) > min(counts) + 1


def _sections(sections: list[Span], marker: str) -> list[Element]:
    """Each runs from one marker to the next. A long one is split, and its heading then stays."""
    parts = [list(_blocks(section)) or [section] for section in sections]
    usual = median(map(len, parts))
    is_marked = not _is_bullet(marker) and (not marker.startswith("#") or _are_numbered(sections))
    elements = []
    for section, blocks in zip(sections, parts, strict=True):
        heading = section.lines()[0]
        if marker.startswith("#") and (cues.names_instructions(heading.text) or heading == section):
            continue
        # A short paragraph more than is usual may be an instruction.
        while len(blocks) > usual and _may_stand_alone(blocks[-1], is_last=section is sections[-1]):
            blocks.pop()
        span = blocks[0].through(blocks[-1])
        if len(span) <= 2 * _LONGEST_PASSAGE or len(heading) > _HEADING:
            pieces = span.pieces(2 * _LONGEST_PASSAGE) if not _FENCE.search(span.text) else [span]
            elements += [Element(each, _unmarked(each), is_marked=is_marked) for each in pieces]
        else:
            rest = span.between(heading.stop, span.stop)
            own = _paragraphs(list(_blocks(rest)), rest)
            elements += [Element(each.span, f"{_unmarked(heading)}\n{each.text}", False, is_marked) for each in own]
    return elements


def _are_numbered(sections: list[Span]) -> bool:
    return len({re.sub(r"\d+", "0", each.lines()[0].text)[:12] for each in sections}) <= 2


def _may_stand_alone(block: Span, is_last: bool) -> bool:
    return cues.instructs(block) or (
        len(block) < (LONGEST_QUESTION if is_last else _HEADING) and not cues.carries_on(block)
    )


def _unmarked(span: Span) -> str:
    found = _MARKER.match(span.text)
    return span.text[found.end() :].lstrip() if found else span.text


def _paragraphs(blocks: list[Span], body: Span) -> list[Element]:
    """Each with its heading and what carries it on. One that is out of place may be an instruction, and is in none."""
    longest = min(_LONGEST_PASSAGE, max(_LONGEST_PASSAGE // 2, len(body) // FEWEST_ELEMENTS))
    items = [piece for block in blocks for piece in ([block] if _is_code(block) else _pieces(block, longest))]
    usual = median([len(item) for item in items if not _is_heading(item)] or [0])
    is_faq = sum(len(item) < _HEADING and cues.asks(item) for item in items) > 2
    passages: list[Span] = []
    heading: Span | None = None
    previous: Span | None = None
    for item in items:
        is_at_an_end = item is items[0] or item is items[-1]
        joins = previous is not None and len(previous.through(item)) <= _LONGEST_PASSAGE and not heading
        if _is_heading(item) and (is_faq or not cues.asks(item)) and not cues.instructs(item):
            heading, previous = heading or item, None
        elif previous and joins and (cues.carries_on(item) or _is_code(item) or previous.text.endswith(":")):
            if not cues.instructs(item):
                previous = passages[-1] = previous.through(item)
            else:
                previous = None
        elif heading or len(item) >= (usual / 2 if is_at_an_end else min(usual / 2, _HEADING)):
            passages.append(previous := (heading or item).through(item))
            heading = None
        else:
            previous = None
    return [Element(each, each.text) for each in passages]


def _pieces(block: Span, longest: int) -> list[Span]:
    """A block that is too long may hold a passage on each line."""
    lines = block.lines()
    if len(block) > longest and median(map(len, lines)) >= _LONGEST_ROW:
        return [piece for line in lines for piece in line.pieces(longest)]
    return block.pieces(longest)


def _is_heading(block: Span) -> bool:
    """Or lines of metadata, such as "page: 3"."""
    lines = block.lines() if len(block) < LONGEST_QUESTION else []
    is_metadata = len(lines) > 1 and all(len(line) < _HEADING and ": " in line.text[:24] for line in lines)
    return (len(block) < _HEADING or is_metadata) and not block.text.endswith((".", "!", "\u3002"))
