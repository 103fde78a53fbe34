"""An id for each request, and a line of log that never holds its text."""

import logging
import re
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from urllib.parse import quote
from uuid import uuid4

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lazyllm_runtime.engine.generation import Generation

logger = logging.getLogger("lazyllm_runtime.requests")

ID_HEADER = "x-request-id"
CLIENT_LEFT = 499
_PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_PROBES = "/health", "/ready", "/metrics"
_LONGEST_PATH = 100


@dataclass
class LoggedRequest:
    id: str
    arrived: float = field(default_factory=perf_counter)
    prompts: Sequence[Generation] = ()
    """The first choice of each."""
    has_documents: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token_s: float | None = None
    failure: int | None = None
    """The status of an error that came after the headers had gone."""

    def route(self, generation: Generation) -> str:
        """With documents, the plan is only that of the last step, which joins their paths."""
        return "superposition" if self.has_documents else generation.prompt.plan.route

    def write(self, scope: Scope, status: int) -> None:
        fields = {
            "id": self.id,
            "method": _printable(scope["method"]),
            "path": _printable(scope["path"]),
            "status": self.failure or status,
        }
        if self.prompts:
            fields |= {
                "route": ",".join(dict.fromkeys(map(self.route, self.prompts))),
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.cached_tokens,
                "completion_tokens": self.completion_tokens,
            }
        if self.first_token_s is not None:
            fields["first_token_s"] = f"{self.first_token_s:.3f}"
        fields["total_s"] = f"{perf_counter() - self.arrived:.3f}"
        level = logging.ERROR if (self.failure or status) == 500 else logging.INFO
        if scope["path"] in _PROBES and status == 200:
            level = logging.DEBUG
        logger.log(level, "request %s", " ".join(f"{name}={value}" for name, value in fields.items()))


current_request: ContextVar[LoggedRequest] = ContextVar("current_request")


def request_id(scope: Scope) -> str:
    """The client's own, if it is safe in a log and in a header."""
    given = Headers(scope=scope).get(ID_HEADER, "")
    return given if _PLAIN_ID.fullmatch(given) else uuid4().hex


class RequestLog:
    """ASGI middleware. The line is written before the reply ends, so a client that has its answer can find it."""

    def __init__(self, app: ASGIApp, sends_id: bool) -> None:
        self._app, self._sends_id = app, sends_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, status, has_ended = LoggedRequest(request_id(scope)), 0, False

        async def noting(message: Message) -> None:
            nonlocal status, has_ended
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._sends_id:
                    MutableHeaders(scope=message)[ID_HEADER] = request.id
            elif has_ended := not message.get("more_body"):
                request.write(scope, status)
            await send(message)

        token = current_request.set(request)
        try:
            await self._app(scope, receive, noting)
        except Exception:
            request.failure = 500
            raise
        finally:
            current_request.reset(token)
            if not has_ended:
                request.write(scope, CLIENT_LEFT)


def _printable(text: str) -> str:
    return quote(text[:_LONGEST_PATH], errors="replace")
