"""Replace our files whole, though other processes write beside us or are killed."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from lazyllm_runtime.errors import LazyLLMError

if sys.platform != "win32":
    import fcntl


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Of a file or a folder. False if another process has it, or if the file system has no locks."""
    with ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` gets the whole of what is written and keeps its mode, or stays as it was."""
    _remove_abandoned(path.parent)
    partial = path.parent / f".lazyllm-{uuid4().hex}.partial"
    try:
        with partial.open("xb") as file, locked(partial):
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            file.truncate(1)  # Now that it is locked: see _remove_abandoned.
            yield file
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        raise LazyLLMError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _remove_abandoned(folder: Path) -> None:
    """A killed writer has lost its lock. An empty file's writer may be just about to take it."""
    with suppress(OSError):
        for partial in folder.glob(f".lazyllm-{'[0-9a-f]' * 32}.partial"):
            with locked(partial, wait=False) as abandoned, suppress(OSError):
                if abandoned and partial.stat().st_size:
                    partial.unlink()
