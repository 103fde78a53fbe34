"""Read a blocking stream from asyncio."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Executor
from contextlib import suppress

from lazyllm_runtime.results import Chunk


async def in_background(
    worker: Executor, chunks: Iterator[Chunk], cancel: threading.Event
) -> AsyncGenerator[Chunk, None]:
    """`worker` runs ahead of the reader, so a slow one holds nobody up. Leaving early sets `cancel`."""
    loop = asyncio.get_running_loop()
    arrived: asyncio.Queue[Chunk | Exception] = asyncio.Queue()

    def drain() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            try:
                for chunk in chunks:
                    loop.call_soon_threadsafe(arrived.put_nowait, chunk)
            except Exception as error:
                loop.call_soon_threadsafe(arrived.put_nowait, error)

    job = worker.submit(drain)
    try:
        while not isinstance(item := await arrived.get(), Exception):
            yield item
            if item.completion:
                return
        raise item
    finally:
        cancel.set()
        job.cancel()
