"""Present a checkpoint that was published in FP8 or MXFP4 as floating point, widened as its rows are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyllm_export.shards import ComputedTensor, StoredTensor
from lazyllm_runtime.errors import LazyLLMError

_FP8_DTYPES = "F8_E4M3", "F8_E5M2", "torch.float8_e4m3fn", "torch.float8_e5m2"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_MX_BLOCK = 32


@dataclass(frozen=True)
class Widening:
    is_fp8: bool
    block: tuple[int, ...] = ()
    """The rows and columns that share an FP8 scale, if config.json says."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Widening":
        """From a quantization_config."""
        method = settings.get("quant_method")
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        if method == "mxfp4":
            return cls(is_fp8=False)
        if method in ("fp8", "fbgemm_fp8") or (method, settings.get("quant_algo")) == ("modelopt", "FP8"):
            return cls(True, tuple(settings.get("weight_block_size") or ()))
        is_plain = not settings.get("transform_config") and not any(group.get("actorder") for group in groups)
        kinds = {(group.get("type"), group.get("num_bits")) for group in groups}
        if method == "compressed-tensors" and is_plain and kinds == {("float", 8)}:
            return cls(True, tuple(groups[0].get("block_structure") or ()))
        raise LazyLLMError(
            f"its quantization_config is for {method or 'another method'}, and of quantised checkpoints only those "
            "in FP8 or MXFP4 are supported; use the floating-point original"
        )

    @property
    def bytes_a_weight(self) -> float:
        return 1 if self.is_fp8 else 0.5 + 1 / _MX_BLOCK

    def applied_to(self, tensors: Mapping[str, StoredTensor], owner: str) -> dict[str, StoredTensor]:
        """The scales are used up."""
        result = dict(tensors)

        def take(name: str, *other_names: str) -> StoredTensor:
            if (found := next((each for each in (name, *other_names) if each in result), None)) is None:
                raise LazyLLMError(f"{owner} lacks the tensor {name}, without which its weight cannot be widened")
            return result.pop(found)

        for name, tensor in tensors.items():
            if self.is_fp8 and tensor.dtype in _FP8_DTYPES:
                module = name.rpartition(".")[0]
                scales = take(f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight")
                result[name] = self._from_fp8(tensor, scales)
            elif not self.is_fp8 and tensor.dtype == "U8" and name.endswith(("_blocks", "_scales")) and name in result:
                whole = name.rpartition("_")[0]
                result[whole] = _from_mxfp4(take(f"{whole}_blocks"), take(f"{whole}_scales"))
        if left := [name for name in result if name.endswith("_scale_inv")]:
            weight = left[0].removesuffix("_scale_inv")
            cause = f"{weight} is {result[weight].dtype}, not FP8" if weight in result else f"lacks the tensor {weight}"
            raise LazyLLMError(f"{owner} has the scale {left[0]}, but {cause}")
        return result

    def _from_fp8(self, codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
        """A scale may be for the tensor, an expert, a row or a block."""
        rank = len(codes.shape)
        grid = (*scales.shape, *[1] * rank)[:rank]
        stated = (*[1] * rank, *self.block)[-rank:]
        if _grid(codes.shape, stated) != grid:
            stated = tuple(max(1, size // max(1, count)) for size, count in zip(codes.shape, grid, strict=True))
        if _grid(codes.shape, stated) != grid or math.prod(scales.shape) != math.prod(grid):
            raise _mismatch(codes, scales)
        widen = partial(_fp8_rows, codes, scales, grid, stated)
        return ComputedTensor(codes.path, codes.name, codes.shape, torch.float32, widen)


def _grid(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def _fp8_rows(
    codes: StoredTensor, scales: StoredTensor, grid: tuple[int, ...], block: tuple[int, ...], start: int, stop: int
) -> Tensor:
    factors = _factors(scales.whole()).reshape(grid)[torch.arange(start, stop) // block[0]]
    for axis in range(1, len(grid)):
        if grid[axis] > 1:
            factors = factors.index_select(axis, torch.arange(codes.shape[axis]) // block[axis])
    return codes.rows(start, stop).float().mul_(factors)


def _from_mxfp4(blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """[experts, outputs, blocks, 16] -> [experts, inputs, outputs], as transformers widens it."""
    if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
        raise _mismatch(blocks, scales)

    def rows(start: int, stop: int) -> Tensor:
        pairs = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # By byte. The first value is in the low half.
        values = torch.nn.functional.embedding(blocks.rows(start, stop).int(), pairs).flatten(3)
        return values.mul_(_factors(scales.rows(start, stop))[..., None]).flatten(2).mT.bfloat16()

    experts, outputs, count = scales.shape
    return ComputedTensor(blocks.path, blocks.name, (experts, count * _MX_BLOCK, outputs), torch.bfloat16, rows)


def _factors(scales: Tensor) -> Tensor:
    """A byte is a power of two."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _mismatch(codes: StoredTensor, scales: StoredTensor) -> LazyLLMError:
    return LazyLLMError(f"{scales.name} has the shape {[*scales.shape]}, which does not fit {[*codes.shape]}")
