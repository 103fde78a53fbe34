"""Train one layer's palettes, so that its output comes closer to the floating-point model's."""

import math
from collections.abc import Callable, Mapping
from time import perf_counter

import torch
from torch import Tensor

from lazyllm_export.fitting.palette import Palette

RunLayer = Callable[[Mapping[str, Tensor], slice], Tensor]
"""With these matrices, on these sequences."""

HELD_OUT = slice(0, 4)
"""The sequences that say whether training helped. Nothing is fitted on them."""
_BATCH = 8
_SCALE_RATE = 1e-3
"""Of a row's scale."""


def _schedule(batches: int) -> tuple[int, float]:
    """The epochs, and the weights' learning rate as a share of the gap between centroids.

    A longer text bears more of both. The rates are the best tried on 8 batches and on 24.
    """
    return max(4, batches // 2), min(0.05, max(0.02, batches / 400))


def output_error(found: Tensor, exact: Tensor) -> Tensor:
    """Relative, so that every token counts alike."""
    return ((found - exact).square().sum(-1) / exact.square().sum(-1).clamp(1e-20)).mean()


@torch.enable_grad()
def train_palettes(palettes: Mapping[str, Palette], run: RunLayer, exact: Tensor, deadline: float) -> None:
    batches = [slice(start, start + _BATCH) for start in range(HELD_OUT.stop, len(exact), _BATCH)]
    scales = {name: each.scales for name, each in palettes.items()}
    gains = {name: torch.zeros_like(each, requires_grad=True) for name, each in scales.items()}
    epochs, weight_rate = _schedule(len(batches))
    groups = [{"params": [each.weights.requires_grad_()], "lr": weight_rate * each.gap} for each in palettes.values()]
    optimiser = torch.optim.Adam([*groups, {"params": [*gains.values()], "lr": _SCALE_RATE}], eps=1e-20, fused=True)
    rates, began, steps = [group["lr"] for group in optimiser.param_groups], perf_counter(), epochs * len(batches)
    for step in range(steps):
        done = max(step / steps, (perf_counter() - began) / max(1e-9, deadline - began))
        if done >= 1:
            break
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        for name, palette in palettes.items():
            palette.scales = scales[name] * gains[name].exp()
        batch = batches[step % len(batches)]
        output_error(run({name: each.soft_matrix() for name, each in palettes.items()}, batch), exact[batch]).backward()
        optimiser.step()
        optimiser.zero_grad()
