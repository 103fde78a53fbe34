"""Each token's bytes. One may be part of a character, which the tokenizer's own decoding would lose."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from lazyllm_runtime.errors import LazyLLMError

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer | None, size: int, end_token_ids: Sequence[int]) -> None:
        self._tokenizer, self._size, self._end_token_ids = tokenizer, size, end_token_ids
        self._added = tokenizer.get_added_tokens_decoder() if tokenizer else {}

    def is_special(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        return self.trie.decode_bytes([token]) if self._tokenizer else f"token_id:{token}".encode()

    @cached_property
    def trie(self) -> "LLTokenizer":
        """It takes a second to build."""
        from llguidance import LLTokenizer  # Most programs never need it.

        if self._tokenizer is None:
            raise LazyLLMError("this needs a tokenizer, and this bundle's checkpoint had none")
        size = max(self._size, self._tokenizer.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.to_str(), size, list(self._end_token_ids) or None)
        except ValueError as error:
            raise LazyLLMError(f"llguidance cannot read this model's tokenizer: {error}") from None
