"""The user's cache of compiled kernels and TensorRT timings. Losing it costs only time."""

import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def cache_path(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lazyllm-trt")
    return Path(os.environ.get("LAZYLLM_CACHE") or default, name)


def read_cached(name: str) -> bytes:
    try:
        return cache_path(name).read_bytes()
    except OSError:
        return b""


def write_cached(name: str, content: bytes) -> None:
    path = cache_path(name)
    with suppress(OSError):  # A service's home is often read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid4().hex}")
        partial.write_bytes(content)
        partial.replace(path)
