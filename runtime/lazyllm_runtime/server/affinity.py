"""Send a chat's turn to the replica that served the turn before, and so holds its prefix.

Ray's router sees a request's headers, but not its body. So middleware in Ray's proxy puts hashes of the chat's starts
in the session header, and the router remembers where each whole request went.
"""

import asyncio
import hashlib
import json
from collections import OrderedDict, deque
from contextlib import suppress
from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lazyllm_runtime.server.request_log import ID_HEADER, request_id

_SESSION_HEADER = "x-session-id"
_CHAT_PATHS = "/v1/chat/completions", "/v1/responses"
_MOST_BODY_BYTES, _BODY_PATIENCE_S = 2**23, 5
"""A larger or slower request is routed by load alone. The replica has the limits."""
_MOST_KEYS, _KEY_LENGTH, _MOST_REMEMBERED = 64, 64, 2**16


class ChatRouter(ConsistentHashRouter):
    """A new chat goes to the least busy of the replicas that Ray's hash ring gives it."""

    def initialize_state(self, **kwargs: Any) -> None:
        super().initialize_state()
        self._slack: int = kwargs["slack"]
        """A chat moves once its replica has this many more requests than another."""
        self._homes: OrderedDict[str, ReplicaID] = OrderedDict()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """In ranks. Ray takes the least busy of the first rank that has room."""
        on_the_ring = [each for (each,) in await super().choose_replicas(candidate_replicas, pending_request)]
        ranks, loads = [on_the_ring, candidate_replicas], self.replica_queue_len_cache
        homes = (self._homes.get(key) for key in reversed(_keys_of(pending_request)))
        if home := next((self.curr_replicas[each] for each in homes if each in self.curr_replicas), None):
            least = min(loads.get(each.replica_id) or 0 for each in candidate_replicas)
            if (loads.get(home.replica_id) or 0) < least + self._slack:
                return [[home], *ranks]
        return ranks

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        for key in _keys_of(pending_request)[-1:]:
            self._homes[key] = replica_id
            self._homes.move_to_end(key)
        if len(self._homes) > _MOST_REMEMBERED:
            self._homes.popitem(last=False)


def _keys_of(request: PendingRequest | None) -> list[str]:
    session = request.metadata.session_id if request else None
    return [key[:_KEY_LENGTH] for key in (session or "").split(",") if key]


def chat_keys(body: bytes) -> list[str]:
    """For each of the last messages, a hash of the chat up to it. Nothing if the body is not a chat."""
    try:
        request = json.loads(body)
        messages = request.get("messages") or request["input"]
        digest = hashlib.sha256(json.dumps([request.get("cache_salt"), request.get("instructions")]).encode())
        keys = []
        for message in [{"role": "user", "content": messages}] if isinstance(messages, str) else messages:
            content = message.get("content")
            parts = [each.get("text", each) for each in content] if isinstance(content, list) else [content]
            digest.update(json.dumps([message.get("role"), parts]).encode())
            keys.append(digest.hexdigest()[:16])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return keys[-_MOST_KEYS:]


class _Labelling:
    """It also replaces an id that is unfit, before Ray's proxy copies that into the reply."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        read: deque[Message] = deque()
        if scope["type"] == "http":
            fit_id, headers = request_id(scope), MutableHeaders(scope=scope)
            headers[ID_HEADER] = fit_id
            if scope["path"] in _CHAT_PATHS and _SESSION_HEADER not in headers:
                headers[_SESSION_HEADER] = ",".join(await asyncio.to_thread(chat_keys, await _body(receive, read)))

        async def receive_again() -> Message:
            return read.popleft() if read else await receive()

        await self._app(scope, receive_again, send)


async def _body(receive: Receive, read: deque[Message]) -> bytes:
    """Or nothing, if it is too large or too slow. `read` gets the messages that were taken."""
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(_BODY_PATIENCE_S):
            while len(body) <= _MOST_BODY_BYTES:
                read.append(message := await receive())
                body += message.get("body", b"")
                if not message.get("more_body"):
                    return bytes(body)
    return b""


def middleware() -> list[Middleware]:
    """For RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    return [Middleware(_Labelling)]
