"""Pieces of a prompt's text that know where they lie."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_BLANK_LINE = re.compile(r"\n[^\S\n]*+\n")
_FULL_LINE_END = re.compile(r"(?:(?<=[.?!\u3002])|(?<=[.?!][\"')\u201d]))[^\S\n]{0,4}\n")
_LINE_END = re.compile(r"\n")
_SENTENCE_END = re.compile(r"\n|(?<=[.?!])\s|(?<=[.?!][\"')\u201d])\s|(?<=[\u3002\uff1f\uff01])")
_SPACE = re.compile(r"\s")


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

    @classmethod
    def of(cls, text: str) -> "Span":
        return cls(0, len(text), text).between(0, len(text))

    def through(self, last: "Span") -> "Span":
        return Span(self.start, last.stop, self.whole)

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

    def around(self, inner: Iterable["Span"]) -> list["Span"]:
        """What is left without `inner`, which are in order: one more piece than they are, some of them empty."""
        edges = [self.start, *(edge for span in inner for edge in (span.start, span.stop)), self.stop]
        return list(map(self.between, edges[::2], edges[1::2]))

    def pieces(self, longest: int) -> list["Span"]:
        """Split at the widest breaks that bring each piece within `longest` characters, if any do."""
        pieces = [self]
        for separator, shortest in (_FULL_LINE_END, longest // 8), (_SENTENCE_END, longest // 3), (_SPACE, longest):
            pieces = [
                part
                for piece in pieces
                for part in (_grouped(piece._split(separator), shortest, longest) if len(piece) > longest else [piece])
            ]
        return pieces

    def _split(self, separator: re.Pattern[str]) -> list["Span"]:
        breaks = (edge for found in separator.finditer(self.whole, self.start, self.stop) for edge in found.span())
        edges = [self.start, *breaks, self.stop]
        return [part for part in map(self.between, edges[::2], edges[1::2]) if part]


def _grouped(spans: list[Span], shortest: int, longest: int) -> list[Span]:
    """A span under `shortest` characters takes in the next, if the two fit `longest`."""
    groups: list[Span] = []
    for span in spans:
        if groups and len(last := groups[-1]) < shortest and span.stop - last.start <= longest:
            groups[-1] = last.through(span)
        else:
            groups.append(span)
    if len(groups) > 1 and len(groups[-1]) < shortest / 2 and groups[-1].stop - groups[-2].start <= longest:
        groups[-2:] = [groups[-2].through(groups[-1])]
    return groups
