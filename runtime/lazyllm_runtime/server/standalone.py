"""Serve from this process, with uvicorn."""

import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.server.app import create_app
from lazyllm_runtime.server.service import Service
from lazyllm_runtime.server.settings import Settings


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
        server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, access_log=False, lifespan="off"))

        def stop(*_: object) -> None:
            server.should_exit = True

        def loaded(loading: Future[Model]) -> None:
            stop() if loading.exception() else announce(port)

        for number in signal.SIGTERM, signal.SIGINT:  # uvicorn raises the signal again when it has finished.
            signal.signal(number, stop)
        service.loading.add_done_callback(loaded)
        server.run([listener])
    service.loading.result().engine.close()
