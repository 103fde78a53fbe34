"""Hold torch to a caller's number of threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lazyllm_runtime.backends.choice import MAX_THREADS
from lazyllm_runtime.errors import require_integer


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(usual if threads is None else require_integer("threads", threads, 1, MAX_THREADS))
    try:
        yield
    finally:
        torch.set_num_threads(usual)
