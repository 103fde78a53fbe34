"""A W8A8 matrix whose rows each have only 8, 16 or 32 different codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lazyllm_export.fitting.dkm import edkm, k_means, nearest_indices
from lazyllm_export.fitting.error_feedback import InputStatistics
from lazyllm_runtime.bundle import w8a8
from lazyllm_runtime.bundle.palettes import INDICES, MOST_WEIGHT, TABLE, pack_indices
from lazyllm_runtime.bundle.quantisation import SCALES

_TABLE_PEAK = 60
"""It leaves the outermost centroids room to move."""
_PULL = 0.5
"""How far each weight starts towards its centroid, so that the first steps do not undo GPTQ's choices."""
_SOFTNESS = 0.1
"""DKM's temperature, as a share of the squared gap between centroids."""


@dataclass
class Palette:
    """Smoothed and rotated, and in units of its rows' scales."""

    weights: Tensor
    """[outputs, inputs] Training moves them, and each is stored as its nearest centroid."""
    centroids: Tensor
    scales: Tensor
    smoothing: Tensor

    @classmethod
    def fitted(cls, weight: Tensor, smoothing: Tensor, inputs: InputStatistics, bits: int) -> "Palette":
        """`weight` is [outputs, inputs], and `inputs` are of smoothed and rotated rows."""
        weight = inputs.corrected(w8a8.rotate(weight / smoothing.flatten()))
        centroids = _centroids(weight, bits)
        scales = centroids.abs().amax(1, keepdim=True).clamp(1e-20) / _TABLE_PEAK
        table = (centroids / scales).round()
        bounds = (table[:, 1:] + table[:, :-1]) / 2
        rounded, unrounded = inputs.rounded(
            weight / scales, lambda _, column: table.gather(1, torch.searchsorted(bounds, column[:, None]))[:, 0]
        )
        offsets = (unrounded - rounded).clamp_(_TABLE_PEAK - MOST_WEIGHT - 1, MOST_WEIGHT + 1 - _TABLE_PEAK)
        return cls(rounded.add_(offsets, alpha=1 - _PULL), table, scales, smoothing)

    @property
    def gap(self) -> float:
        """The usual one between neighbouring centroids."""
        return max(1.0, float(self.centroids.diff().median()))

    def soft_matrix(self) -> Tensor:
        """In the checkpoint's shape, with gradients. It moves the centroids, so one iteration a step is enough."""
        soft, self.centroids = edkm(self.weights, self.centroids, _SOFTNESS * self.gap**2, iterations=1)
        matrix = w8a8.rotate(soft * self.scales) * self.smoothing.flatten()
        return matrix.T if w8a8.is_transposed(self.smoothing) else matrix

    @torch.no_grad()
    def parts(self) -> dict[str, Tensor]:
        centroids = self.centroids.sort().values
        indices = _packed(self.weights.detach(), centroids)
        table = centroids.round().clamp(-MOST_WEIGHT, MOST_WEIGHT).to(torch.int8)
        return {INDICES: indices, TABLE: table, SCALES: self.scales[:, 0].clone()}


def embedding_parts(rows: Tensor, bits: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """Plain k-means, since a text has few of the tokens."""
    centroids = _centroids(rows, bits)
    return {INDICES: _packed(rows, centroids), TABLE: centroids.to(dtype)}


def _centroids(weight: Tensor, bits: int) -> Tensor:
    steps = weight.abs().amax(1, keepdim=True).clamp(1e-20) / MOST_WEIGHT
    return k_means(weight / steps, 2**bits) * steps


def _packed(weights: Tensor, centroids: Tensor) -> Tensor:
    indices = nearest_indices(weights.contiguous(), centroids).to(torch.uint8)
    return torch.from_numpy(pack_indices(indices.numpy(), centroids.shape[1].bit_length() - 1))
