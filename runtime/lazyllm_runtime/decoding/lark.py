"""Write a grammar in llguidance's dialect of Lark, in which no text matches a special token."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lazyllm_runtime.decoding.schemas import enforceable
from lazyllm_runtime.errors import LazyLLMError

ANY_TEXT = "/(?s:.*)/"
_MOST_CHARACTERS = 2**23
# A model that may write white space where it likes can do so for ever.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class Lark:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self._specials, self._lines = specials, list[str]()
        self._special = re.compile("(" + ("|".join(map(re.escape, specials)) or "(?!)") + ")")
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = self._characters = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:  # References can make a schema's rules far longer than itself.
            raise LazyLLMError("the schema is too large to enforce in this model's form of call")
        if (key := (body, kind, options)) not in self._names:
            self._names[key] = self.new_name(kind)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def json(self, schema: Mapping[str, Any]) -> str:
        with within_depth():
            return self.rule("%json " + json.dumps(enforceable(schema) | _LAYOUT))

    def literal(self, text: str) -> str:
        pieces = filter(None, self._special.split(text))
        return " ".join(f"<[{self._specials[each]}]>" if each in self._specials else quoted(each) for each in pieces)

    def until(self, text: str, marker: str) -> str:
        """What the pattern `text` matches, up to the first `marker`, which may be spelt out or hold special tokens."""
        choices = [self.rule(f"{text} {quoted(marker)}", options="[lazy]")]
        if self._special.search(marker):
            choices.append(self.closed(text, marker))
        return either(choices)

    def closed(self, text: str, closing: str) -> str:
        """`text` and then `closing`. They share a terminal where they can, since the lexer never goes back."""
        plain = self._special.split(closing)[0]
        if plain:
            return f"{self.terminal(f'({text}) {quoted(plain)}')} {self.literal(closing[len(plain) :])}"
        return f"{self.terminal(text)} {self.literal(closing)}"


@contextmanager
def within_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LazyLLMError("the schema is nested too deeply") from None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: Sequence[str]) -> str:
    return "(" + " | ".join(choices) + ")"
