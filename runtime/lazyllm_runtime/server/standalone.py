"""Serve from this process, with uvicorn."""

import asyncio
import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.server.app import create_app
from lazyllm_runtime.server.service import Service
from lazyllm_runtime.server.settings import Settings

READER_PATIENCE_S, _READER_PATIENCE_AT_SHUTDOWN_S = 30, 1


class _Connection(H11Protocol):
    """It is cut if its client stops reading, which frees the request's place and lets the server stop."""

    _patience_s: float = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._patience_s = READER_PATIENCE_S
        transport.set_write_buffer_limits(0)  # Or a short ending could wait for ever, with no pause to show it.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._deadline = self.loop.call_later(self._patience_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None

    def shutdown(self) -> None:
        self._patience_s = _READER_PATIENCE_AT_SHUTDOWN_S
        if self._deadline:
            self._deadline.cancel()
            self._deadline = self.loop.call_later(self._patience_s, self.transport.abort)
        super().shutdown()


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise LazyLLMError(f"cannot listen on port {port} of {host!r}: {error}; change --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a token would wait for an acknowledgement.
    return listener


def serve(settings: Settings, host: str, port: int, announce: Callable[[int], None]) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in flight have finished. `announce` is given the port."""
    with listen(host, port) as listener:
        service, port = Service(settings), listener.getsockname()[1]
        app = create_app(service)
        server = uvicorn.Server(
            uvicorn.Config(app, http=_Connection, log_config=None, access_log=False, lifespan="off")
        )

        def stop(*_: object) -> None:
            server.should_exit = True

        def loaded(loading: Future[Model]) -> None:
            stop() if loading.exception() else announce(port)

        for number in signal.SIGTERM, signal.SIGINT:  # uvicorn raises the signal again when it has finished.
            signal.signal(number, stop)
        service.loading.add_done_callback(loaded)
        server.run([listener])
    service.loading.result().close()
