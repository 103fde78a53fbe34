"""Fitted matrices wait on disk, outside the bundle. So memory holds one layer, and an interrupted export resumes."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from lazyllm_plugins.cache import resumable_folder
from lazyllm_plugins.scratch import replacement
from lazyllm_runtime.errors import LazyLLMError


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LazyLLMError(
            f"cannot keep the fitted matrices: {error}; set LAZYLLM_CACHE to a writable folder with room"
        ) from None


class FitStore:
    def __init__(self, digest: str) -> None:
        with _explaining_failures():
            self._folder = resumable_folder("fitting", digest)

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        return load_file(self._path(name))

    def save(self, entries: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, parts in entries.items():
            with _explaining_failures(), replacement(self._path(name)) as file:
                file.write(save({part: tensor.contiguous() for part, tensor in parts.items()}))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
