"""Load our CUDA kernels, and choose between them and torch's own operations."""

import logging

import torch

from lazyllm_plugins.operations import Launcher
from lazyllm_plugins.paging import LayerSettings
from lazyllm_runtime.backends.paged.decode import DecodeAttention, KernelAttention
from lazyllm_runtime.backends.paged.tiles import TiledAttention
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError, needing_extra

logger = logging.getLogger("lazyllm_runtime")

_BLOCKS_A_MULTIPROCESSOR = 16
"""A few times as many as run at once, so that the last to finish leave little of the GPU idle."""


def load_kernels(memory: TorchMemory, dtype: str) -> Launcher:
    with needing_extra("cuda"):
        from lazyllm_plugins.cuda_kernels import current_launcher
    with memory.active():
        memory.zeros((1,), "float32")  # Makes torch's context current on this thread.
        try:
            return current_launcher(dtype)
        except RuntimeError as error:
            raise LazyLLMError(f"cannot load the CUDA kernels: {error}; they need a driver for CUDA 13") from error


def kernels_if_any(memory: TorchMemory, dtype: str) -> Launcher | None:
    if memory.device.type == "cuda":
        try:
            return load_kernels(memory, dtype)
        except LazyLLMError as error:
            logger.warning("decoding uses torch's own operations and no CUDA graphs, which is slower: %s", error)
    return None


def decode_attention(manifest: Manifest, memory: TorchMemory, launcher: Launcher | None) -> DecodeAttention:
    if launcher is None:
        return TiledAttention(memory)
    blocks_a_part = LayerSettings(*manifest.heads_of(0), scale=1).blocks_a_part
    with memory.active():
        return KernelAttention(memory, launcher, max(1, _blocks_to_fill(memory.device) // blocks_a_part))


def _blocks_to_fill(device: torch.device) -> int:
    if device.type != "cuda":  # The kernels are being emulated.
        return 4
    return _BLOCKS_A_MULTIPROCESSOR * int(torch.cuda.get_device_properties(device).multi_processor_count)
