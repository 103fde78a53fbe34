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

    def specials_in(self, text: str) -> dict[str, int]:
        """The special tokens that it spells."""
        return {each.content: token for token, each in self._added.items() if each.special and each.content in text}

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        return self.trie.decode_bytes([token]) if self._tokenizer else f"token_id:{token}".encode()

    @cached_property
    def trie(self) -> "LLTokenizer":
        """It takes a second to build."""
        from llguidance import LLTokenizer, TokenizerWrapper  # Most programs never need it.

        if self._tokenizer is None:
            raise LazyLLMError("this needs a tokenizer, and this bundle's checkpoint had none")
        size = max(self._size, self._tokenizer.get_vocab_size())
        ends = list(self._end_token_ids) or None
        try:
            as_read = LLTokenizer(self._tokenizer.to_str(), size, ends, slices=[])
            texts = {token for token, each in self._added.items() if not each.special} - set(as_read.eos_tokens)
            return LLTokenizer(TokenizerWrapper(_TextTokenizer(as_read, texts)), eos_token=ends)
        except ValueError as error:
            raise LazyLLMError(f"llguidance cannot read this model's tokenizer: {error}") from None


class _TextTokenizer:
    """llguidance takes every added `<...>` token for a special one, which matches no text. Here those in `texts` do."""

    bos_token_id = None

    def __init__(self, as_read: "LLTokenizer", texts: set[int]) -> None:
        every = range(as_read.vocab_size)
        self._as_read, self.eos_token_id = as_read, as_read.eos_token
        self._special = {token for token in every if as_read.is_special_token(token)} - texts
        self.tokens, self.special_token_ids = [as_read.decode_bytes([token]) for token in every], list(self._special)

    def __call__(self, text: bytes) -> list[int]:
        """For what a grammar forces. A schema may spell a special token, and that stays text."""
        found: list[int] = []
        for token in self._as_read.tokenize_bytes(text):
            found += self._as_read.greedy_tokenize(self.tokens[token].decode()) if token in self._special else [token]
        return found
