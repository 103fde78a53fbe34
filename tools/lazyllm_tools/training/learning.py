"""Where adapters start, and the optimiser's loop, which resumes and ends with its share of the time budget."""

import math
from collections.abc import Callable
from itertools import count
from typing import TypeVar

import torch
from torch import Tensor

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_tools.training.run import TrainingRun

_MOST_EPOCHS, _WARM_UP_STEPS = 12, 10

Kind = TypeVar("Kind", bound=Adapters)


def resumed_adapters(
    kind: type[Kind], run: TrainingRun, rows: Tensor, count: int, places: int, rank: int, device: torch.device
) -> Callable[[], Kind]:
    """Gives them as they are at each step. `rows` [tokens, hidden] is a sample of what they will act on."""
    size, width = float(rows.float().square().mean(-1).sqrt().median()), rows.shape[1]
    random_down = torch.randn(places, width, rank, generator=torch.Generator().manual_seed(0))
    start = run.state.get("parameters") or (torch.zeros(count, width), random_down, torch.zeros(places, rank, width))
    vectors, down, up = run.state["parameters"] = [each.detach().to(device).requires_grad_() for each in start]
    # Scaled so that one learning rate suits them all, and any model.
    return lambda: kind(4 * size * vectors, 4 * down / width, size * up / 2)


def learn(
    run: TrainingRun, loss_at: Callable[[int], Tensor], examples: int, share: tuple[float, float], rate: float
) -> None:
    """Of the run's parameters. `share` is where in the budget it is meant to begin, and where it ends."""
    parameters = run.state["parameters"]
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.99))
    if "optimiser" in run.state:
        optimiser.load_state_dict(run.state["optimiser"])
    began = run.state.setdefault("began", min(run.share_spent, share[0]))
    for step in count(run.state.get("steps", 0)):
        done = max(step / _MOST_EPOCHS / examples, (run.share_spent - began) / (share[1] - began))
        if done >= 1 and step:
            break
        run.tick(f"Learning, in epoch {step // examples + 1}")
        optimiser.param_groups[0]["lr"] = (
            rate * min(1, (step + 1) / _WARM_UP_STEPS) * (1 + math.cos(math.pi * done)) / 2
        )
        optimiser.zero_grad()
        loss_at(step).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimiser.step()
        run.state |= {"steps": step + 1, "optimiser": optimiser.state_dict()}
