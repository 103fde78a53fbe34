"""Replace our files whole, though other processes write beside us or are killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lazyllm_plugins.scratch import locked, replacement
from lazyllm_runtime.errors import LazyLLMError

__all__ = ["locked", "replace_text", "replacing"]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`path` gets the whole of what is written and keeps its mode, or stays as it was."""
    try:
        with replacement(path) as file:
            yield file
    except OSError as error:
        raise LazyLLMError(f"cannot write {path}: {error.strerror}") from None


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
