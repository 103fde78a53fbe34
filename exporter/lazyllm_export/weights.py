"""Copy weights from the checkpoint to safetensors files that the graphs use as external data."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime.errors import LazyLLMError

_FORMATS = {
    torch.float32: ("F32", ir.DataType.FLOAT),
    torch.float16: ("F16", ir.DataType.FLOAT16),
    torch.bfloat16: ("BF16", ir.DataType.BFLOAT16),
}
_ALIGNMENT = 4096


def copy_weights(
    checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, path: Path
) -> dict[str, ir.ExternalTensor]:
    """Write the named tensors a block at a time; safetensors' own writer needs them whole and all at once."""
    format_name, onnx_type = _FORMATS[dtype]
    spans, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        spans[name] = (start, end)
    header = json.dumps(
        {name: {"dtype": format_name, "shape": shapes[name], "data_offsets": span} for name, span in spans.items()}
    ).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)

    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            for block in checkpoint.read_blocks(name, shape):
                file.write(_converted(name, block, dtype).view(torch.uint8).numpy().data)
    return {
        name: ir.ExternalTensor(
            path.name, 8 + len(header) + start, end - start, onnx_type, shape=ir.Shape(shapes[name]), name=name
        )
        for name, (start, end) in spans.items()
    }


def _converted(name: str, block: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = block.to(dtype).contiguous()
    if not torch.stack(converted.aminmax()).isfinite().all():
        if block.isfinite().all():
            raise LazyLLMError(f"{name} overflows {str(dtype).removeprefix('torch.')}; export with --dtype float32")
        raise LazyLLMError(f"{name} holds NaN or infinite values in the checkpoint")
    return converted
