"""Keep a user's text from being read as the tokens that open and close a chat's turns."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any
from uuid import uuid4

from tokenizers import AddedToken, Tokenizer


class ControlTokens:
    """The special tokens, and any other added token that the chat template writes between turns."""

    def __init__(self, tokenizer: Tokenizer, between_turns: str) -> None:
        self._tokenizer = tokenizer
        self._tokens: dict[int, AddedToken] = {
            token_id: token
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in between_turns)
        }
        self.ids = {token.content: token_id for token_id, token in self._tokens.items()}
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")
        self._normalises = tokenizer.normalizer and any(token.normalized for token in self._tokens.values())
        # Nobody can type these, since nobody sees them.
        self._hidden, self._alias = uuid4().hex, uuid4().hex

    def are_spelt_in(self, value: Any) -> bool:
        """`value` is text, or JSON that holds some."""
        found = []

        def look(text: str) -> str:
            normal = self._tokenizer.normalizer.normalize_str(_encodable(text)) if self._normalises else ""
            found.append(self.pattern.search(text) or self.pattern.search(normal))
            return text

        _map_texts(look, value)
        return any(found)

    def hide(self, value: Any) -> Any:
        """What a template makes of the result goes to `encode`."""
        return _map_texts(lambda text: self.pattern.sub(lambda found: self._mark(self._hidden, found[0]), text), value)

    def encode(self, text: str) -> list[int]:
        """What was hidden is tokenised as the text that it was. The other control tokens stay."""
        text = self.pattern.sub(lambda found: self._mark(self._alias, found[0]), text)
        text = re.sub(rf"{self._hidden}(\d+)x", lambda found: self._tokens[int(found[1])].content, text)
        tokenizer, real_ids = self._literal_tokenizer
        return [real_ids.get(token, token) for token in tokenizer.encode(text, add_special_tokens=False).ids]

    def _mark(self, kind: str, spelling: str) -> str:
        return f"{kind}{self.ids[spelling]}x"

    @cached_property
    def _literal_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that knows each control token only by an alias, so that the text around it is split as ever."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.add_special_tokens([token.content for token in self._tokens.values() if not token.special])
        tokenizer.encode_special_tokens = True
        aliases = {
            token_id: AddedToken(
                self._mark(self._alias, token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            for token_id, token in self._tokens.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        alias_ids = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {alias_ids[alias.content]: token_id for token_id, alias in aliases.items()}


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_texts(change, key): _map_texts(change, item) for key, item in value.items()}
    return type(value)(_map_texts(change, item) for item in value) if type(value) in (list, tuple) else value


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
