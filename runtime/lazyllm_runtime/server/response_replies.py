"""The body of a response and its events. A whole response is what its stream would have built."""

from collections.abc import Iterator, Sequence
from itertools import count
from time import time
from uuid import uuid4

from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.model import Model
from lazyllm_runtime.results import Chunk, Completion, ToolCall
from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import CompletionRequest
from lazyllm_runtime.server.replies import Json, Reply, documents_used, event, tool_call
from lazyllm_runtime.server.response_request import ResponseRequest

Events = Iterator[tuple[str, Json]]
"""Each has its type, less `response.`. Its fields may change once the next is asked for."""

_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}


def reply_to(request: CompletionRequest, name: str, model: Model, generations: Sequence[Generation]) -> Reply:
    if isinstance(request, ResponseRequest):
        return ResponseReply(request, name, model, generations)
    return Reply(request, name, model, generations)


class ResponseReply(Reply):
    def __init__(self, request: ResponseRequest, name: str, model: Model, generations: Sequence[Generation]) -> None:
        super().__init__(request, name, model, generations)
        self._items, self._output, self._numbers = request.items, list[Json](), count()
        self._open: Json | None = None
        """The thought or message that is being written."""
        self._texts, self._logprobs = list[str](), list[Json]()
        self._waiting_logprobs: list[Json] = []
        """Of tokens whose text has not come yet."""
        self._response: Json = {
            "id": f"resp_{uuid4().hex}",
            "object": "response",
            "created_at": int(time()),
            "model": name,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["usage", "error", "incomplete_details", "completed_at", "previous_response_id"]),
            **{"store": False, "background": False, "truncation": "disabled"},
            **request.repeated,
        }

    def add(self, index: int, chunk: Chunk) -> Chunk:
        for _ in self._advance(chunk):
            pass
        return chunk

    def whole(self) -> Json:
        return self._response

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        return (self._event(*each) for each in self._advance(chunk))

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", {"response": self._response})

    def _event(self, kind: str, fields: Json) -> str:
        content = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\n{event(content)}"

    def _advance(self, chunk: Chunk) -> Events:
        if not self._lengths[0]:
            yield from ((kind, {"response": self._response}) for kind in ("created", "in_progress"))
        super().add(0, chunk)
        self._waiting_logprobs += self._entries([chunk.logprob] if chunk.logprob else [])
        if chunk.reasoning:
            yield from self._write("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._write("message", chunk.text)
        for call in chunk.tool_calls:
            yield from self._call(call)
        if chunk.reasoning or chunk.text or chunk.tool_calls:
            self._waiting_logprobs = []
        if chunk.completion:
            yield from self._finish(chunk.completion)

    def _write(self, kind: str, text: str) -> Events:
        if not self._open or self._open["type"] != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._add(kind, {"content": [], **own})
            self._open, self._texts, self._logprobs = self._output[-1], [], []
            yield "content_part.added", {**self._place(), "content_index": 0, "part": self._part(kind)}
        logprobs = {"logprobs": self._waiting_logprobs} if kind == "message" else {}
        self._texts.append(text)
        self._logprobs += self._waiting_logprobs
        if text:
            yield f"{_PARTS[kind]}.delta", {**self._place(), "content_index": 0, "delta": text, **logprobs}

    def _call(self, call: ToolCall) -> Events:
        written = tool_call(call)
        yield from self._add("function_call", {"call_id": written["id"], "name": call.name, "arguments": ""})
        arguments = self._output[-1]["arguments"] = written["function"]["arguments"]
        yield "function_call_arguments.delta", {**self._place(), "delta": arguments}
        yield "function_call_arguments.done", {**self._place(), "name": call.name, "arguments": arguments}
        yield self._done("completed")

    def _finish(self, completion: Completion) -> Events:
        status = "incomplete" if completion.finish_reason == "length" else "completed"
        if not (completion.text or completion.tool_calls or (completion.reasoning and status == "incomplete")):
            yield from self._write("message", "")  # Clients take a response with no message for a turn to repeat.
        yield from self._close(status)
        ending = (
            {"completed_at": int(time())}
            if status == "completed"
            else {"incomplete_details": {"reason": "max_output_tokens"}}
        )
        self._response |= {"status": status, "usage": self._response_usage(), **ending, **documents_used(completion)}
        yield status, {"response": self._response}

    def _add(self, kind: str, fields: Json) -> Events:
        yield from self._close("completed")
        self._output.append(
            {"id": f"{_ID_PREFIXES[kind]}_{uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        )
        yield "output_item.added", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _close(self, status: str) -> Events:
        if item := self._open:
            part, place = self._part(item["type"]), {**self._place(), "content_index": 0}
            item["content"], self._open = [part], None
            yield f"{part['type']}.done", place | {name: part[name] for name in ("text", "logprobs") if name in part}
            yield "content_part.done", place | {"part": part}
            yield self._done(status)

    def _done(self, status: str) -> tuple[str, Json]:
        self._output[-1]["status"] = status
        return "output_item.done", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _part(self, kind: str) -> Json:
        more = {"annotations": [], "logprobs": self._logprobs} if kind == "message" else {}
        return {"type": _PARTS[kind], "text": "".join(self._texts), **more}

    def _response_usage(self) -> Json:
        usage = self._usage()
        details = usage["prompt_tokens_details"]
        dropped = [{"item": self._items[each["message"]], "span": each["span"]} for each in details["dropped"]]
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": details | {"cache_write_tokens": 0, "dropped": dropped},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._thought_lengths[0]},
            "total_tokens": usage["total_tokens"],
        }
