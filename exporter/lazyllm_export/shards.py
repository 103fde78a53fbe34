"""Read part of a tensor from a checkpoint's file. No code in the file is ever run."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lazyllm_runtime.errors import LazyLLMError

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_forward_module|_(fsdp|checkpoint)_wrapped_module)\.")
"""What torch.compile, DDP, Lightning, FSDP and activation checkpointing add to the names of what they wrap."""


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str
    """A name, if it is not one of the usual floating-point types."""

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """The file is opened anew each time: pages that were read stay resident while it is mapped."""
        part = slice(start, stop) if self.shape else ...
        if self.path.suffix != ".safetensors":
            return _unpickled(self.path)[self.name][part].detach().clone()
        with _opened(self.path) as file:
            block: torch.Tensor = file.get_slice(self.name)[part] if self.shape else file.get_tensor(self.name)
        return block

    def whole(self) -> torch.Tensor:
        return self.rows(0, self.shape[0] if self.shape else 1)


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """Made from stored ones as it is read."""

    compute: Callable[[int, int], torch.Tensor]

    def rows(self, start: int, stop: int) -> torch.Tensor:
        return self.compute(start, stop)


def require_floats(name: str, tensor: StoredTensor) -> None:
    if isinstance(tensor.dtype, str):
        raise LazyLLMError(
            f"{name} is {tensor.dtype}; of quantised checkpoints, only those whose quantization_config is for "
            "FP8 or MXFP4 are supported"
        )


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def by_unwrapped_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (other := named.get(name := unwrapped(tensor.name))) and other.name != tensor.name:
            raise LazyLLMError(f"{tensor.path} has {tensor.name}, and {other.name} is the same weight; remove one")
        named[name] = tensor
    return named


def stored_tensors(path: Path) -> Iterator[StoredTensor]:
    if path.suffix != ".safetensors":
        for name, tensor in _unpickled(path).items():
            dtype = tensor.dtype if tensor.dtype in _FLOATS.values() else str(tensor.dtype)
            yield StoredTensor(path, name, tuple(tensor.shape), dtype)
        return
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118 - not a dict
            stored = file.get_slice(name)
            yield StoredTensor(
                path, name, tuple(stored.get_shape()), _FLOATS.get(stored.get_dtype(), stored.get_dtype())
            )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise LazyLLMError(f"{path} is damaged: {error}") from None


def _unpickled(path: Path) -> dict[str, torch.Tensor]:
    return _load(path, mapped=True) if zipfile.is_zipfile(path) else _held_whole(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _held_whole(path: Path, modified: int) -> dict[str, torch.Tensor]:
    """The format from before torch 1.6 cannot be mapped."""
    return _load(path, mapped=False)


def _load(path: Path, mapped: bool) -> dict[str, torch.Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise LazyLLMError(f"{path} is damaged or holds more than tensors, and its code is never run") from None
    except Exception as error:  # A damaged file raises whatever its parsing happens to.
        raise LazyLLMError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    if not isinstance(content, dict):
        raise LazyLLMError(f"{path} does not hold tensors by name")
    return {str(name): tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}
