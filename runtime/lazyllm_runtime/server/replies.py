"""The bodies of answers, whole and streamed."""

import json
from collections.abc import Iterator
from time import time
from typing import Any
from uuid import uuid4

from lazyllm_runtime.results import Chunk, Completion, Stats
from lazyllm_runtime.server.completion_request import CompletionRequest


def event(content: dict[str, Any]) -> str:
    """In ASCII, because some clients take U+2028 and its like for the end of a line."""
    return f"data: {json.dumps(content)}\n\n"


class Reply:
    def __init__(self, request: CompletionRequest, model_name: str) -> None:
        self._request, self._begun = request, False
        self._heading = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid4().hex}",
            "object": "chat.completion" + ".chunk" * request.stream if request.chat else "text_completion",
            "created": int(time()),
            "model": model_name,
        }

    def whole(self, completion: Completion) -> dict[str, Any]:
        message = {"role": "assistant", "content": completion.text, "refusal": None}
        said = {"message": message} if self._request.chat else {"text": completion.text}
        return self._with_choice(said, completion.finish_reason) | {"usage": _usage(completion)}

    def events(self, chunk: Chunk) -> Iterator[str]:
        if self._request.chat and not self._begun:
            yield self._piece("", role="assistant")
        if chunk.text or not (self._begun or self._request.chat):
            yield self._piece(chunk.text)
        self._begun = True
        if chunk.completion:
            yield self._piece(None, chunk.completion.finish_reason)
            if self._request.stream_usage:
                yield event({**self._heading, "choices": [], "usage": _usage(chunk.completion)})
            yield "data: [DONE]\n\n"

    def _piece(self, text: str | None, finish_reason: str | None = None, **delta: str) -> str:
        said = (
            {"delta": {} if text is None else {**delta, "content": text}}
            if self._request.chat
            else {"text": text or ""}
        )
        return event(self._with_choice(said, finish_reason) | ({"usage": None} if self._request.stream_usage else {}))

    def _with_choice(self, said: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        return {**self._heading, "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}


def _usage(completion: Completion) -> dict[str, Any]:
    stats, generated = completion.stats, len(completion.token_ids)
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": stats.prompt_tokens + generated,
        "prompt_tokens_details": {
            "cached_tokens": cached_tokens(stats),
            "route": stats.route,
            "computed_share": round(stats.prompt_computed, 4),
        },
    }


def cached_tokens(stats: Stats) -> int:
    """The work that the prefix cache saved, in whole tokens: one that had passed half the layers counts as half."""
    return stats.reused_tokens * stats.reused_layers // len(stats.prefill_tokens_per_layer)
