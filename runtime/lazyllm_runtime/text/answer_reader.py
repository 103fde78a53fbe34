"""Part an answer, as it comes, into its thought, its text and its calls of tools."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from lazyllm_runtime.results import ToolCall
from lazyllm_runtime.text.call_forms import BARE_CALL
from lazyllm_runtime.text.thoughts import Stage, ThoughtForm
from lazyllm_runtime.text.tools import ToolUse
from lazyllm_runtime.text.vocabulary import Vocabulary

_MAY_END_A_CALL = re.compile(r"[>}\]`]")


@dataclass
class Said:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def marking_tokens(vocabulary: Vocabulary, tools: ToolUse | None, thought: ThoughtForm | None) -> dict[str, int]:
    """The special tokens with which this model marks calls and thoughts."""
    return vocabulary.specials_in(
        " ".join(each.spelling for each in (thought, *(tools.forms if tools else ())) if each)
    )


class AnswerReader:
    """What turns out not to be a call of one of the tools stays text. White space around a thought or call goes."""

    def __init__(
        self,
        tools: ToolUse | None,
        thought: ThoughtForm | None = None,
        stage: Stage = "before",
        specials: Collection[str] = (),
    ) -> None:
        """`specials` are the marking tokens, which the pushed text must spell out."""
        self._tools, self._thought, self.specials = tools, thought, tuple(specials)
        self._forms = tools.forms if tools else ()
        self._is_thinking = self._skips_space = stage == "within"
        self._held, self._said, self._calls = "", Said(), 0
        self._has_text = self._has_thought = self._awaits_end_of_call = False
        own = [each for each in specials if thought and each in thought.spelling]
        self._dropped = [*thought.frames, *own] if thought else []
        # Ordinary text opens a thought only at the start, since an answer may well speak of <think>.
        self._thinks_anywhere = bool(thought and thought.opening.startswith(tuple(own)))

    @property
    def is_done(self) -> bool:
        return self._calls > 0 and not (self._tools and self._tools.several)

    def push(self, text: str, is_last: bool) -> Said:
        """What is now known."""
        self._held, self._said = self._held + text, Said()
        if is_last or not self._awaits_end_of_call or _MAY_END_A_CALL.search(text):
            self._awaits_end_of_call = False
            while self._held and not self.is_done:
                if not (self._read_thought if self._is_thinking else self._read_answer)(is_last):
                    break
        return self._said

    def _read_thought(self, is_last: bool) -> bool:
        """Like the next two, it says whether to go on."""
        assert self._thought
        start, marker = _first(self._held, [self._thought.closing], is_last)
        self._said.reasoning += self._take(len(self._held[:start].rstrip()))
        if marker:
            self._held = self._held.lstrip().removeprefix(marker)
            self._is_thinking, self._has_thought, self._skips_space = False, True, not self._has_text
        return bool(marker)

    def _read_answer(self, is_last: bool) -> bool:
        held, thought = self._held, self._thought
        may_call = not (self._has_text and self._tools and self._tools.only_at_start)
        markers = [*(form.opening for form in self._forms if form.opening and may_call), *self._dropped]
        if thought and (self._thinks_anywhere or not (self._has_text or self._has_thought or self._calls)):
            markers.append(thought.opening)
        if not self._has_text and not all(form.opening for form in self._forms):
            rest = re.sub(r"^[\s;]*", "", held)
            if rest.startswith("{"):
                return self._read_calls(len(held) - len(rest), "", is_last)
            if not (rest or is_last):
                return False
            if self._calls and held.lstrip().startswith(";"):
                held = self._held = rest
        start, marker = _first(held, markers, is_last)
        if length := len(held[:start].rstrip() if marker or not is_last else held):
            self._show(length)
            return True
        if thought and marker == thought.opening:
            self._held, self._is_thinking, self._skips_space = held[start + len(marker) :], True, True
        elif marker in self._dropped:
            self._held = held[:start] + held[start + len(marker) :]
        elif marker:
            return self._read_calls(start, marker, is_last)
        return bool(marker)

    def _read_calls(self, start: int, opening: str, is_last: bool) -> bool:
        assert self._tools
        held, is_whole = self._held, False
        for form in (each for each in self._forms if each.opening == opening):
            with suppress(ValueError):
                calls, end = form.read(held, start + len(opening), self._tools.callable, is_last)
                is_whole = True
                is_call = opening or re.match(BARE_CALL, held[start:])
                if is_call and all(call.name in self._tools.callable for call in calls):
                    self._said.calls += calls if self._tools.several else calls[:1]
                    self._held, self._calls, self._skips_space = held[end:], self._calls + len(calls), True
                    return True
        if is_whole or is_last:
            self._show(start + (len(opening) or 1))
            return True
        self._awaits_end_of_call = True
        return False

    def _show(self, length: int) -> None:
        self._said.text += self._take(length)
        self._has_text = True

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        taken = taken.lstrip() if self._skips_space else taken
        self._skips_space &= not taken
        return taken


def _first(text: str, markers: Collection[str], is_last: bool) -> tuple[int, str]:
    """Where the first marker starts, and the longest there. With "", one may yet start there, or the text ends."""
    found = [(start, each) for each in markers if (start := text.find(each)) >= 0]
    start, marker = min(found, key=lambda pair: (pair[0], -len(pair[1])), default=(len(text), ""))
    longest = 0 if is_last else max(map(len, markers), default=0)
    for at in range(max(0, len(text) - longest), min(start + 1, len(text))):
        if any(each.startswith(text[at:]) and each != text[at:] for each in markers):
            return at, ""
    return start, marker
