"""Turn generated tokens into text, piece by piece, up to the first stop string."""

import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from lazyllm_runtime.errors import LazyLLMError

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PROMPT_ENDING = 32
_STAND_INS = 2048
_MOST_WAITING = 16


def token_texts(tokenizer: Tokenizer | None, token_ids: Sequence[int]) -> list[str]:
    """A text a token, special ones included. A character that spans tokens goes to the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in token_ids]
    decoder, texts, start = DecodeStream(skip_special_tokens=False), list[str](), 0
    for stop, token in enumerate(token_ids, 1):
        text = decoder.step(tokenizer, token) or ""
        # The stream waits for ever on U+FFFD, and decodes all that waits at each step.
        if (
            not text
            and stop - start >= _MOST_WAITING
            and (text := _without_a_broken_end(tokenizer, token_ids[start : stop + 3], stop - start))
        ):
            decoder = DecodeStream(skip_special_tokens=False)
        texts.append(text)
        start = stop if text else start
    if start < len(texts):
        texts[-1] = tokenizer.decode(list(token_ids[start:]), skip_special_tokens=False)
    return texts


def _without_a_broken_end(tokenizer: Tokenizer, token_ids: Sequence[int], count: int) -> str:
    """The text of the first `count`, unless a character lies across their end."""
    head, tail, whole = (
        tokenizer.decode(list(each), skip_special_tokens=False)
        for each in (token_ids[:count], token_ids[count:], token_ids)
    )
    return str(head) if head + tail == whole or count > 4 * _MOST_WAITING else ""


def find_tokens(texts: Sequence[str], wanted: str) -> slice | None:
    """The first tokens that spell `wanted`, given each token's text."""
    start, ends = "".join(texts).find(wanted), list(accumulate(map(len, texts)))
    return slice(bisect_right(ends, start), bisect_left(ends, start + len(wanted)) + 1) if start >= 0 else None


class TextStream:
    """`text` only grows, and ends equal to the whole decode, cut before the first stop string."""

    _token_ids: list[int]
    _waiting: list[int]
    _decoded: int

    def __init__(
        self, tokenizer: Tokenizer | None, stop: str | Sequence[str] | None, shown: Sequence[str] = ()
    ) -> None:
        """Special tokens are left out of the text, but for those in `shown`."""
        stop = [] if stop is None else [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list | tuple) or not all(isinstance(item, str) and item for item in stop):
            raise LazyLLMError(f"stop must be a non-empty string or a list of them, not {reprlib.repr(stop)}")
        if stop and tokenizer is None:
            raise LazyLLMError("stop strings need a tokenizer, and this bundle's checkpoint had none")
        self._tokenizer, self._stop = tokenizer, list(stop)
        self.watched: dict[int, str] = {}
        """The special tokens that a stop string spells. Each has a stand-in, a surrogate, which no text holds."""
        for token_id, token in tokenizer.get_added_tokens_decoder().items() if tokenizer and (stop or shown) else ():
            if token.special and token.content in shown:
                self.watched[token_id] = token.content
            elif token.special and any(token.content in each for each in stop) and len(self.watched) < _STAND_INS:
                mark = self.watched[token_id] = chr(0xD800 + len(self.watched))
                self._stop[len(stop) :] = [each.replace(token.content, mark) for each in self._stop[-len(stop) :]]
        self._held = self.text = ""
        self.stopped = False
        self._restart(after_text=False)

    def continue_from(self, prompt_ids: Sequence[int]) -> None:
        """Before any `push`. Some decoders drop the space that opens a text, and after a prompt it must stay."""
        if self._tokenizer:
            self._restart(after_text=bool(self._tokenizer.decode(prompt_ids[-_PROMPT_ENDING:])))

    def push(self, token_id: int) -> None:
        if self._tokenizer is None:
            return
        if token_id in self.watched:
            self._held += self._undecoded(self._tokenizer) + self.watched[token_id]
            self._restart(after_text=bool(self._tokenizer.decode(self._token_ids)))
        else:
            self._token_ids.append(token_id)
            self._waiting.append(token_id)
            if self._may_continue_bytes(self._tokenizer, token_id):
                # One bad byte later turns the whole run of byte tokens into U+FFFD, so none of it is shown yet.
                if self._stop:
                    self._stop_within(self._held + self._undecoded(self._tokenizer))
                return
            piece = self._decoder.step(self._tokenizer, self._waiting) or ""
            self._held, self._decoded, self._waiting = self._held + piece, self._decoded + len(piece), []
        if not self._stop_within(self._held):
            safe = self._start_of_possible_stop()
            self._show(self._held[:safe])
            self._held = self._held[safe:]

    def finish(self) -> None:
        if self._tokenizer is not None and not self.stopped:
            rest = self._held + self._undecoded(self._tokenizer)
            if not self._stop_within(rest):
                self._show(rest)

    def _restart(self, after_text: bool) -> None:
        """Any word will do for the text before, and the real one might end within a character."""
        self._decoder, self._decoded = DecodeStream(skip_special_tokens=True), 0
        self._token_ids, self._waiting = [], []
        if self._tokenizer and after_text:
            self._token_ids = self._tokenizer.encode("a", add_special_tokens=False).ids
            self._decoded = len(self._decoder.step(self._tokenizer, self._token_ids) or "")

    def _undecoded(self, tokenizer: Tokenizer) -> str:
        return str(tokenizer.decode(self._token_ids)[self._decoded :])

    def _show(self, text: str) -> None:
        self.text += text.translate(dict.fromkeys(ord(mark) for mark in self.watched.values() if len(mark) == 1))

    @staticmethod
    def _may_continue_bytes(tokenizer: Tokenizer, token_id: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(tokenizer.id_to_token(token_id) or "")) or not tokenizer.decode([token_id])

    def _stop_within(self, unshown: str) -> bool:
        if starts := [start for stop in self._stop if (start := unshown.find(stop)) >= 0]:
            self._show(unshown[: min(starts)])
            self.stopped = True
        return self.stopped

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stop):
                return start
        return len(self._held)
