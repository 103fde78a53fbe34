"""Turn a prompt into token ids that fit the model, or say why it does not."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from numbers import Integral
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.manifest import StoredFile
from lazyllm_runtime.errors import LazyLLMError, OptionError, PromptTooLongError, blaming, require_flag
from lazyllm_runtime.files import MAX_JSON_CHARACTERS, read_text
from lazyllm_runtime.options import ChatOptions
from lazyllm_runtime.text.chat import Messages, checked_messages, normalised_messages, render_chat, split_off_images
from lazyllm_runtime.text.content_parts import ends_in_image
from lazyllm_runtime.text.control_tokens import ControlTokens
from lazyllm_runtime.text.histories import acceptable
from lazyllm_runtime.text.thoughts import ThoughtForm, thought_form
from lazyllm_runtime.text.tool_templates import ToolTemplate, completed
from lazyllm_runtime.text.tools import checked_json, checked_tools
from lazyllm_runtime.vision.images import Picture
from lazyllm_runtime.vision.visual_prompt import VisualPrompt, with_pictures

Prompt = str | Sequence[int] | NDArray[np.integer[Any]] | Messages

_MOST_BYTES_AT_ONCE, _PART_CHARACTERS = 2**20, 2**15
_TOKENS_A_SEAM = 32
"""The most that cutting a text in two can add."""
_OWN_VARIABLES = "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"


def max_prompt_characters(max_context: int) -> int:
    """Far above any real text that fits, so that a huge prompt is refused before it is tokenised."""
    return max(2**20, 16 * max_context)


class PromptEncoder:
    def __init__(self, bundle: Bundle, special_tokens_in_messages: bool = False) -> None:
        self._shape, self._vision = bundle.manifest.shape, bundle.manifest.vision
        self._special_tokens = bundle.manifest.special_tokens
        self._listed_end_ids, self._trusts_messages = bundle.manifest.end_token_ids, special_tokens_in_messages
        self.tokenizer: Tokenizer | None = None
        self.tokenizer_file: StoredFile | None = None
        if "tokenizer.json" in bundle.manifest.files:
            self.tokenizer, self.tokenizer_file = _load_tokenizer(bundle), describe_file(bundle.path("tokenizer.json"))
        self._chat_template = None
        if "chat_template.jinja" in bundle.manifest.files:
            path = bundle.path("chat_template.jinja")
            self._chat_template = read_text(path, str(path), MAX_JSON_CHARACTERS)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template)

    @cached_property
    def end_token_ids(self) -> list[int]:
        """Configs often list another token than the one that the tokenizer or the chat template ends a turn with."""
        if self._controls is None:
            return self._listed_end_ids
        after_reply = self._controls.pattern.match(self._between_turns[-1].lstrip())
        calls = self.tool_template.call_format
        spellings = [
            *(self.thought.ends if self.thought and self.thought.ends else [after_reply and after_reply[0]]),
            *(calls.ends if calls else ()),
            self._special_tokens.get("eos_token") if self._listed_end_ids else "",
        ]
        found = (self._controls.ids[each] for each in spellings if each in self._controls.ids)
        return list(dict.fromkeys([*self._listed_end_ids, *found]))

    def spells_control_token(self, value: object) -> bool:
        return self._controls is not None and self._controls.are_spelt_in(value)

    def encode(self, prompt: Prompt, reply_start: str = "", chat: ChatOptions | None = None) -> list[int]:
        """`reply_start` follows a text prompt, or opens the model's turn in a chat."""
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(items, Sequence) or isinstance(items, bytes | bytearray):
            raise LazyLLMError(
                f"a prompt is a string, a list of token ids or a list of chat messages, not {type(prompt).__name__}"
            )
        if not items:
            raise LazyLLMError("the prompt is empty")
        if isinstance(items[0], Mapping):
            return self._encode_chat(items, chat or {}, reply_start)
        for name in (name for name in ChatOptions.__annotations__ if (chat or {}).get(name)):
            raise OptionError(f"{name} goes with chat messages, not with a plain prompt", name)
        if isinstance(items, str):
            start_token = self._special_tokens.get("bos_token")
            items = self._tokenize(
                items + reply_start, add_special_tokens=not (start_token and items.startswith(start_token))
            )
        return items if isinstance(items, VisualPrompt) else self._checked(items)

    def normalised(self, messages: Messages) -> list[dict[str, Any]]:
        return normalised_messages(messages, bool(self._vision))

    @cached_property
    def tool_template(self) -> ToolTemplate:
        return ToolTemplate(lambda messages, tools: self.render(messages, {"tools": tools}))

    @cached_property
    def thought(self) -> ThoughtForm | None:
        added = self.tokenizer.get_added_tokens_decoder().values() if self.tokenizer else ()
        return thought_form(self._chat_template or "", {each.content for each in added})

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        if not self._chat_template:
            raise LazyLLMError("this bundle has no chat template, or an empty one; give the prompt as plain text")
        variables = {**self._special_tokens, **(variables or {})}
        return render_chat(self._chat_template, messages, variables, in_parts=bool(self._vision))

    @property
    def writes_the_date(self) -> bool:
        """Such a template never gives the same tokens for long."""
        return "strftime_now" in (self._chat_template or "")

    def around(self, preamble: str) -> tuple[list[int], str]:
        """The tokens that open a prompt with `preamble`, and the text that closes it: a user's turn, if it can."""
        text, name = preamble + "\n\n", "the preamble"
        if not self._chat_template:
            whole, bare = (self._tokenize(text, added, name) for added in (True, False))
            start = next((whole[:at] for at in range(len(whole)) if whole[at:][: len(bare)] == bare), [])
            return self._checked(
                start + self.piece(text, name) if self.spells_control_token(text) else whole, name
            ), "\n"
        mark = uuid4().hex

        def halves(text: str) -> tuple[str, ...]:
            return self.render([{"role": "user", "content": text + mark}]).partition(mark)[::2]

        return self._checked(self._tokenize_framed(text, lambda text: halves(text)[0], name), name), halves(text)[1]

    def piece(self, text: str, name: str = "the prompt") -> list[int]:
        """A user's text, from the middle of a prompt. Errors call it `name`."""
        return self._checked(self._tokenize_framed(text, str, name), name)

    def template_piece(self, text: str) -> list[int]:
        return self._checked(self._tokenize(text, add_special_tokens=False))

    @cached_property
    def _between_turns(self) -> list[str]:
        """What the template writes before a user's text, between that and the reply, and after the reply."""
        mark = uuid4().hex
        with suppress(LazyLLMError):
            pieces = self.render([{"role": role, "content": mark} for role in ("user", "assistant", "user")]).split(
                mark
            )
            if len(pieces) == 4:
                return pieces[:3]
        return [""]

    @cached_property
    def _controls(self) -> ControlTokens | None:
        return self.tokenizer and ControlTokens(self.tokenizer, "\n".join(self._between_turns))

    def _encode_chat(self, messages: Messages, chat: ChatOptions, reply_start: str) -> list[int]:
        messages, images = split_off_images(messages, bool(self._vision))
        token_ids = self._checked(self._tokenize_chat(messages, chat, reply_start))
        if not images:
            return token_ids
        assert self._vision and self.tokenizer
        pictures = [Picture(part, f"image {number}") for number, part in enumerate(images, 1)]
        prompt = with_pictures(token_ids, pictures, self._vision, self.tokenizer, self._shape.max_context)
        self._checked(prompt)
        return prompt

    def _tokenize_chat(self, messages: Messages, chat: ChatOptions, reply_start: str) -> list[int]:
        messages, variables = checked_messages(messages), self._template_variables(chat)
        if (tools := checked_tools(chat.get("tools"))) or any(_is_of_tools(each) for each in messages):
            messages, variables["tools"] = self.tool_template.adapted(messages, tools)
        if not chat.get("continue_final_message"):
            return self._tokenize_turns((messages, variables), lambda given: self._render_history(*given) + reply_start)
        if ends_in_image(messages[-1]["content"]):
            raise LazyLLMError("the final message ends in an image, so it cannot be continued")
        mark = uuid4().hex
        messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{mark} "}]

        def up_to_the_mark(given: tuple[Messages, Mapping[str, Any]]) -> str:
            text, found, rest = self._render_history(*given).rpartition(mark)
            if not found:
                raise LazyLLMError("the chat template leaves out the final message, so it cannot be continued")
            return text if rest.startswith(" ") else text.rstrip()  # This template trims its messages.

        return self._tokenize_turns((messages, variables), up_to_the_mark)

    def _render_history(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """A chat that the template takes is never changed."""
        if any(each.get("tool_calls") for each in messages):
            messages = self.tool_template.with_calls_written(messages)
        try:
            return self.render(messages, variables)
        except LazyLLMError:
            fuller = {**variables, "tools": completed(variables.get("tools"))}
            for given in (variables, fuller) if variables.get("tools") else (variables,):
                if chat := acceptable(messages, partial(self._renders, variables=given)):
                    return self.render(chat, given)
            raise

    def _renders(self, messages: Messages, variables: Mapping[str, Any]) -> bool:
        with suppress(LazyLLMError):
            return bool(self.render(messages, variables))
        return False

    def _tokenize_turns(self, chat: Any, frame: Callable[[Any], str]) -> list[int]:
        """A vision model's template may leave the start token to the tokenizer."""
        token_ids = self._tokenize_framed(chat, frame)
        start = self._tokenize("", add_special_tokens=True)[:1] if self._vision else []
        return token_ids if token_ids[: len(start)] == start else start + token_ids

    def _template_variables(self, chat: ChatOptions) -> dict[str, Any]:
        continues, opens_reply = (
            None if chat.get(name) is None else require_flag(name, chat.get(name))
            for name in ("continue_final_message", "add_generation_prompt")
        )
        if continues and opens_reply:
            raise OptionError("continue_final_message cannot go with add_generation_prompt", "add_generation_prompt")
        with blaming("chat_template_kwargs"):
            given = chat.get("chat_template_kwargs")
            variables = checked_json("chat_template_kwargs", {} if given is None else given, MAX_JSON_CHARACTERS)
            if not isinstance(variables, dict):
                raise LazyLLMError(f"chat_template_kwargs must be an object, not {reprlib.repr(variables)}")
            for name in variables.keys() & {*_OWN_VARIABLES, *self._special_tokens}:
                raise LazyLLMError(f"chat_template_kwargs cannot set {name!r}")
        return variables | {"add_generation_prompt": not continues and opens_reply is not False}

    def _tokenize_framed(self, content: Any, frame: Callable[[Any], str], name: str = "the prompt") -> list[int]:
        """Only what `frame` puts around the content may hold control tokens."""
        text = frame(content)
        self._require_tokenisable(text, name)
        if self._trusts_messages or self._controls is None or not self._controls.are_spelt_in(content):
            return self._tokenize(text, add_special_tokens=False, name=name)
        self._require_room_if_long(text, name)
        return self._controls.encode(frame(self._controls.hide(content)))

    def _tokenize(self, text: str, add_special_tokens: bool, name: str = "the prompt") -> list[int]:
        tokenizer = self._require_tokenisable(text, name)
        self._require_room_if_long(text, name)
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _require_tokenisable(self, text: str, name: str) -> Tokenizer:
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
        return self.tokenizer

    def _require_room_if_long(self, text: str, name: str) -> None:
        """Tokenising takes some hundred bytes a token, so a long text is first counted in parts."""
        if self.tokenizer is None or len(text.encode()) <= _MOST_BYTES_AT_ONCE:
            return
        least, context = 0, self._shape.max_context
        for start in range(0, len(text), _PART_CHARACTERS):
            least += len(self.tokenizer.encode(text[start : start + _PART_CHARACTERS])) - _TOKENS_A_SEAM
            if least > context:
                raise PromptTooLongError(f"{name} has over {least} tokens, but this bundle's context holds {context}")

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


def _is_of_tools(message: Mapping[str, Any]) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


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
