"""The top_k and merge graphs on torch tensors: with our CUDA kernels, or with torch's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyllm_plugins.operations import Buffer, Launcher, Merge, Operation, TopK
from lazyllm_runtime.backends.base import Graph
from lazyllm_runtime.backends.torch.memory import TorchMemory


class TorchSelection:
    def top_k(self, scores: Tensor, slots: Tensor, places: Tensor, chosen: Tensor) -> None:
        values = scores.mean(0)[slots].nan_to_num(-torch.inf, torch.inf, -torch.inf)
        chosen.copy_(values.argsort(descending=True, stable=True)[: len(places)].sort().values)

    def merge(
        self,
        aux: Tensor,
        hidden: Tensor,
        dropped: Tensor,
        dropped_rows: Tensor,
        revived_rows: Tensor,
        aux_out: Tensor,
        revived: Tensor,
    ) -> None:
        aux_out[dropped_rows] = hidden[dropped]
        revived.copy_(aux[revived_rows])


class KernelSelection:
    def __init__(self, memory: TorchMemory, launcher: Launcher) -> None:
        self._memory = memory
        self._launcher = launcher

    def top_k(self, scores: Tensor, slots: Tensor, places: Tensor, chosen: Tensor) -> None:
        self._run(TopK(), [scores.mean(0)[slots], places], [chosen])

    def merge(self, aux_out: Tensor, revived: Tensor, **inputs: Tensor) -> None:
        names = "aux", "hidden", "dropped", "dropped_rows", "revived_rows"
        self._run(Merge(), [inputs[name] for name in names], [aux_out, revived])

    def _run(self, operation: Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        sources, targets = (
            [Buffer(self._memory.address(tensor), tuple(tensor.shape)) for tensor in side] for side in (inputs, outputs)
        )
        for launch in operation.launches(sources, targets):
            self._launcher(launch, self._memory.stream_handle)


def selection_graphs(memory: TorchMemory, launcher: Launcher | None) -> dict[str, Graph]:
    selection = KernelSelection(memory, launcher) if launcher else TorchSelection()
    return {"top_k": selection.top_k, "merge": selection.merge}
