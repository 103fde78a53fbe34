"""A streaming client that stops reading, against the server's own connections and an endless answer."""

import asyncio
import socket

import uvicorn

from lazyllm_runtime.server import standalone


async def stall(then):
    """`then` is given the server, and an event that is set when the application hears that its client has gone."""
    started, left = asyncio.Event(), asyncio.Event()

    async def endless(scope, receive, send):
        async def write():
            await send({"type": "http.response.start", "status": 200})
            while True:
                await send({"type": "http.response.body", "body": bytes(2**16), "more_body": True})
                started.set()
                await asyncio.sleep(0)

        writing = asyncio.create_task(write())
        while (await receive())["type"] != "http.disconnect":
            pass
        writing.cancel()
        left.set()

    server = uvicorn.Server(uvicorn.Config(endless, http=standalone._Connection, log_config=None, lifespan="off"))
    with standalone.listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        serving = asyncio.create_task(server.serve([listener]))
        async with asyncio.timeout(20):
            await started.wait()
            await then(server, left)
            server.should_exit = True
            await serving
    return left.is_set()


def test_it_loses_its_place(monkeypatch):
    monkeypatch.setattr(standalone, "READER_PATIENCE_S", 0.2)
    assert asyncio.run(stall(lambda server, left: left.wait()))


def test_it_does_not_hold_up_a_shutdown(monkeypatch):
    monkeypatch.setattr(standalone, "READER_PATIENCE_S", 3600)
    assert asyncio.run(stall(lambda server, left: asyncio.sleep(0.3)))
