"""Buffers on a torch device. Every GPU back end uses torch for memory and its stream."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.errors import LazyLLMError


def require_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise LazyLLMError(f"there is no device named {name!r}; use 'cpu', 'cuda' or 'cuda:N'") from None
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise LazyLLMError(
            f"the device {name!r} is needed, but torch {torch.__version__} finds no such GPU; check the driver "
            "(nvidia-smi) and that torch is a build for it, or ask for the CPU with --device cpu"
        )
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise LazyLLMError(f"there is no device {name!r}; this machine's are numbered 0 to {count - 1}")
    return torch.device(device.type, torch.accelerator.current_device_index() if device.index is None else device.index)


class TorchMemory(Memory):
    module = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.widest_float = "float32" if device.type == "mps" else "float64"
        # Not the default stream: it cannot be captured, and TensorRT adds synchronisations on it.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.stream_handle = self._stream.cuda_stream if self._stream else 0

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        try:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        except RuntimeError as error:
            if self.device.type != "cpu":
                raise
            raise MemoryError(str(error)) from None

    def upload(self, buffer: Array, values: Array) -> Array:
        source = torch.as_tensor(values)
        if self._stream and source.is_cpu and len(values):
            source = source.pin_memory()  # torch keeps pinned memory until the copy is done.
        return buffer[: len(values)].copy_(source, non_blocking=self._stream is not None)

    def download(self, array: Array) -> NDArray[Any]:
        host = array.to("cpu", copy=True)
        values: NDArray[Any] = (host.float() if host.dtype == torch.bfloat16 else host).numpy()
        return values

    def extremes(self, array: Array, axis: int) -> NDArray[np.float64]:
        return self.download(torch.stack(array.aminmax(dim=axis))).astype(np.float64)

    def free_bytes(self) -> int | None:
        if self.device.type != "cuda":
            return None
        torch.cuda.empty_cache()  # Or what torch keeps of earlier models would count as used.
        return torch.cuda.mem_get_info(self.device)[0]

    def address(self, array: Array) -> int:
        # data_ptr() is null for an empty slice, which TensorRT refuses.
        return int(array.untyped_storage().data_ptr() + array.storage_offset() * array.element_size())

    @contextmanager
    def active(self) -> Iterator[None]:
        device = torch.cuda.device(self.device) if self._stream else nullcontext()
        try:
            with torch.no_grad(), device, torch.cuda.stream(self._stream) if self._stream else nullcontext():
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error).partition(" Including")[0].partition(" Of the")[0]) from None
