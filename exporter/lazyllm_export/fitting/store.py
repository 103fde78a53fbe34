"""Fitted matrices wait on disk, outside the bundle. So memory holds one layer, and an interrupted export resumes."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from lazyllm_runtime.writing import replacing


class FitStore:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        return load_file(self._path(name))

    def save(self, entries: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, parts in entries.items():
            with replacing(self._path(name)) as file:
                file.write(save({part: tensor.contiguous() for part, tensor in parts.items()}))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
