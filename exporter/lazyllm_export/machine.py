"""Choose a target for this machine, and check that the export fits it, before any weight is downloaded."""

import logging
import math
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from lazyllm_export.engines import runnable_package
from lazyllm_runtime.backends.torch.weightless_model import find_layers
from lazyllm_runtime.bundle.manifest import DTYPES, FITTED, QUANTISED_BITS, ModelShape
from lazyllm_runtime.errors import LazyLLMError

logger = logging.getLogger("lazyllm_export")

_GIGABYTE = 10**9
_LEAST_TOKENS = 1024
"""A machine runs a model only if it has room for this many tokens of KV cache."""
_EXPORT_LAYERS = 2
"""The export's peak memory, in float32 layers."""


def choose_target(quantize: str | None) -> tuple[str, str]:
    """With the reason."""
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi"):
            return "onnxruntime", f"torch {torch.__version__} finds no GPU, though an NVIDIA driver is installed"
        return "onnxruntime", "there is no CUDA GPU"
    gpu = torch.cuda.get_device_name()
    if package := runnable_package():
        return "tensorrt", f"{package} runs on this {gpu}"
    lacking = f"no TensorRT that runs on this {gpu} is installed (the 'tensorrt' extra has it)"
    if quantize:
        return "onnxruntime", f"{lacking}, and torch would turn quantised weights back into floating point"
    return "torch", lacking


def choose_dtype(target: str, stored_dtype: object) -> str:
    """A model that was trained in bfloat16 may overflow float16."""
    if target == "onnxruntime":
        return "float32"
    has_bfloat16 = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 0)
    return "bfloat16" if target == "torch" and stored_dtype == torch.bfloat16 and has_bfloat16 else "float16"


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    bundle: int
    to_run: int

    @classmethod
    def of(
        cls,
        model: nn.Module,
        shape: ModelShape,
        target: str,
        dtype: str,
        quantize: str | None,
        of_encoder: int = 0,
    ) -> "Needs":
        """`of_encoder` is the number of a vision encoder's parameters."""
        width = DTYPES[dtype].itemsize
        count, table = sum(each.numel() for each in model.parameters()), shape.vocab_size * shape.hidden_size
        weights = count * width
        if quantize:  # The embedding stays as it is, and blocks have scales.
            weights = table * width + math.ceil(
                (count - table) * (QUANTISED_BITS[FITTED.get(quantize, quantize)] / 8 + width / 32)
            )
        weights += of_encoder * (1 if quantize else width)
        kv_cache = 2 * shape.layers * shape.kv_heads * shape.head_size * width
        tokens = min(_LEAST_TOKENS, shape.max_context)
        return cls(
            bundle=weights * (2 if target == "tensorrt" else 1),
            to_run=((count + of_encoder) * width if target == "torch" else weights) + kv_cache * tokens,
        )


def require_disk(writes: dict[Path, int]) -> None:
    """`writes` has the bytes that will go to each path, which need not exist yet."""
    by_device, folders = Counter[int](), dict[int, Path]()
    for path, size in writes.items():
        folder = next(each for each in (path, *path.parents) if each.exists())
        by_device[device := folder.stat().st_dev] += size
        folders.setdefault(device, folder)
    for device, needed in by_device.items():
        if needed > (free := shutil.disk_usage(folders[device]).free):
            raise LazyLLMError(
                f"the export needs about {_gigabytes(needed)} on the disk of {folders[device]}, which has "
                f"{_gigabytes(free)} free; free some, or put --out or HF_HOME on another disk"
            )


def require_export_memory(model: nn.Module, of_encoder: int = 0) -> None:
    parts = *find_layers(model)[1], *(each for each in model.modules() if isinstance(each, nn.Embedding))
    largest = max(of_encoder, *(sum(each.numel() for each in part.parameters()) for part in parts))
    if (needed := 4 * _EXPORT_LAYERS * largest) > (memory := physical_memory()):
        raise LazyLLMError(f"the export needs about {_gigabytes(needed)} of memory, and there is {_gigabytes(memory)}")


def require_memory(needs: Needs, target: str, was_chosen: bool) -> None:
    """Whoever names a target may mean the bundle for another machine, and is only warned."""
    memory = physical_memory()
    where, advice = "this machine", "--quantize w8a8 or int4 makes it smaller"
    if target != "onnxruntime":
        if not torch.cuda.is_available():
            return
        where, memory = f"this {torch.cuda.get_device_name()}", torch.cuda.get_device_properties().total_memory
        advice = "try --quantize int4 with TensorRT, or --target onnxruntime for the CPU"
    if needs.to_run > memory:
        message = f"the bundle will need about {_gigabytes(needs.to_run)}, and {where} has {_gigabytes(memory)}"
        if was_chosen:
            raise LazyLLMError(f"{message}; {advice}, or give --target {target} to export it for another machine")
        logger.warning("%s; %s", message, advice)


def physical_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def _gigabytes(count: float) -> str:
    return f"{count / _GIGABYTE:.3g} GB"
