"""The checkpoint's own layer modules, the ones that the exporter traces, on any torch device."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lazyllm_runtime.backends.base import GPU_TUNING, Graph, Tuning
from lazyllm_runtime.backends.paged.backend import AttendInLayer, Call, PagedBackend
from lazyllm_runtime.backends.paged.recurrence import BatchRecurrence
from lazyllm_runtime.backends.torch.attention import FusedPrefill
from lazyllm_runtime.backends.torch.encoder import open_encoder
from lazyllm_runtime.backends.torch.kernels import decode_attention, kernels_if_any
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.backends.torch.replays import Replays
from lazyllm_runtime.backends.torch.selection import selection_graphs
from lazyllm_runtime.backends.torch.skeleton import LayerCall, Skeleton
from lazyllm_runtime.backends.torch.weightless_model import set_parameter, stored_names
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import ENCODER, Manifest, Recurrence
from lazyllm_runtime.bundle.weights import stored_config, stored_weights
from lazyllm_runtime.errors import LazyLLMError

_ACTIVATION_SHARE = 0.1
"""Of the GPU's free memory."""
_STATES_A_ROW = 16
"""A row's activations at their peak, in hidden states."""
_MOST_CHUNK_ROWS = 32768


class _AttentionReached(Exception):
    pass


class TorchBackend(PagedBackend):
    memory: TorchMemory

    def __init__(self, bundle: Bundle, device: torch.device, threads: int | None) -> None:
        bundle.verify_files(".safetensors")
        if threads:
            torch.set_num_threads(threads)
        manifest, on_gpu, memory = bundle.manifest, device.type == "cuda", TorchMemory(device)
        self.replays, launcher = Replays() if on_gpu else None, kernels_if_any(memory, manifest.dtype)
        self._graphs_by_name, self._dtype = selection_graphs(memory, launcher), getattr(torch, manifest.dtype)
        with memory.active():
            self._skeleton = load_skeleton(bundle, self._dtype, device)
            self._graphs_by_name["embedding"] = partial(_embed, self._skeleton)
            if manifest.vision:
                self._graphs_by_name[ENCODER] = open_encoder(bundle, self._dtype, device)
        tuning = gpu_tuning(manifest, torch.cuda.mem_get_info(device)[0]) if on_gpu else Tuning()
        decode, prefill = decode_attention(manifest, memory, launcher), FusedPrefill(memory, tuning.mask_size)
        super().__init__(manifest, memory, tuning, decode, prefill)

    def queries_for(self, layer: int, positions: NDArray[np.float32]) -> Tensor:
        queries: Tensor = self._queries_of(layer, len(positions))

        def attend(query: Tensor, *_: object) -> Tensor:
            queries.copy_(query[0].transpose(0, 1))
            raise _AttentionReached

        call = self._layer_calls(None, self.memory.array(positions), layer + 1)[layer]
        with suppress(_AttentionReached):
            self._skeleton.run_layer(layer, self._states[: len(positions)], call, attend)
        return queries

    def _open(self, name: str) -> Graph:
        return self._graphs_by_name[name]

    def _layer_calls(self, token_ids: Tensor | None, positions: Tensor, count: int) -> list[LayerCall]:
        token_ids = torch.zeros_like(positions, dtype=torch.int64) if token_ids is None else token_ids
        return self._skeleton.layer_calls(token_ids, positions, count)

    def _compute(self, call: Call, attend: AttendInLayer, recur: BatchRecurrence | None) -> None:
        token_ids, states = self._token_ids[: call.rows] if call.embeds else None, self._states[: call.rows]
        calls = self._layer_calls(token_ids, self._positions[: call.rows], call.layers.stop)
        hidden = calls[0][0][0][0] if call.embeds else states

        def delegated(layer: int, query: Tensor, key: Tensor, value: Tensor, *_settings: object) -> Tensor:
            queries, keys, values = (
                each[0].transpose(0, 1).to(self._dtype).contiguous() for each in (query, key, value)
            )
            if layer == call.layers[-1]:
                self._queries_of(layer, call.rows).copy_(queries)
            attend(layer, queries, keys, values, context := torch.empty_like(queries))
            return context[None]

        def recurring(layer: int, kind: Recurrence, inputs: Tensor, taps: Tensor, gates: Tensor | None) -> Tensor:
            if not recur or kind != self.manifest.recurrence_of(layer):
                raise LazyLLMError(f"config.json and the manifest differ on layer {layer}, so the bundle is damaged")
            context = inputs.new_empty(call.rows, kind.width)
            recur(layer, inputs[0], taps, None if gates is None else gates[0], context)
            return context[None]

        for layer in call.layers:
            seams = partial(delegated, layer), partial(recurring, layer)
            hidden = self._skeleton.run_layer(layer, hidden, calls[layer], *seams)
        if call.with_head:
            self.memory.upload(self._logits, self._skeleton.logits(hidden))
        else:
            states.copy_(hidden)

    def _run_head(self, count: int) -> None:
        self.memory.upload(self._logits, self._skeleton.logits(self._states[:count]))


def gpu_tuning(manifest: Manifest, free_bytes: int) -> Tuning:
    """Only a prompt in one chunk can use cuDNN, so chunks are as long as memory allows. Not with masks or scans."""
    if manifest.recurrences or any(kind.sliding_window or kind.softcap for kind in manifest.attention):
        return GPU_TUNING
    row_bytes = _STATES_A_ROW * manifest.shape.hidden_size * getattr(torch, manifest.dtype).itemsize
    rows = 1 << max(0, int(_ACTIVATION_SHARE * free_bytes / row_bytes).bit_length() - 1)
    return replace(GPU_TUNING, chunk_rows=min(max(rows, GPU_TUNING.chunk_rows), _MOST_CHUNK_ROWS))


def _embed(skeleton: Skeleton, token_ids: Tensor, positions: Tensor, hidden: Tensor) -> None:
    hidden.copy_(skeleton.embed(token_ids, positions))


def load_skeleton(bundle: Bundle, dtype: torch.dtype, device: torch.device) -> Skeleton:
    skeleton = Skeleton(stored_config(bundle), dtype)
    # Copies, because safetensors maps its files, and those may be overwritten.
    stored = {name: nn.Parameter(tensor.to(device, dtype, copy=True), False) for name, tensor in stored_weights(bundle)}
    for name, stored_name in stored_names(skeleton.model, stored).items():
        if stored_name not in stored or stored[stored_name].shape != skeleton.model.get_parameter(name).shape:
            raise bundle.damaged(f"config.json does not match the stored {name}")
        set_parameter(skeleton.model, name, stored[stored_name])
    skeleton.model.to(device)
    return skeleton
