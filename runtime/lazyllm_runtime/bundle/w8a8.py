"""W8A8: a matmul's input is smoothed, rotated and rounded to int8, and its weight is made to match. It needs torch.

Smoothing (SmoothQuant) moves part of each input channel's range into the weight, and a Hadamard rotation spreads what
outliers are left. Then one scale a token and one a weight row are enough, and the whole product sums in int32.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lazyllm_runtime.bundle.palettes import MOST_WEIGHT
from lazyllm_runtime.bundle.quantisation import CODES, SCALES

SMOOTHING = "smoothing"
"""What each input channel is multiplied by: [1, inputs], or [inputs, 1] if the checkpoint's matrix is transposed."""
MOST_ACTIVATION = 127

_LARGEST_BLOCK = 64
_ROWS_AT_ONCE = 1024


def rotation(inputs: int) -> Tensor:
    """For each block of the channels. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < math.gcd(inputs, _LARGEST_BLOCK):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(len(matrix))


def is_transposed(smoothing: Tensor) -> bool:
    return len(smoothing) > 1


def quantise(weight: Tensor, smoothing: Tensor) -> dict[str, Tensor]:
    """[outputs, inputs] -> codes [inputs, outputs] and scales [outputs]"""
    rotated = rotate(weight.float() / smoothing.flatten())
    steps = _steps(rotated, MOST_WEIGHT)
    return {CODES: (rotated / steps).round().to(torch.int8).T, SCALES: steps[:, 0]}


def dequantise(parts: Mapping[str, Tensor]) -> Tensor:
    """The float32 matrix, in the checkpoint's shape, that does the same to an input that is left as it is."""
    codes, smoothing = parts[CODES].T, parts[SMOOTHING]
    weight = torch.empty(codes.shape)
    blocks = (each.split(_ROWS_AT_ONCE) for each in (weight, codes, parts[SCALES]))
    for rows, own_codes, scales in zip(*blocks, strict=True):
        rows[:] = rotate(own_codes * scales[:, None]) * smoothing.flatten()
    return weight.T.contiguous() if is_transposed(smoothing) else weight


def rounded_input(rows: Tensor, smoothing: Tensor) -> Tensor:
    """With the error that rounding adds, for a matrix from `dequantise`."""
    rotated = rotate(rows * smoothing.flatten())
    steps = _steps(rotated, MOST_ACTIVATION)
    return rotate((rotated / steps).round() * steps) / smoothing.flatten()


def rotate(rows: Tensor) -> Tensor:
    matrix = rotation(rows.shape[-1])
    return (rows.reshape(-1, len(matrix)) @ matrix).reshape(rows.shape)


def _steps(rows: Tensor, most: int) -> Tensor:
    return rows.abs().amax(-1, keepdim=True).clamp(1e-20) / most
