"""Each engine has a process of its own, so that no other's memory, threads or libraries count against it."""

import importlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from lazyllm_runtime import LazyLLMError, Policy
from lazyllm_runtime.engine.request import Logits
from lazyllm_tools.bench.engines import Engine

TUNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
"""Without it torch can spend half its time in page faults. With it, no process gives memory back."""


@dataclass(frozen=True)
class Run:
    first_token_s: float
    overall_s: float
    token_ids: list[int]
    acceptance: float | None = None
    """Ours only: the share of drafted tokens that were right."""

    @property
    def decode_rate(self) -> float:
        return (len(self.token_ids) - 1) / (self.overall_s - self.first_token_s)


@dataclass(frozen=True)
class LoadRun:
    seconds: float
    token_times_s: list[list[float]]
    """For each request, from when it was sent."""


def timed(tokens: Iterator[int]) -> Run:
    started = perf_counter()
    arrivals = []
    try:
        while True:
            arrivals.append((next(tokens), perf_counter() - started))
    except StopIteration as end:
        return Run(arrivals[0][1], arrivals[-1][1], [token for token, _ in arrivals], end.value)


class Loaded:
    def __init__(self, engine: Engine, threads: int, capacity: int) -> None:
        library, *_ = (importlib.import_module(name) for name in engine.modules)
        started = perf_counter()
        self._engine, self._generate = engine, engine.load(threads, capacity)
        self._load_s, self._version = perf_counter() - started, str(library.__version__)

    def describe(self) -> tuple[float, str, str]:
        return self._load_s, self._version, self._engine.precision()

    def run(self, prompt: list[int], count: int, policy: Policy | None) -> Run:
        return timed(self._generate(prompt, count, policy))

    def run_load(self, prompts: list[list[int]], clients: int, count: int, policy: Policy | None) -> LoadRun:
        def ask(prompt: list[int]) -> list[float]:
            sent = perf_counter()
            return [perf_counter() - sent for _ in self._generate(prompt, count, policy)]

        started = perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            times = list(pool.map(ask, prompts))
        return LoadRun(perf_counter() - started, times)

    def peak_bytes(self) -> int:
        """Not getrusage, whose figure starts at that of the parent process."""
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class Unloaded:
    def __init__(self, engine: Engine, threads: int) -> None:
        self._engine, self._threads = engine, threads

    def logits_along(self, prompt: list[int], reply: list[int]) -> list[Logits]:
        return [np.array(each, np.float32) for each in self._engine.logits_along(self._threads, prompt, reply)]


Call = Callable[..., Any]
"""(method, *arguments) -> what the method returns"""


@contextmanager
def in_worker(environment: Mapping[str, str], kind: type, *arguments: Any) -> Iterator[Call]:
    """Makes a `kind` in a new process. Whatever goes wrong there is a LazyLLMError here."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
    original = dict(os.environ)
    os.environ.update(environment)  # A spawned process inherits this one's, and takes no other.
    try:
        process.start()
    finally:
        os.environ.clear()
        os.environ.update(original)
    theirs.close()

    def answer() -> Any:
        try:
            failure, result = ours.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise LazyLLMError(f"its process ended with status {process.exitcode}; is memory short?") from None
        if failure:
            raise LazyLLMError(failure)
        return result

    def call(*request: Any) -> Any:
        with suppress(ConnectionError):
            ours.send(request)
        return answer()

    try:
        answer()
        yield call
    finally:
        process.kill()
        process.join()


def _serve(connection: Connection, kind: type, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    os.dup2(2, 1)  # Standard output is for the table.
    with suppress(EOFError, ConnectionError):
        try:
            target, result = kind(*arguments), None
            while True:
                connection.send((None, result))
                method, *request = connection.recv()
                result = method(target, *request)
        except Exception as error:  # Peers raise what they like.
            known = isinstance(error, LazyLLMError)
            connection.send((str(error) if known else f"{type(error).__name__}: {error}", None))
