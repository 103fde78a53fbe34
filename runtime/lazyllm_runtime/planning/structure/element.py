"""A part of a text that can be taken out, and leave the rest well formed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from lazyllm_runtime.planning.spans import Span

FEWEST_ELEMENTS = 4
_SHORTEST_PROSE = 60


@dataclass(frozen=True)
class Element:
    span: Span
    text: str
    """Without its syntax, so that it scores the same in every layout."""
    is_record: bool = False
    """A row, a line of a log or the like. Others are prose."""
    is_marked: bool = False
    """Whether a number, a tag or a bracket sets it off as a document."""
    is_listed: bool = False
    """Whether commas part it from its neighbours."""


def is_prose(texts: Sequence[str]) -> bool:
    """Of elements together, from the longest run of text in each. Lengths are in bytes, which is fairer to Chinese."""
    sizes = [len(text.encode(errors="replace")) for text in texts if " " in text or not text.isascii()]
    return median([*sizes, *[0] * (len(texts) - len(sizes))]) >= _SHORTEST_PROSE
