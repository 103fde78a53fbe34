"""The importance, top_k and merge graphs on torch tensors: with our CUDA kernels, or with torch's own operations."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lazyllm_plugins.operations import Buffer, Importance, Launcher, Merge, Operation, TopK
from lazyllm_runtime.backends.base import Graph
from lazyllm_runtime.backends.memory import dtype_name
from lazyllm_runtime.backends.slot_index import visible_slots
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.bundle.manifest import Manifest, importance_names
from lazyllm_runtime.errors import LazyLLMError, needing_extra

logger = logging.getLogger("lazyllm_runtime")


def soft_capped(logits: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


class TorchSelection:
    def importance(
        self,
        kind: Importance,
        queries: Tensor,
        positions: Tensor,
        key_cache: Tensor,
        key_positions: Tensor,
        scores: Tensor,
    ) -> None:
        keys = key_cache[0, :, : len(key_positions)].float()
        grouped = queries[-len(positions) :].float().unflatten(1, (len(keys), -1))
        logits = soft_capped(kind.scale * torch.einsum("wkgd,ksd->kgws", grouped, keys).flatten(0, 1), kind.softcap)
        visible = visible_slots(positions, key_positions, kind.sliding_window)
        scores.copy_(logits.masked_fill(~visible, -torch.inf).softmax(-1).mean(1))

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

    def importance(
        self,
        kind: Importance,
        queries: Tensor,
        positions: Tensor,
        key_cache: Tensor,
        key_positions: Tensor,
        scores: Tensor,
    ) -> None:
        self._run(kind, [queries, positions, key_cache, key_positions], [scores])

    def top_k(self, scores: Tensor, slots: Tensor, places: Tensor, chosen: Tensor) -> None:
        self._run(TopK(), [scores.mean(0)[slots], places], [chosen])

    def merge(self, aux_out: Tensor, revived: Tensor, **inputs: Tensor) -> None:
        names = "aux", "hidden", "dropped", "dropped_rows", "revived_rows"
        self._run(Merge(), [inputs[name] for name in names], [aux_out, revived])

    def _run(self, operation: Operation, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        # torch's allocator reuses this block, and in stream order, so freeing it before the kernels have run is safe.
        size = operation.workspace_bytes([tensor.shape for tensor in inputs])
        workspace = torch.empty(size, dtype=torch.uint8, device=self._memory.device)
        sources, targets = (
            [Buffer(self._memory.address(tensor), tuple(tensor.shape)) for tensor in side] for side in (inputs, outputs)
        )
        for launch in operation.launches(dtype_name(inputs[0]), sources, targets, workspace.data_ptr()):
            self._launcher(launch, self._memory.stream_handle)


def load_kernels(memory: TorchMemory, dtype: str) -> Launcher:
    with needing_extra("cuda"):
        from lazyllm_plugins.cuda_kernels import current_launcher
    with memory.active():
        memory.zeros((1,), "float32")  # Makes torch's context current on this thread.
        try:
            return current_launcher(dtype)
        except RuntimeError as error:
            raise LazyLLMError(f"cannot load the CUDA kernels: {error}; they need a driver for CUDA 13") from error


def open_selection(manifest: Manifest, memory: TorchMemory) -> TorchSelection | KernelSelection:
    if memory.device.type == "cuda":
        try:
            return KernelSelection(memory, load_kernels(memory, manifest.dtype))
        except LazyLLMError as error:
            logger.warning("tokens are selected with torch's own GPU operations, which is slower: %s", error)
    return TorchSelection()


def selection_graphs(manifest: Manifest, selection: TorchSelection | KernelSelection) -> dict[str, Graph]:
    graphs: dict[str, Graph] = {"top_k": selection.top_k, "merge": selection.merge}
    for kind, name in importance_names(manifest.attention).items():
        graphs[name] = partial(selection.importance, Importance(kind.scale, kind.softcap, kind.sliding_window))
    return graphs
