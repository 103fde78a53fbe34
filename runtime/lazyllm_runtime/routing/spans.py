"""Pieces of a prompt's text that know where they lie."""

import re
from dataclasses import dataclass, field

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
_LINE_END = re.compile(r"\n")
_SENTENCE_END = re.compile(r"\n|(?<=[.?!])\s|(?<=[.?!][\"')\u201d])\s|(?<=[\u3002\uff1f\uff01])")
_SPACE = re.compile(r"\s")
_PUNCTUATION = re.compile(r"(?<=[,;])")


@dataclass(frozen=True, order=True)
class Span:
    start: int
    stop: int
    whole: str = field(repr=False, compare=False)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def text(self) -> str:
        return self.whole[self.start : self.stop]

    def between(self, start: int, stop: int) -> "Span":
        """Without the white space at its ends."""
        text = self.whole[start:stop]
        start += len(text) - len(text.lstrip())
        return Span(start, start + len(text.strip()), self.whole)

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop

    def paragraphs(self) -> list["Span"]:
        return self._split(_BLANK_LINE)

    def lines(self) -> list["Span"]:
        return self._split(_LINE_END)

    def sentences(self) -> list["Span"]:
        return self._split(_SENTENCE_END)

    def pieces(self, longest: int) -> list["Span"]:
        """Split at the widest breaks that bring each piece within `longest` characters, if any do."""
        pieces = [self]
        for separator in _LINE_END, _SENTENCE_END, _PUNCTUATION, _SPACE:
            finer = separator is not _LINE_END
            pieces = [part for piece in pieces for part in piece._within(longest, separator, regroup=finer)]
        return pieces

    def _within(self, longest: int, separator: re.Pattern[str], regroup: bool) -> list["Span"]:
        if len(self) <= longest:
            return [self]
        parts = self._split(separator)
        return _grouped(parts, longest // 2, longest) if regroup else parts

    def _split(self, separator: re.Pattern[str]) -> list["Span"]:
        breaks = (edge for found in separator.finditer(self.whole, self.start, self.stop) for edge in found.span())
        edges = [self.start, *breaks, self.stop]
        return [part for part in map(self.between, edges[::2], edges[1::2]) if part]


def _grouped(spans: list[Span], shortest: int, longest: int) -> list[Span]:
    """A span under `shortest` characters takes in the next, if the two fit `longest`."""
    groups: list[Span] = []
    for span in spans:
        if groups and len(last := groups[-1]) < shortest and span.stop - last.start <= longest:
            groups[-1] = Span(last.start, span.stop, span.whole)
        else:
            groups.append(span)
    return groups
