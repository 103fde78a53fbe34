"""One request over HTTP: its body, its answer, and a client that leaves."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import read_request, read_tokenize
from lazyllm_runtime.server.replies import Reply
from lazyllm_runtime.server.request_log import CLIENT_LEFT
from lazyllm_runtime.server.response_request import in_response_terms, read_response_request
from lazyllm_runtime.server.service import Chunks, Service

Route = Literal["completions", "chat", "responses", "tokenize"]

_BODY_PATIENCE_S = 30
_LINGER_S = 2
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(content), status, headers, "application/json")


class Exchange(Response):
    """The status line waits for the first token, so that whatever goes wrong before it has its own status."""

    def __init__(self, service: Service, route: Route) -> None:
        super().__init__()
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send, self._status = scope, receive, send, CLIENT_LEFT
        try:
            body = await self._body()
            answering, leaving = asyncio.create_task(self._answer(body)), asyncio.create_task(self._client_leaves())
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
            if answering.done():
                answering.result()
        except ClientDisconnect:
            pass
        except ApiError as error:
            self._status = error.status
            await self._refuse(in_response_terms(error) if self._route == "responses" else error)
        except Exception:
            self._status = 500
            raise
        finally:
            if self._route != "tokenize":
                self._service.metrics.requests.labels(self._status).inc()

    async def _body(self) -> bytes:
        request, limit, body = Request(self._scope, self._receive), self._service.settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the request body is over the limit of {limit} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_PATIENCE_S):
                async for part in request.stream():
                    body += part
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the request body did not arrive within {_BODY_PATIENCE_S} s") from None
        return bytes(body)

    async def _answer(self, body: bytes) -> None:
        service = self._service
        if self._route == "tokenize":
            tokens = await service.tokenize(
                *await asyncio.to_thread(read_tokenize, body, service.settings, service.manifest)
            )
            context = service.manifest.shape.max_context
            return await self._reply(json_response({"count": len(tokens), "max_model_len": context, "tokens": tokens}))
        read = (
            read_response_request if self._route == "responses" else partial(read_request, chat=self._route == "chat")
        )
        request = await asyncio.to_thread(read, body, settings=service.settings, manifest=service.manifest)
        # The place is free before the end is sent, and so before the client can ask again.
        async with service.answering(request) as (reply, chunks):
            if request.stream:
                ending = await self._stream(reply, chunks)
            else:
                async for index, chunk in chunks:
                    reply.add(index, chunk)
        if request.stream:
            return await self._write(ending.encode(), more=False)
        await self._reply(await asyncio.to_thread(lambda: json_response(reply.whole())))

    async def _reply(self, response: Response) -> None:
        self._status = 200
        await response(self._scope, self._receive, self._send)

    async def _stream(self, reply: Reply, chunks: Chunks) -> str:
        """Returns the last events, unsent."""
        events = "".join(reply.events(*await anext(chunks)))
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not reply.is_finished:
                await self._write(events.encode(), more=True)
                events = "".join(reply.events(*await anext(chunks)))
        except ApiError as error:
            self._status = error.status
            return reply.failure(error)
        self._status = 200
        return events

    async def _refuse(self, error: ApiError) -> None:
        response = json_response(error.body, error.status, error.headers)
        await self._send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
        await self._write(bytes(response.body), more=True)
        if error.status == 413:  # A client that is still sending would otherwise see only a broken connection.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    while (await self._receive()).get("more_body"):
                        pass
        await self._write(b"", more=False)

    async def _write(self, content: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": content, "more_body": more})

    async def _client_leaves(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
