"""Copy weights from the checkpoint to safetensors files that the graphs use as external data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime.bundle import w8a8
from lazyllm_runtime.bundle.quantisation import CODES, SCALES, part_shapes, quantise
from lazyllm_runtime.bundle.tensor_files import lay_out
from lazyllm_runtime.bundle.weights import dequantised
from lazyllm_runtime.errors import LazyLLMError


@dataclass(frozen=True)
class Weight:
    source: str
    """Its name in the checkpoint."""
    shape: tuple[int, ...]
    bits: int | None = None
    symmetric: bool = False
    smoothing: torch.Tensor | None = None
    """For W8A8, in place of the two above."""
    fitted: Mapping[str, torch.Tensor] | None = None
    """Its parts, in place of all three."""
    transposed: bool = False
    """Whether it is a stack of experts whose matrices are the checkpoint's transposed. `shape` is as stored."""

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3


def copy_weights(
    checkpoint: Checkpoint, weights: Mapping[str, Weight], dtype: torch.dtype, path: Path
) -> dict[str, range]:
    """Write them a block at a time. Returns where each stored tensor lies."""
    layouts = {
        _part_name(name, part): layout
        for name, weight in weights.items()
        for part, layout in _layouts(weight, dtype).items()
    }
    # The widest type first, so that each is aligned. Like parts go together, so that the runtime can pack matmuls.
    order = sorted(layouts, key=lambda name: (-layouts[name][1].itemsize, name.rpartition(".")[2]))
    header, places = lay_out({name: (layouts[name][0], str(layouts[name][1]).removeprefix("torch.")) for name in order})

    cursors = {name: place.start for name, place in places.items()}
    with path.open("wb") as file:
        file.write(header)
        for name, weight in weights.items():
            for parts in _stored_blocks(checkpoint, weight, dtype):
                for part, tensor in parts.items():
                    file.seek(cursors[stored := _part_name(name, part)])
                    cursors[stored] += file.write(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return places


def rounded_weight(checkpoint: Checkpoint, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    """In float32, with the values that `copy_weights` stores."""
    if weight.smoothing is not None and not weight.is_stack:
        return dequantised(next(_stored_blocks(checkpoint, weight, dtype)))
    whole, filled = torch.empty(weight.shape or (1,)), 0
    for parts in _stored_blocks(checkpoint, weight, dtype):
        block = parts[""] if "" in parts else dequantised(parts | {SCALES: parts[SCALES].float()} | _smoothing(weight))
        whole[filled : filled + len(block)] = block
        filled += len(block)
    return whole.mT if weight.transposed else whole.reshape(weight.shape)


def _smoothing(weight: Weight) -> dict[str, torch.Tensor]:
    return {} if weight.smoothing is None else {w8a8.SMOOTHING: weight.smoothing}


def _part_name(name: str, part: str) -> str:
    return f"{name}.{part}" if part else name


def _layouts(weight: Weight, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """By part. A weight in floating point has one, with no name."""
    if weight.fitted:
        return {part: (tuple(tensor.shape), tensor.dtype) for part, tensor in weight.fitted.items()}
    if weight.smoothing is not None:
        shape = weight.shape if weight.is_stack or w8a8.is_transposed(weight.smoothing) else weight.shape[::-1]
        floats = {SCALES: shape[:2] if weight.is_stack else shape[1:], w8a8.SMOOTHING: tuple(weight.smoothing.shape)}
        return {CODES: (shape, torch.int8)} | {part: (each, torch.float32) for part, each in floats.items()}
    if weight.bits:
        shapes = part_shapes(weight.shape, weight.bits, weight.symmetric)
        return {part: (shape, dtype if part == SCALES else torch.uint8) for part, shape in shapes.items()}
    return {"": (weight.shape, dtype)}


def _stored_blocks(checkpoint: Checkpoint, weight: Weight, dtype: torch.dtype) -> Iterator[dict[str, torch.Tensor]]:
    blocks = (_converted(weight.source, block, dtype) for block in checkpoint.read_blocks(weight.source))
    if weight.fitted:
        yield dict(weight.fitted)
    elif weight.is_stack:
        for index, block in enumerate(blocks):
            yield _stack_parts(block.mT if weight.transposed else block, weight) | ({} if index else _smoothing(weight))
    elif weight.smoothing is not None:
        yield _w8a8_parts(blocks, weight.smoothing)
    else:
        yield from (quantise(block, weight.bits, weight.symmetric) if weight.bits else {"": block} for block in blocks)


def _stack_parts(block: torch.Tensor, weight: Weight) -> dict[str, torch.Tensor]:
    """Of some experts, [experts, outputs, inputs]."""
    if weight.smoothing is not None:
        parts = w8a8.quantise(block.flatten(0, 1), weight.smoothing)
        parts[CODES] = parts[CODES].T
    elif weight.bits:
        parts = quantise(block.flatten(0, 1), weight.bits, weight.symmetric)
    else:
        return {"": block}
    return {part: torch.unflatten(tensor, 0, block.shape[:2]) for part, tensor in parts.items()}


def _w8a8_parts(blocks: Iterable[torch.Tensor], smoothing: torch.Tensor) -> dict[str, torch.Tensor]:
    """Whole, since the codes are stored by input."""
    if w8a8.is_transposed(smoothing):
        blocks = [torch.cat([*blocks]).T]
    found = [w8a8.quantise(block, smoothing) for block in blocks]
    return {part: torch.cat([each[part] for each in found], -1) for part in found[0]} | {w8a8.SMOOTHING: smoothing}


def _converted(name: str, block: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = block.to(dtype)
    if not torch.stack(converted.aminmax()).isfinite().all():
        if block.isfinite().all():
            raise LazyLLMError(f"{name} overflows {str(dtype).removeprefix('torch.')}; export with --dtype float32")
        raise LazyLLMError(f"{name} holds NaN or infinite values in the checkpoint")
    return converted
