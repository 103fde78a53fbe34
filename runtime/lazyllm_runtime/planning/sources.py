"""A prompt as the planner sees it: messages with roles, and a way to get its tokens without some of their text."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np

from lazyllm_runtime.cache.prefix_cache import shared_length
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.options import ChatOptions
from lazyllm_runtime.planning.spans import Span
from lazyllm_runtime.planning.turns import ASSISTANT, SYSTEM, TOOL, USER, TurnSplitter
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.text.chat import Messages
from lazyllm_runtime.text.detokeniser import token_texts
from lazyllm_runtime.text.prompts import Prompt, PromptEncoder

Removals = Mapping[int, Sequence[Span]]
"""By the index of a message, in order."""

_ROLES = {"developer": SYSTEM, "function": TOOL, "ipython": TOOL, SYSTEM: SYSTEM, ASSISTANT: ASSISTANT, TOOL: TOOL}
_WRITTEN_CALL = re.compile(r'"(?:arguments|parameters)":(.{0,4000})', re.DOTALL)


@dataclass(frozen=True)
class Message:
    role: str
    content: Span
    is_prunable: bool = True
    arguments: str = ""
    """Of a tool's result, those of its call, as JSON."""


class Source(ABC):
    token_ids: list[int]
    """Of all that was sent."""
    is_chat = False
    """Whether it came as messages. If not, spans count from the start of the whole text."""
    opens_a_reply = False
    """Whether the answer is a text of its own, and does not continue the prompt's."""

    @property
    @abstractmethod
    def messages(self) -> list[Message]: ...

    @abstractmethod
    def without(self, removals: Removals) -> list[int]: ...

    @abstractmethod
    def length_through(self, index: int) -> int:
        """In tokens, of the prompt as it was when that message was the last."""

    @property
    def has_unprunable_message(self) -> bool:
        return False

    def protecting(self, policy: Policy, token_ids: Sequence[int], removals: Removals) -> Policy:
        """With the ends of `token_ids`, which `removals` left, that no cut may drop."""
        return policy

    def may_drop(self, span: Span) -> bool:
        return True


class SourceReader:
    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder = encoder

    def read(self, prompt: Prompt | Source, reply_start: str = "", chat: ChatOptions | None = None) -> Source:
        """Checks and tokenises it, as `PromptEncoder.encode` does."""
        if isinstance(prompt, Source):
            return prompt
        token_ids = self.encoder.encode(prompt, reply_start, chat)
        if isinstance(prompt, str):
            return _String(self, token_ids, prompt, reply_start)
        if isinstance(prompt[0], Mapping):
            return _Chat(self.encoder, token_ids, cast(Messages, prompt), reply_start, chat or {})
        return _TokenIds(self, token_ids)

    def message_ends(self, token_ids: list[int]) -> list[int]:
        """In tokens, however the prompt came."""
        texts = token_texts(self.encoder.tokenizer, token_ids)
        ends = np.array(self.splitter.message_ends("".join(texts)))
        found: list[int] = np.cumsum([*map(len, texts)]).searchsorted(ends, "right").tolist()
        return found

    @cached_property
    def splitter(self) -> TurnSplitter:
        return TurnSplitter(self.encoder.render)


class _Chat(Source):
    """What stays is rendered afresh, so the template's markers and the calls cannot be harmed."""

    is_chat = True

    def __init__(
        self, encoder: PromptEncoder, token_ids: list[int], sent: Messages, reply_start: str, chat: ChatOptions
    ) -> None:
        self._encoder, self.token_ids, self._reply_start, self._chat = encoder, token_ids, reply_start, chat
        self._sent, self.opens_a_reply = sent, not (reply_start or chat.get("continue_final_message"))

    @cached_property
    def messages(self) -> list[Message]:
        found: list[Message] = []
        calls, of_every_call, marked = dict[str, str](), "", set(self._marked)
        for message in self._encoder.normalised(self._sent):
            if own := message.get("tool_calls"):
                calls = {str(call.get("id", place)): _arguments(call) for place, call in enumerate(own)}
                of_every_call = " ".join(calls.values())
            role = _ROLES.get(message["role"], USER)
            arguments = calls.get(str(message.get("tool_call_id")), of_every_call) if role == TOOL else ""
            is_being_written = role == ASSISTANT and len(found) == len(self._sent) - 1
            is_prunable = len(found) not in marked and not is_being_written
            found.append(Message(role, Span.of(message.get("content") or ""), is_prunable, arguments))
        return found

    def without(self, removals: Removals) -> list[int]:
        return self._encoder.encode(self._edited(removals), self._reply_start, self._chat)

    def length_through(self, index: int) -> int:
        if index < len(self._sent) - 1:
            with suppress(LazyLLMError):  # If the template refuses it, it was never sent.
                return len(self._encoder.encode(self._sent[: index + 1], self._reply_start, self._chat))
        return len(self.token_ids)

    @cached_property
    def _marked(self) -> list[int]:
        """The messages that are not to be pruned."""
        return [index for index, each in enumerate(self._sent) if each.get("prune") is False]

    @property
    def has_unprunable_message(self) -> bool:
        return bool(self._marked)

    def protecting(self, policy: Policy, token_ids: Sequence[int], removals: Removals) -> Policy:
        first, last = self._protected_ends(token_ids, removals)
        return replace(
            policy, protect_first=max(first, policy.protect_first), protect_last=max(last, policy.protect_last)
        )

    def _protected_ends(self, token_ids: Sequence[int], removals: Removals) -> tuple[int, int]:
        """They hold the definitions of tools, and each message that is not to be pruned joins the nearer end.

        Wherever the template puts a thing, it lies where the prompt would differ without it.
        """
        messages, given = self._edited(removals), np.array(token_ids)

        def differing(messages: Messages, chat: ChatOptions) -> tuple[int, int]:
            other = np.array(self._encoder.encode(messages, self._reply_start, chat))
            return shared_length(given, other), len(given) - shared_length(given[::-1], other[::-1])

        def extent(indices: Collection[int]) -> tuple[int, int]:
            blanked = [{**each, "content": "~"} if index in indices else each for index, each in enumerate(messages)]
            return differing(blanked, self._chat)

        first = differing(messages, self._chat | {"tools": None})[1] if self._chat.get("tools") else 0
        if not (marked := self._marked):
            return first, 0
        ends = np.cumsum([0, *(len(str(each.get("content"))) for each in messages)])
        gaps = [ends[after] - ends[before + 1] for before, after in pairwise([-1, *marked, len(messages)])]
        widest = int(np.argmax(gaps))  # The cuts work there.
        first = max(first, extent(set(marked[:widest]))[1]) if widest else first
        return first, len(given) - extent(set(marked[widest:]))[0] if widest < len(marked) else 0

    def _edited(self, removals: Removals) -> Messages:
        return [
            {**message, "content": _cut(removals[index][0].whole, removals[index])} if removals.get(index) else message
            for index, message in enumerate(self._sent)
        ]


class _Rendered(Source):
    """Text that may hold a chat's markers."""

    _text: str

    def __init__(self, reader: SourceReader, token_ids: list[int]) -> None:
        self._reader, self._encoder, self.token_ids = reader, reader.encoder, token_ids

    @cached_property
    def messages(self) -> list[Message]:
        turns, found, arguments = self._reader.splitter.split(Span.of(self._text)), [], ""
        for index, (role, content) in enumerate(turns):
            call = _WRITTEN_CALL.search(content.text) if role == ASSISTANT else None
            arguments = call[1] if call else arguments
            is_quoted = role == TOOL and '"' in content.whole[content.start - 1 : content.start + 1]
            is_prunable = not (call or is_quoted) and (role != ASSISTANT or index < len(turns) - 1)
            found.append(Message(role, content, is_prunable, arguments if role == TOOL else ""))
        return found if len(found) == 1 or found[-1].content else found[:-1]

    def length_through(self, index: int) -> int:
        if index == len(self.messages) - 1:
            return len(self.token_ids)
        return len(self.without({index: [Span(self.messages[index].content.stop, self.messages[-1].content.stop, "")]}))

    def may_drop(self, span: Span) -> bool:
        return not self._encoder.spells_control_token(span.text)


class _String(_Rendered):
    def __init__(self, reader: SourceReader, token_ids: list[int], text: str, reply_start: str) -> None:
        super().__init__(reader, token_ids)
        self._text, self._reply_start = text, reply_start

    def without(self, removals: Removals) -> list[int]:
        return self._encoder.encode(_cut(self._text, _in_order(removals)), self._reply_start)


class _TokenIds(_Rendered):
    @cached_property
    def _texts(self) -> list[str]:
        return token_texts(self._encoder.tokenizer, self.token_ids)

    @cached_property
    def _text(self) -> str:  # type: ignore[override]
        return "".join(self._texts)

    def without(self, removals: Removals) -> list[int]:
        """The caller's own tokens stay. Only one that lies across the edge of a removal is spelt anew."""
        stays = np.ones(len(self._text), bool)
        for span in _in_order(removals):
            stays[span.start : span.stop] = False
        kept, waiting, start, flags = list[int](), list[int](), 0, stays.tolist()
        for token, text in zip(self.token_ids, self._texts, strict=True):
            waiting.append(token)
            if text:  # The bytes of one character go together.
                own = flags[start : start + len(text)]
                if all(own):
                    kept += waiting
                elif any(own):
                    kept += self._respelt("".join(each for each, stays in zip(text, own, strict=True) if stays))
                waiting, start = [], start + len(text)
        return kept + waiting

    def _respelt(self, text: str) -> list[int]:
        tokenizer = self._encoder.tokenizer
        return tokenizer.encode(text, add_special_tokens=False).ids if tokenizer else []


def _arguments(call: Mapping[str, Any]) -> str:
    arguments = call["function"].get("arguments") or ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _in_order(removals: Removals) -> list[Span]:
    return sorted(span for spans in removals.values() for span in spans)


def _cut(text: str, spans: Sequence[Span]) -> str:
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(text)]
    return "".join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
