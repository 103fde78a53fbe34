"""Differentiable k-means on each row of a matrix (DKM), and the same in little memory (eDKM; Cho et al., 2023).

eDKM keeps one row of the attention map for each distinct weight. With a table for each row of the matrix, 16-bit
weights would seldom repeat, so ours lie on the grid of whole numbers that W8A8 runs on: 129 values a row.
"""

from typing import Any

import torch
from torch import Tensor

from lazyllm_runtime.bundle.palettes import MOST_WEIGHT

_GRID = torch.arange(-MOST_WEIGHT, MOST_WEIGHT + 1.0)
_ROWS_AT_ONCE = 128
"""Their attention maps stay in the processor's cache."""
_LLOYD_ITERATIONS = 12


def plain_dkm(weights: Tensor, centroids: Tensor, temperature: float, iterations: int) -> tuple[Tensor, Tensor]:
    """[rows, columns], [rows, 2^bits] -> the soft weights and the new centroids. It defines what `edkm` computes."""
    centroids = _clustered(weights, torch.ones_like(weights), centroids, temperature, iterations)
    return _softened(weights, centroids, temperature), centroids.detach()


def edkm(weights: Tensor, centroids: Tensor, temperature: float, iterations: int) -> tuple[Tensor, Tensor]:
    """`plain_dkm` of the weights rounded to the grid. The backward pass needs only a byte a weight."""
    result: tuple[Tensor, Tensor] = _Edkm.apply(weights, centroids, temperature, iterations)
    return result


def k_means(weights: Tensor, count: int) -> Tensor:
    """[rows, count] rising centroids, of weights that lie within the grid."""
    counts = torch.cat([_totals(_places(rows), torch.ones_like(rows)) for rows in weights.split(_ROWS_AT_ONCE)])
    # The best spacing follows the cube root of the density (Panter and Dite, 1951).
    spacing = counts.pow(1 / 3).cumsum(1)
    centroids = _GRID[torch.searchsorted(spacing, spacing[:, -1:] * (torch.arange(count) + 0.5) / count)]
    grid = _GRID.expand_as(counts).contiguous()
    for _ in range(_LLOYD_ITERATIONS):
        owners = nearest_indices(grid, centroids)
        sizes, sums = (torch.zeros_like(centroids).scatter_add_(1, owners, each) for each in (counts, counts * grid))
        centroids = torch.where(sizes > 0, sums / sizes, centroids).sort().values
    return centroids


def nearest_indices(weights: Tensor, centroids: Tensor) -> Tensor:
    """The centroids rise."""
    return torch.searchsorted((centroids[:, 1:] + centroids[:, :-1]) / 2, weights)


class _Edkm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weights: Tensor, start: Tensor, temperature: float, iterations: int) -> Any:
        stored = torch.empty(weights.shape, dtype=torch.uint8)
        soft, centroids = torch.empty_like(weights), torch.empty_like(start)
        for rows in _row_blocks(weights):
            stored[rows] = places = _places(weights[rows])
            counts = _totals(places, torch.ones_like(weights[rows]))
            centroids[rows] = _clustered(_GRID[None], counts, start[rows], temperature, iterations)
            soft[rows] = _softened(_GRID[None], centroids[rows], temperature).gather(1, places)
        context.save_for_backward(stored, start)
        context.mark_non_differentiable(centroids)
        context.settings = temperature, iterations
        return soft, centroids

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """A weight moves its own soft value, and through the centroids every other. Equal weights share the latter."""
        (stored, start), (temperature, iterations), gradient = context.saved_tensors, context.settings, gradients[0]
        result = torch.empty_like(gradient)
        for rows in _row_blocks(stored):
            places = stored[rows].long()
            counts = _totals(places, torch.ones_like(gradient[rows]))
            with torch.enable_grad():
                members, own = (_GRID.to(counts).repeat(len(counts), 1).requires_grad_() for _ in range(2))
                centroids = _clustered(members, counts, start[rows], temperature, iterations)
                soft = _softened(own, centroids, temperature)
                (slopes,) = torch.autograd.grad(soft.sum(), own, retain_graph=True)
                (shared,) = torch.autograd.grad(soft, members, _totals(places, gradient[rows]))
            result[rows] = gradient[rows] * slopes.gather(1, places) + (shared / counts.clamp(1)).gather(1, places)
        return result, None, None, None


def _attention(values: Tensor, centroids: Tensor, temperature: float) -> Tensor:
    """[rows, centroids, values]"""
    logits = (values[:, None] - centroids[..., None]).square() / -temperature
    # Shares under e^-30 change nothing, and the smallest are denormal, which is slow.
    return (logits - logits.detach().amax(1, keepdim=True)).clamp(-30).softmax(1)


def _clustered(values: Tensor, counts: Tensor, centroids: Tensor, temperature: float, iterations: int) -> Tensor:
    for _ in range(iterations):
        shares = _attention(values, centroids, temperature) * counts[:, None]
        # A centroid with no members stays where it is.
        centroids = ((shares * values[:, None]).sum(2) + 1e-3 * centroids) / (shares.sum(2) + 1e-3)
    return centroids


def _softened(values: Tensor, centroids: Tensor, temperature: float) -> Tensor:
    return (_attention(values, centroids, temperature) * centroids[..., None]).sum(1)


def _places(weights: Tensor) -> Tensor:
    return weights.round().clamp_(-MOST_WEIGHT, MOST_WEIGHT).add_(MOST_WEIGHT).long()


def _totals(places: Tensor, amounts: Tensor) -> Tensor:
    """For each value of the grid."""
    return amounts.new_zeros(len(places), len(_GRID)).scatter_add_(1, places, amounts)


def _row_blocks(matrix: Tensor) -> list[slice]:
    return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix), _ROWS_AT_ONCE)]
