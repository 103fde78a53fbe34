"""The user's cache of compiled kernels, TensorRT timings and interrupted work. Losing it costs only time."""

import errno
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from lazyllm_plugins.scratch import remove_abandoned, replacement

_RESUMABLE_S = 14 * 24 * 3600


def cache_path(name: str) -> Path:
    """Raises an OSError if there is no place for a cache."""
    if chosen := os.environ.get("LAZYLLM_CACHE"):
        return Path(chosen, name)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lazyllm-trt", name)
    except RuntimeError:  # As in a container that runs under a user with no name.
        raise FileNotFoundError(errno.ENOENT, "there is no home folder") from None


def read_cached(name: str) -> bytes:
    try:
        remove_abandoned((path := cache_path(name)).parent)
        return path.read_bytes()
    except OSError:
        return b""


def write_cached(name: str, content: bytes) -> None:
    with suppress(OSError):  # A service's home is often read-only.
        (path := cache_path(name)).parent.mkdir(parents=True, exist_ok=True)
        with replacement(path) as file:
            file.write(content)


def resumable_folder(kind: str, digest: str) -> Path:
    """For a job to resume from. Folders of this kind that no job has resumed for two weeks are removed."""
    (folder := cache_path(kind) / digest[:32]).mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    for other in folder.parent.glob("[0-9a-f]" * 32):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _RESUMABLE_S:
                shutil.rmtree(other)
    return folder
