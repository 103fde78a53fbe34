"""Record calls as CUDA graphs once they repeat, and replay them."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

logger = logging.getLogger("lazyllm_runtime")

_MOST_GRAPHS = 128
_MOST_FAILURES = 3
"""In a row. One may come from something else in the process."""

_capturing = threading.Lock()
_failed: list[torch.cuda.CUDAGraph] = []
"""Never freed: that would free the cuBLAS workspace of the graphs that are still replayed."""


@contextmanager
def _without_collection() -> Iterator[None]:
    """If the collector frees an old CUDA graph on the capturing thread, the capture fails."""
    with _capturing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def capture_cuda_graph(run: Callable[[], None], pool_owner: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    """Record, without executing it, what `run` enqueues on the current stream."""
    _failed.append(graph := torch.cuda.CUDAGraph())
    # thread_local lets the other threads of a service go on using CUDA.
    graph.capture_begin(pool_owner.pool() if pool_owner else None, capture_error_mode="thread_local")
    try:
        run()
    finally:
        graph.capture_end()
    _failed.remove(graph)
    return graph


class Replays:
    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._seen: set[Hashable] = set()
        self._failures = 0
        # All graphs share the first one's memory pool, because torch does not reuse the pool of a graph that has gone.
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def __call__(self, key: Hashable, run: Callable[[], None]) -> None:
        """`run` may take nothing from the host but what `key` fixes."""
        if key in self._graphs:
            self._graphs[key].replay()
            return
        if len(self._graphs) == _MOST_GRAPHS:
            self._graphs.clear()  # All go together: freeing one frees the cuBLAS workspace that the others use.
            self._seen.clear()
        run()  # This does the step's work, and the set-up for new shapes that must not be captured.
        if key in self._seen and self._failures < _MOST_FAILURES:
            self._capture(key, run)
        self._seen.add(key)

    def _capture(self, key: Hashable, run: Callable[[], None]) -> None:
        try:
            with _without_collection():
                self._graphs[key] = graph = capture_cuda_graph(run, self._pool_owner)
            self._pool_owner, self._failures = self._pool_owner or graph, 0
        except Exception as error:  # The same call has just run, so only the capture is at fault.
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                logger.warning("decoding goes on without CUDA graphs, and more slowly, as captures fail: %s", error)
