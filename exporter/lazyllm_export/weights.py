"""Copy weights from the checkpoint to safetensors files that the graphs use as external data."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime.bundle.quantisation import SCALES, dequantise, part_shapes, quantise
from lazyllm_runtime.errors import LazyLLMError

_FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.uint8: "U8"}
_ALIGNMENT = 4096


@dataclass(frozen=True)
class Weight:
    source: str
    """Its name in the checkpoint."""
    shape: tuple[int, ...]
    bits: int | None = None
    symmetric: bool = False


def copy_weights(
    checkpoint: Checkpoint, weights: Mapping[str, Weight], dtype: torch.dtype, path: Path
) -> dict[str, range]:
    """Write them a block at a time; safetensors' own writer needs them whole. Returns where each stored tensor lies."""
    layouts: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    for name, weight in weights.items():
        if weight.bits:
            for part, shape in part_shapes(weight.shape, weight.bits, weight.symmetric).items():
                layouts[f"{name}.{part}"] = shape, dtype if part == SCALES else torch.uint8
        else:
            layouts[name] = weight.shape, dtype
    described, spans, end = {}, {}, 0
    # The widest type first, so that each is aligned. Like parts go together, so that the runtime can pack matmuls.
    for name in sorted(layouts, key=lambda name: (-layouts[name][1].itemsize, name.rpartition(".")[2])):
        shape, kind = layouts[name]
        start, end = spans[name] = end, end + math.prod(shape) * kind.itemsize
        described[name] = {"dtype": _FORMATS[kind], "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(described).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    places = {name: range(8 + len(header) + start, 8 + len(header) + end) for name, (start, end) in spans.items()}

    cursors = {name: place.start for name, place in places.items()}
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, weight in weights.items():
            for block in checkpoint.read_blocks(weight.source):
                for stored, tensor in _stored_as(name, weight, _converted(weight.source, block, dtype)).items():
                    file.seek(cursors[stored])
                    cursors[stored] += file.write(tensor.contiguous().view(torch.uint8).numpy().data)
    return places


def rounded_weight(checkpoint: Checkpoint, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    """In float32, with the values that `copy_weights` stores."""
    blocks = (block.to(dtype) for block in checkpoint.read_blocks(weight.source))
    whole, filled = torch.empty(weight.shape or (1,)), 0
    for block in blocks:
        if weight.bits:
            parts = quantise(block, weight.bits, weight.symmetric)
            block = dequantise(parts | {SCALES: parts[SCALES].float()})
        whole[filled : filled + len(block)] = block
        filled += len(block)
    return whole.reshape(weight.shape)


def _stored_as(name: str, weight: Weight, block: torch.Tensor) -> dict[str, torch.Tensor]:
    if not weight.bits:
        return {name: block}
    return {f"{name}.{part}": tensor for part, tensor in quantise(block, weight.bits, weight.symmetric).items()}


def _converted(name: str, block: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = block.to(dtype)
    if not torch.stack(converted.aminmax()).isfinite().all():
        if block.isfinite().all():
            raise LazyLLMError(f"{name} overflows {str(dtype).removeprefix('torch.')}; export with --dtype float32")
        raise LazyLLMError(f"{name} holds NaN or infinite values in the checkpoint")
    return converted
