"""Let a reference follow a bundle where a router's scores nearly tie, since either choice of expert is then right.

A bundle does not say what it chose. So the layer runs again with each close alternative, and a row takes the one that
explains the bundle's result. A router follows attention, so one row's choice changes no other row of that layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DEPTH = 3
"""How many of the last that were chosen, and of the first that were not, may change places."""
_SUSPECT, _EXPLAINED = 0.25, 0.7
"""A row is tried again if its error is this share of the tolerance, and changes if that leaves this share of it."""


class Routing(TorchFunctionMode):
    """Records each `topk` that has one list of scores a row. By the call's number, `forced` gives it other results."""

    def __init__(self, rows: int, forced: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._rows, self._forced = rows, forced
        self.scores: list[Tensor] = []
        self.chosen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or result.indices.shape[:-1].numel() != self._rows:
            return result
        scores = args[0] if args else kwargs["input"]
        chosen = self._forced.get(len(self.chosen), result.indices).view_as(result.indices)
        self.scores.append(scores.reshape(self._rows, -1).clone())
        self.chosen.append(chosen.reshape(self._rows, -1).clone())
        return type(result)((scores.gather(-1, chosen), chosen))


@dataclass(frozen=True)
class Settled:
    chosen: dict[int, Tensor]
    """For `Routing`."""
    gaps: dict[int, float]
    """By row that changed: how much lower its expert scores than the one passed over, as a share of the largest."""


def settle(errors: Callable[[], Tensor], rows: int, tolerance: float, tie: float) -> Settled:
    """`errors` runs the reference's layer, and gives each row's distance from the bundle's result."""
    with Routing(rows, {}) as first:
        least = errors()
    chosen, gaps = dict(enumerate(first.chosen)), dict[int, float]()
    for call, (scores, own) in enumerate(zip(first.scores, first.chosen, strict=True)):
        for other in _alternatives(scores, own.shape[1]):
            gap = _gaps(scores, other)
            differs = (other.sort().values != own.sort().values).any(1)
            if (tried := differs & (gap <= tie) & (least > _SUSPECT * tolerance)).any():
                with Routing(rows, {call: other.where(tried[:, None], own)}) as trial:
                    found = errors()
                better = tried & (found < _EXPLAINED * least)
                least = found.where(better, least)
                chosen = {each: trial.chosen[each].where(better[:, None], kept) for each, kept in chosen.items()}
                gaps |= {row: float(gap[row]) for row in better.nonzero()[:, 0].tolist()}
    return Settled(chosen, gaps)


def _alternatives(scores: Tensor, count: int) -> Iterator[Tensor]:
    """The first is for exact ties, which ONNX gives to the lower number, and torch to any."""
    ranked, spare = scores.argsort(dim=1, descending=True, stable=True), scores.shape[1] - count
    yield ranked[:, :count]
    for leaving, entering in product(range(min(_DEPTH, count)), range(min(_DEPTH, spare))):
        yield ranked[:, [*(rank for rank in range(count) if rank != count - 1 - leaving), count + entering]]
    if min(count, spare) > 1:
        yield ranked[:, [*range(count - 2), count, count + 1]]


def _gaps(scores: Tensor, chosen: Tensor) -> Tensor:
    worst_kept, best_dropped = scores.gather(1, chosen).amin(1), scores.scatter(1, chosen, -torch.inf).amax(1)
    largest = scores.abs().where(scores > torch.finfo(scores.dtype).min / 2, 0).amax(1)  # Some are masked.
    return (best_dropped - worst_kept) / largest.clamp(1e-30)
