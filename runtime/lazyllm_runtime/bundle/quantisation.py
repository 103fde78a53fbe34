"""Block-wise integer weights, and back. docs/architecture.md has the layout. It needs torch, like its users."""

from collections.abc import Mapping

import torch
from torch import Tensor

BLOCK = 32
CODES, SCALES, ZERO_POINTS = "codes", "scales", "zero_points"

_RANGE_FACTORS = {4: (1.03, 1.0, 0.95, 0.9), 8: (1.0,)}
"""With 16 levels, clipping a block's extremes often serves the rest better."""
_BLOCKS_AT_ONCE = 8192
"""They stay in the processor's cache."""


def part_shapes(shape: tuple[int, ...], bits: int, symmetric: bool) -> dict[str, tuple[int, ...]]:
    """Of a matrix, or a stack of them."""
    rows, blocks = shape[:-1], shape[-1] // BLOCK
    shapes = {CODES: (*rows, blocks, BLOCK * bits // 8), SCALES: (*rows, blocks)}
    return shapes if symmetric else {**shapes, ZERO_POINTS: (*rows, -(-blocks * bits // 8))}


def quantise(weight: Tensor, bits: int, symmetric: bool) -> dict[str, Tensor]:
    """[rows, a multiple of BLOCK] -> its parts. The scales have the weight's dtype."""
    scales, zero_points, levels = _fit_blocks(weight, bits, symmetric, None)
    return parts_of(levels, scales.to(weight.dtype), zero_points, bits, symmetric)


def fit_ranges(weight: Tensor, bits: int, symmetric: bool, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's scale and zero point, where a column's error counts by its `importance`."""
    scales, zero_points, _ = _fit_blocks(weight, bits, symmetric, importance)
    return scales, zero_points


def parts_of(levels: Tensor, scales: Tensor, zero_points: Tensor, bits: int, symmetric: bool) -> dict[str, Tensor]:
    """`levels` is [rows, blocks, BLOCK], counted from the zero point."""
    codes = (levels if symmetric else levels + zero_points[..., None]).to(torch.int16).flatten(1)
    parts = {CODES: _pack(codes, bits).unflatten(1, (scales.shape[1], -1)), SCALES: scales}
    return parts if symmetric else {**parts, ZERO_POINTS: _pack(zero_points, bits)}


def dequantise(parts: Mapping[str, Tensor]) -> Tensor:
    codes, scales = parts[CODES], parts[SCALES]
    bits = codes.shape[2] * 8 // BLOCK
    levels = _unpack(codes, bits)
    if ZERO_POINTS in parts:
        levels -= _unpack(parts[ZERO_POINTS], bits)[:, : scales.shape[1], None]
    else:
        levels -= (levels >= 2 ** (bits - 1)) * 2**bits
    return (levels * scales[..., None].float()).flatten(1).to(scales.dtype)


def _fit_blocks(weight: Tensor, bits: int, symmetric: bool, importance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    by_block = None if importance is None else importance.view(-1, BLOCK)
    blocks = weight.reshape(len(weight), -1, BLOCK)
    fits = [
        _fit(rows.float(), bits, symmetric, by_block) for rows in blocks.split(-(-_BLOCKS_AT_ONCE // blocks.shape[1]))
    ]
    scales, zero_points, levels = (torch.cat(part) for part in zip(*fits, strict=True))
    return scales[..., 0], zero_points[..., 0], levels


def _fit(blocks: Tensor, bits: int, symmetric: bool, importance: Tensor | None) -> tuple[Tensor, ...]:
    """[rows, blocks, BLOCK] -> the scales, zero points and levels with the least squared error of those tried."""

    def total(terms: Tensor) -> Tensor:
        return (terms if importance is None else terms * importance).sum(2, keepdim=True)

    top, half = 2**bits - 1, 2 ** (bits - 1)
    low, high = blocks.amin(2, keepdim=True).clamp(max=0), blocks.amax(2, keepdim=True).clamp(min=0)
    step = torch.maximum(high / (half - 1), low / -half) if symmetric else (high - low) / top
    step = torch.where(step > 1e-30, step, 1.0)  # TensorRT takes only positive scales, even for a block of zeros.
    best: tuple[Tensor, ...] = ()
    for factor in _RANGE_FACTORS[bits]:
        scale = step * factor
        zero = torch.full_like(step, half) if symmetric else (top / 2 - (high + low) / 2 / scale).round().clamp(0, top)
        levels = ((blocks / scale).round() + zero).clamp(0, top) - zero
        energy = total(levels.square())
        scale = torch.where(energy > 0, total(blocks * levels) / energy, scale)
        fit = total((levels * scale - blocks).square()), levels, scale, zero
        best = tuple(torch.where(fit[0] < best[0], *pair) for pair in zip(fit, best, strict=True)) if best else fit
    _, levels, scale, zero = best
    return scale, zero.to(torch.int16), levels.to(torch.int16)


def _pack(levels: Tensor, bits: int) -> Tensor:
    """A negative level is in two's complement. Of two in a byte, the first is in the low half."""
    codes: Tensor = (levels & 2**bits - 1).to(torch.uint8)
    if bits == 8:
        return codes
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return torch.bitwise_or(codes[:, 0::2], codes[:, 1::2] << 4)


def _unpack(codes: Tensor, bits: int) -> Tensor:
    return (codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)).to(torch.int16)
