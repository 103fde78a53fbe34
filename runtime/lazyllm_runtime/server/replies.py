"""The bodies of answers, whole and streamed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import time
from typing import Any, NamedTuple
from uuid import uuid4

from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.model import Model
from lazyllm_runtime.results import Answer, Chunk, Completion, Logprob, Stats, ToolCall
from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import CompletionRequest

Json = dict[str, Any]

MAX_ECHO_ENTRIES = 2**21
"""Prompt tokens x n x (1 + logprobs). Each is some 30 bytes of the reply."""


class _Echo(NamedTuple):
    text: str
    columns: Json
    end: int


def event(content: Json) -> str:
    """In ASCII, because some clients take U+2028 and its like for the end of a line."""
    return f"data: {json.dumps(content)}\n\n"


class Reply:
    """`generations` are its choices: `n` for each prompt in turn."""

    def __init__(self, request: CompletionRequest, name: str, model: Model, generations: Sequence[Generation]) -> None:
        if request.echo:
            _require_small_echo(generations, request.options.get("logprobs") or 0)
        self._request, self._model, self._generations = request, model, generations
        self._heading = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid4().hex}",
            "object": "chat.completion" + ".chunk" * request.stream if request.chat else "text_completion",
            "created": int(time()),
            "model": name,
        }
        self._completions: dict[int, Completion] = {}
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, the characters of its tokens so far."""
        self._echoes: dict[int, _Echo] = {}
        self._calls_sent, self._lengths, self._thought_lengths = ([0] * len(generations) for _ in range(3))

    @property
    def is_finished(self) -> bool:
        return len(self._completions) == len(self._generations)

    def add(self, index: int, chunk: Chunk) -> Chunk:
        if self._request.max_new_tokens == 0 and chunk.completion:  # Only the echo was asked for.
            nothing = replace(chunk.completion, text="", token_ids=[], finish_reason="length", logprobs=None)
            chunk = Chunk("", chunk.token_id, nothing)
        else:
            self._lengths[index] += 1
        if chunk.reasoning:
            self._thought_lengths[index] = self._lengths[index]
        if chunk.completion:
            self._completions[index] = chunk.completion
        return chunk

    def whole(self) -> Json:
        choices = []
        for index, completion in sorted(self._completions.items()):
            calls, logprobs = completion.tool_calls, completion.logprobs or []
            message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
            if completion.reasoning:
                message["reasoning_content"] = completion.reasoning
            if calls:
                message |= {"content": completion.text or None, "tool_calls": list(map(tool_call, calls))}
            said = (
                self._chat({"message": message}, logprobs)
                if self._request.chat
                else self._text(index, completion.text, logprobs)
            )
            choices.append({"index": index, **said, "finish_reason": completion.finish_reason})
        return {**self._heading, "choices": choices, "usage": self._usage(), **documents_used(self._completions[0])}

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        chunk, begins, chat = self.add(index, chunk), index not in self._offsets, self._request.chat
        logprobs = [chunk.logprob] if chunk.logprob else []
        if chat:
            if begins:
                self._offsets[index] = 0
                yield self._piece(index, self._chat({"delta": {"role": "assistant", "content": ""}}, None))
            if chunk.reasoning:
                yield self._piece(index, self._chat({"delta": {"reasoning_content": chunk.reasoning}}, None))
            if chunk.text or logprobs:
                yield self._piece(index, self._chat({"delta": {"content": chunk.text}}, logprobs))
            for call in chunk.tool_calls:
                delta = {"tool_calls": [{"index": self._calls_sent[index], **tool_call(call)}]}
                self._calls_sent[index] += 1
                yield self._piece(index, self._chat({"delta": delta}, None))
        elif chunk.text or logprobs or begins:
            yield self._piece(index, self._text(index, chunk.text, logprobs))
        if chunk.completion:
            ending: Json = {"delta": {}} if chat else {"text": ""}
            yield self._piece(index, {**ending, "logprobs": None}, chunk.completion)
        if self.is_finished:
            if self._request.stream_usage:
                yield event({**self._heading, "choices": [], "usage": self._usage()})
            yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        """The last event of a stream that has begun."""
        return event(error.body)

    def _piece(self, index: int, said: Json, ended: Completion | None = None) -> str:
        choice = {"index": index, **said, "finish_reason": ended and ended.finish_reason}
        usage = self._usage() if self._request.usage_in_every_chunk else None
        tail = {"usage": usage} if self._request.stream_usage or usage else {}
        return event({**self._heading, "choices": [choice], **tail, **documents_used(ended)})

    def _chat(self, said: Json, logprobs: Sequence[Logprob] | None) -> Json:
        return {**said, "logprobs": {"content": self._entries(logprobs), "refusal": None} if logprobs else None}

    def _entries(self, logprobs: Sequence[Logprob]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self._spelling(token),
                "logprob": logprob,
                "bytes": list(self._model.vocabulary.bytes_of(token)),
            }

        return [
            entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*rival) for rival in each.top.items()]}
            for each in logprobs
        ]

    def _text(self, index: int, text: str, logprobs: Sequence[Logprob]) -> Json:
        echo = self._echo(index) if self._request.echo and index not in self._offsets else None
        text = echo.text + text if echo else text
        start = self._offsets.setdefault(index, echo.end if echo else 0)
        if self._request.options.get("logprobs") is None:
            return {"text": text, "logprobs": None}
        columns, self._offsets[index] = self._table([(each.token_id, each) for each in logprobs], start)
        if echo:
            columns = {name: echo.columns[name] + column for name, column in columns.items()}
        return {"text": text, "logprobs": columns}

    def _echo(self, index: int) -> _Echo:
        """A prompt's choices share it."""
        number = index // self._request.n
        if number not in self._echoes:
            generation, prompt = self._generations[index], self._request.prompts[number]
            token_ids, tokenizer = generation.prompt.sent_ids.tolist(), self._model.encoder.tokenizer
            text = prompt if isinstance(prompt, str) else tokenizer.decode(token_ids) if tokenizer else ""
            scored = [] if self._request.options.get("logprobs") is None else token_ids
            entries = list(zip(scored, [None, *(generation.prompt_logprobs or ())], strict=False))
            self._echoes[number] = _Echo(text, *self._table(entries, 0))
        return self._echoes[number]

    def _table(self, entries: Sequence[tuple[int, Logprob | None]], offset: int) -> tuple[Json, int]:
        """With the offset of the token that would follow."""
        tokens, offsets = [self._spelling(token) for token, _ in entries], []
        for (token, _), spelling in zip(entries, tokens, strict=True):
            offsets.append(offset)
            offset += 0 if self._model.vocabulary.is_special(token) else len(spelling)
        columns = {
            "tokens": tokens,
            "token_logprobs": [each and each.logprob for _, each in entries],
            "top_logprobs": [each and self._rivals(each) for _, each in entries],
            "text_offset": offsets,
        }
        return columns, offset

    def _rivals(self, logprob: Logprob) -> dict[str, float]:
        """With the token itself. Of two that are spelt alike, the likelier stays."""
        rivals: dict[str, float] = {}
        for token, value in (logprob.top | {logprob.token_id: logprob.logprob}).items():
            rivals.setdefault(self._spelling(token), value)
        return rivals

    def _spelling(self, token: int) -> str:
        return self._model.vocabulary.bytes_of(token).decode(errors="replace")

    def _usage(self) -> Json:
        """Each prompt counts once. Until it has ended, only its length is known."""
        firsts = range(0, len(self._generations), self._request.n)
        stats = [self._completions[index].stats for index in firsts if index in self._completions]
        running = (self._generations[index] for index in firsts if index not in self._completions)
        prompt_tokens = sum(each.prompt_tokens for each in stats) + sum(len(each.prompt.sent_ids) for each in running)
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sum(self._lengths),
            "total_tokens": prompt_tokens + sum(self._lengths),
        }
        if any(self._thought_lengths):
            usage["completion_tokens_details"] = {"reasoning_tokens": sum(self._thought_lengths)}
        if self.is_finished:
            prompts = [self._generations[index].prompt for index in firsts]
            usage["prompt_tokens_details"] = {
                "cached_tokens": sum(map(cached_tokens, stats)),
                "route": ",".join(dict.fromkeys(each.route for each in stats)),
                "reason": "; ".join(dict.fromkeys(each.plan.reason for each in prompts if each.plan.reason)),
                "dropped": [
                    {"prompt": index, "message": each.message, "span": list(each.span)}
                    for index, prompt in enumerate(prompts)
                    for each in prompt.passages
                    if not each.kept
                ],
                "computed_share": round(
                    sum(each.prompt_computed * each.prompt_tokens for each in stats) / prompt_tokens, 4
                ),
            }
        return usage


def _require_small_echo(generations: Sequence[Generation], logprobs: int) -> None:
    if (entries := sum(len(each.prompt.sent_ids) for each in generations) * (1 + logprobs)) > MAX_ECHO_ENTRIES:
        message = f"with echo, prompt tokens x n x (1 + logprobs) is {entries}, and the limit is {MAX_ECHO_ENTRIES}"
        raise ApiError(400, message, "echo", "invalid_value")


def tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": uuid4().hex[:9], "type": "function", "function": function}  # Mistral's template wants nine.


def documents_used(completion: Completion | None) -> Json:
    return {"documents": completion.documents} if isinstance(completion, Answer) else {}


def cached_tokens(stats: Stats) -> int:
    """The work that the prefix cache saved, in whole tokens: one that had passed half the layers counts as half."""
    return stats.reused_tokens * stats.reused_layers // len(stats.prefill_tokens_per_layer)
