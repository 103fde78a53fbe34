"""Turn a question and a passage into the token ids that a cross-encoder reads."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

_OVERLAP = 0.25
"""The least share of a piece that the next piece repeats."""

Pair = dict[str, NDArray[np.int64]]
"""`token_ids` and `type_ids`, each [tokens]."""


class PairEncoder:
    def __init__(self, tokenizer_json: bytes, window: int, unknown_token_id: int | None) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_buffer(tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self._unknown = unknown_token_id
        added = tokenizer.get_added_tokens_decoder()
        self._spellings = {token_id: token.content for token_id, token in added.items() if token.special}
        example = tokenizer.encode("a", "b")
        # The template's own tokens, and one entry for the place of each text.
        self._template = [
            (text, example.ids[place], example.type_ids[place])
            for place, text in enumerate(example.sequence_ids)
            if text is None or place == example.sequence_ids.index(text)
        ]
        self._room = window - example.sequence_ids.count(None)

    def question_ids(self, question: str) -> list[int]:
        """A long one loses its middle, so that half of the window is left for the passage."""
        ids, most = self.token_ids(question), self._room // 2
        return ids if len(ids) <= most else ids[: most // 4] + ids[most // 4 - most :]

    def pairs(self, question_ids: list[int], passage: str) -> Iterator[Pair]:
        """One, or for a long passage one for each of its overlapping pieces, which together hold all of it."""
        ids, room = self.token_ids(passage), self._room - len(question_ids)
        excess = max(0, len(ids) - room)
        for start in np.linspace(0, excess, 1 + math.ceil(excess / int(room * (1 - _OVERLAP))), dtype=int):
            yield self._pair(question_ids, ids[start : start + room])

    def token_ids(self, text: str) -> list[int]:
        encoding, ids = self._encoded(text), []
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._spellings and not self._is_unknown(token_id, text[start:stop]):
                # A SentencePiece vocabulary has the special tokens among its ordinary pieces.
                letters = map(self._tokenizer.token_to_id, self._spellings[token_id])
                ids += [letter for letter in letters if letter is not None and letter not in self._spellings]
            else:
                ids.append(token_id)
        return ids

    def unknown_share(self, text: str) -> float:
        encoding = self._encoded(text)
        spans = (text[start:stop] for start, stop in encoding.offsets)
        unknown = "".join(span for each, span in zip(encoding.ids, spans, strict=True) if self._is_unknown(each, span))
        return min(1.0, _letters(unknown) / max(1, _letters(text)))

    def _is_unknown(self, token_id: int, text: str) -> bool:
        return token_id == self._unknown and text.strip() != self._spellings.get(token_id)

    def _encoded(self, text: str) -> Encoding:
        """As a batch, since only that form releases the GIL."""
        return self._tokenizer.encode_batch([text.encode(errors="replace").decode()], add_special_tokens=False)[0]

    def _pair(self, *texts: list[int]) -> Pair:
        token_ids, type_ids = [], []
        for text, token_id, type_id in self._template:
            token_ids += (ids := [token_id] if text is None else texts[text])
            type_ids += [type_id] * len(ids)
        return {"token_ids": np.array(token_ids, np.int64), "type_ids": np.array(type_ids, np.int64)}


def _letters(text: str) -> int:
    return sum(map(len, text.split()))
