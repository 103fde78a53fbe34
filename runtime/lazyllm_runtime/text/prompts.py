"""Turn a prompt into token ids that fit the model, or say why it does not."""

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError
from lazyllm_runtime.text.chat import Messages, render_chat
from lazyllm_runtime.text.files import MAX_JSON_CHARACTERS, read_text

Prompt = str | Sequence[int] | NDArray[np.integer[Any]] | Messages


def max_prompt_characters(max_context: int) -> int:
    """Far above any real text that fits, so that a huge prompt is refused before it is tokenised."""
    return max(2**20, 16 * max_context)


class PromptEncoder:
    def __init__(self, bundle: Bundle) -> None:
        self._shape = bundle.manifest.shape
        self._special_tokens = bundle.manifest.special_tokens
        self.tokenizer = _load_tokenizer(bundle) if "tokenizer.json" in bundle.manifest.files else None
        self._chat_template = None
        if "chat_template.jinja" in bundle.manifest.files:
            path = bundle.path("chat_template.jinja")
            self._chat_template = read_text(path, str(path), MAX_JSON_CHARACTERS)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template)

    def encode(self, prompt: Prompt, reply_start: str = "") -> list[int]:
        """`reply_start` follows a text prompt, or opens the model's turn in a chat."""
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(items, Sequence) or isinstance(items, bytes | bytearray):
            raise LazyLLMError(
                f"a prompt is a string, a list of token ids or a list of chat messages, not {type(prompt).__name__}"
            )
        if not items:
            raise LazyLLMError("the prompt is empty")
        if isinstance(items, str):
            start_token = self._special_tokens.get("bos_token")
            items = self._tokenize(
                items + reply_start, add_special_tokens=not (start_token and items.startswith(start_token))
            )
        elif isinstance(items[0], Mapping):
            items = self._tokenize(self.render(items) + reply_start, add_special_tokens=False)
        return self._checked(items)

    def render(self, messages: Messages) -> str:
        if not self._chat_template:
            raise LazyLLMError("this bundle has no chat template, or an empty one; give the prompt as plain text")
        return render_chat(self._chat_template, messages, self._special_tokens)

    @property
    def writes_the_date(self) -> bool:
        """Such a template never gives the same tokens for long."""
        return "strftime_now" in (self._chat_template or "")

    def around(self, preamble: str) -> tuple[list[int], str]:
        """The tokens that open a prompt with `preamble`, and the text that closes it: a user's turn, if it can."""
        text, name = preamble + "\n\n", "the preamble"
        if not self._chat_template:
            return self._checked(self._tokenize(text, add_special_tokens=True, name=name), name), "\n"
        mark = uuid4().hex
        opening, _, closing = self.render([{"role": "user", "content": text + mark}]).partition(mark)
        return self.piece(opening, name), closing

    def piece(self, text: str, name: str = "the prompt") -> list[int]:
        """From the middle of a prompt. Errors call it `name`."""
        return self._checked(self._tokenize(text, add_special_tokens=False, name=name), name)

    def _tokenize(self, text: str, add_special_tokens: bool, name: str = "the prompt") -> list[int]:
        if self.tokenizer is None:
            raise LazyLLMError("this bundle has no tokenizer, so it takes only token ids, from Python")
        if len(text) > (limit := max_prompt_characters(self._shape.max_context)):
            raise PromptTooLongError(
                f"{name} has {len(text)} characters, and the limit is {limit} "
                f"for this bundle's context of {self._shape.max_context} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LazyLLMError(f"{name} is not valid Unicode at character {error.start}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _checked(self, token_ids: Sequence[Any], name: str = "the prompt") -> list[int]:
        if not token_ids:
            raise LazyLLMError(f"{name} is empty once tokenised")
        if len(token_ids) > self._shape.max_context:
            raise PromptTooLongError(
                f"{name} has {len(token_ids)} tokens, but this bundle's context holds {self._shape.max_context}"
            )
        for index, token in enumerate(token_ids):
            if isinstance(token, bool) or not isinstance(token, int | Integral):
                raise LazyLLMError(f"item {index} of the prompt is {reprlib.repr(token)}, not a token id")
            if not 0 <= int(token) < self._shape.vocab_size:
                raise LazyLLMError(
                    f"token id {token} at index {index} is outside the vocabulary (0 to {self._shape.vocab_size - 1})"
                )
        return [int(token) for token in token_ids]


def _load_tokenizer(bundle: Bundle) -> Tokenizer:
    path = bundle.path("tokenizer.json")
    text = read_text(path, str(path), 2**28)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise bundle.damaged(f"{path.name} does not load ({error})") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
