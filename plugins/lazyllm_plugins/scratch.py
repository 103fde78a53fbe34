"""Temporary files and folders. Each is locked while in use, so the next process can remove what a killed one left."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import gettempdir
from typing import BinaryIO
from uuid import uuid4

if sys.platform != "win32":
    import fcntl

_NAME = "lazyllm-{}.partial"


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


def scratch_folder(parent: Path | None = None) -> AbstractContextManager[Path]:
    """In place of tempfile's TemporaryDirectory."""
    return _temporary(parent or Path(gettempdir()), _NAME, lambda path: path.mkdir(0o700))


@contextmanager
def replacement(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """`path` gets the whole of what is written and keeps its mode, or stays as it was. A new file gets `mode`."""
    with _temporary(path.parent, f".{_NAME}", lambda new: new.touch(mode)) as partial, partial.open("wb") as file:
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        yield file
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)


def is_temporary(path: Path) -> bool:
    return fnmatchcase(path.name.removeprefix("."), _NAME.format("[0-9a-f]" * 32))


def remove_abandoned(folder: Path) -> None:
    with suppress(OSError):
        for path in filter(is_temporary, folder.glob(f"*{_NAME.format('*')}")):
            with locked(path, wait=False) as abandoned:
                if abandoned:
                    _remove(path)


@contextmanager
def _temporary(parent: Path, name: str, make: Callable[[Path], None]) -> Iterator[Path]:
    remove_abandoned(parent)
    while True:
        make(path := parent / name.format(uuid4().hex))
        with locked(path):
            if not path.exists():  # Another process found it before it was locked, and took it for abandoned.
                continue
            try:
                yield path
            finally:
                _remove(path)
            return


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
