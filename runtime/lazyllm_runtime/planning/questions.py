"""Find what a message asks, in the text around its passages."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.planning import cues
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.structure.brackets import string_values
from lazyllm_runtime.planning.structure.element import Element
from lazyllm_runtime.planning.structure.paragraphs import LONGEST_QUESTION, follows_a_label
from lazyllm_runtime.planning.structure.tags import TAG
from lazyllm_runtime.rag.bm25 import content_terms

MAX_QUERY_CHARACTERS = 4096

_MOST_SENTENCES = 48
_SECOND_QUESTION = re.compile(r",? and (?=(?:who|what|when|where|which|why|how)\b)")
_SYNTAX = re.compile(r"""["']:|^```|^\|""")
_QUOTED_VALUE = re.compile(r"""^\s*(["'])(.+?)(?<!\\)\1\s*[,}]""")


@dataclass(frozen=True)
class Question:
    text: str
    parts: tuple[str, ...] = ()
    """If it asks several things, each of them."""
    request: tuple[str, ...] = ()
    """Every sentence around the passages that may say what is wanted."""
    earlier: str = ""
    """The question of the turn before, on which a follow-up may lean."""
    is_asked: bool = False
    """Whether it is worded as a question, unlike "Thanks, go on"."""

    def with_arguments(self, arguments: str) -> "Question":
        """For a tool's result. A call often just repeats the question."""
        text = " ".join(string_values(arguments[:MAX_QUERY_CHARACTERS]))[:LONGEST_QUESTION]
        if set(content_terms(text)) <= set(content_terms(self.text)):
            return self
        return replace(self, text=f"{self.text} {text}".strip(), parts=(), request=(*self.request, *self.parts, text))


def check_query(query: object) -> str | None:
    if query is None:
        return None
    if not isinstance(query, str) or not query.strip() or len(query) > MAX_QUERY_CHARACTERS:
        raise LazyLLMError(f"query must be text of 1 to {MAX_QUERY_CHARACTERS} characters, not {reprlib.repr(query)}")
    try:
        query.encode()
    except UnicodeEncodeError as error:
        raise LazyLLMError(f"query is not valid Unicode at character {error.start}") from None
    return query.strip()


def given_question(query: str) -> Question:
    return Question(query, request=(query,))


def question_in(content: Span, elements: Sequence[Element], any_wording: bool) -> Question | None:
    """With `any_wording`, what neither asks nor instructs will do, such as "Explain the refund rules." """
    frame = content.around(each.span for each in elements)
    paragraphs = [each for part in dict.fromkeys([frame[0], frame[-1]]) for each in part.paragraphs()]
    asking = [each for each in paragraphs if _asks(each)]
    if len(asking) > 1 and sum("?" in each.text for each in elements) > len(elements) / 2 > 0:
        asking = [each for each in asking if each.start >= frame[-1].start] or asking  # The first heading of a FAQ.
    if not asking:
        inner = [each for part in frame[1:-1] for each in part.paragraphs() if _asks(each)]
        asking = inner if len(inner) == 1 else []
    sentences = [each for paragraph in dict.fromkeys([*asking, *paragraphs]) for each in paragraph.sentences()]
    request = [_plain(each) for each in sentences if _is_wanted(each)]
    asked = [each for paragraph in asking for each in paragraph.sentences() if _is_wanted(each)]
    asked = [each for each in asked if cues.asks(each) or not cues.orders(each)] or asked
    if not asked and any_wording:
        asked = [each for each in sentences if _is_wanted(each)]
    orders = [each.text for each in sentences if cues.needs_whole_text(each.text)]
    if not (text := " ".join(filter(None, map(_plain, asked)))):
        return Question("", request=tuple(orders)) if orders and any_wording else None
    if len(request) > _MOST_SENTENCES or len(text) > MAX_QUERY_CHARACTERS:
        return Question("", request=tuple(request[-_MOST_SENTENCES:]))
    parts = [part for each in asked if cues.asks(each) for part in _SECOND_QUESTION.split(_plain(each))]
    parts = [each for each in dict.fromkeys(parts) if len(content_terms(each)) > 1]
    whole = tuple(dict.fromkeys([*filter(None, request), *orders]))
    return Question(text, tuple(parts) if len(parts) > 1 else (), whole, is_asked=bool(asking))


def _asks(paragraph: Span) -> bool:
    return any(map(cues.asks, paragraph.sentences())) or follows_a_label(paragraph)


def _is_wanted(sentence: Span) -> bool:
    if cues.asks(sentence):
        return True
    is_frame = cues.instructs(sentence) or cues.introduces(sentence) or _SYNTAX.search(sentence.text)
    return not is_frame and bool(content_terms(_plain(sentence)))


def _plain(sentence: Span) -> str:
    """Without a label, tags, or the JSON around it."""
    text = sentence.text.removeprefix(cues.question_label(sentence.text))
    quoted = _QUOTED_VALUE.match(text[:MAX_QUERY_CHARACTERS])
    return TAG.sub(" ", quoted[2] if quoted else text).strip("`#*[]{} \t")
