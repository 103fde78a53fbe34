"""The checkpoint's own layer modules, the ones that the exporter traces, on any torch device."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lazyllm_runtime.backends.base import GPU_TUNING, Backend, Graph, Tuning
from lazyllm_runtime.backends.batch import ForwardBatch
from lazyllm_runtime.backends.slot_index import visible_slots
from lazyllm_runtime.backends.torch.attention import causal_attention, masked_attention
from lazyllm_runtime.backends.torch.device_batch import DeviceBatch, DeviceSegment, Uploader
from lazyllm_runtime.backends.torch.encoder import open_encoder
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.backends.torch.replays import Replays
from lazyllm_runtime.backends.torch.selection import open_selection, selection_graphs
from lazyllm_runtime.backends.torch.skeleton import LayerCall, Skeleton
from lazyllm_runtime.backends.torch.weightless_model import set_parameter, stored_names
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import ENCODER, Manifest
from lazyllm_runtime.bundle.weights import stored_config, stored_weights

_MOST_REPLAYED_ROWS = 256
"""Past this many, the kernels take longer than launching them does."""
_ACTIVATION_SHARE = 0.1
"""Of the GPU's free memory."""
_STATES_A_ROW = 16
"""A row's activations at their peak, in hidden states."""
_MOST_CHUNK_ROWS = 32768


class _AttentionReached(Exception):
    pass


class TorchBackend(Backend):
    memory: TorchMemory
    batches = joins_head = True

    def __init__(self, bundle: Bundle, device: torch.device, threads: int | None) -> None:
        bundle.verify_files(".safetensors")
        if threads:
            torch.set_num_threads(threads)
        manifest, on_gpu, memory = bundle.manifest, device.type == "cuda", TorchMemory(device)
        self.replays = Replays(one_a_layer=False) if on_gpu else None
        self._graphs_by_name = selection_graphs(manifest, open_selection(manifest, memory))
        self._dtype, self._uploader = getattr(torch, manifest.dtype), Uploader(memory)
        with memory.active():
            self._skeleton = load_skeleton(bundle, self._dtype, device)
            self._graphs_by_name["embedding"] = partial(_embed, self._skeleton)
            if manifest.vision:
                self._graphs_by_name[ENCODER] = open_encoder(bundle, self._dtype, device)
            self._logits = memory.zeros((manifest.head_rows, manifest.shape.vocab_size), "float32")
        tuning = gpu_tuning(manifest, torch.cuda.mem_get_info(device)[0]) if on_gpu else Tuning()
        super().__init__(manifest, memory, tuning)

    def run_to_logits(self, layers: range, batch: ForwardBatch) -> tuple[Tensor, NDArray[np.float32]]:
        self._load(layers, batch)
        self._run(layers, batch, with_head=True)
        return self._queries[: len(batch)], self.memory.download(self._logits[: len(batch)])

    def queries_for(self, layer: int, positions: NDArray[np.float32]) -> Tensor:
        queries: Tensor = self._queries[: len(positions)]

        def attend(query: Tensor, *_: object) -> Tensor:
            queries.copy_(query[0].transpose(0, 1))
            raise _AttentionReached

        call = self._layer_calls(None, self.memory.array(positions), layer + 1)[layer]
        with suppress(_AttentionReached):
            self._skeleton.run_layer(layer, self._states[: len(positions)], call, attend)
        return queries

    def head(self, count: int, finished: bool) -> NDArray[np.float32]:
        return self.memory.download(self._skeleton.logits(self._states[:count]).float()).reshape(count, -1)

    def _open(self, name: str) -> Graph:
        return self._graphs_by_name[name]

    def _load(self, layers: range, batch: ForwardBatch) -> None:
        if batch.ids_to_embed(layers) is None:  # Otherwise the embedding is part of what is replayed.
            super()._load(layers, batch)

    def _forward(self, layers: range, batch: ForwardBatch) -> Tensor:
        self._run(layers, batch, with_head=False)
        hidden: Tensor = self._states[: len(batch)]
        return hidden

    def _layer_calls(self, token_ids: Tensor | None, positions: Tensor, count: int) -> list[LayerCall]:
        token_ids = torch.zeros_like(positions, dtype=torch.int64) if token_ids is None else token_ids
        return self._skeleton.layer_calls(token_ids, positions, count)

    def _run(self, layers: range, batch: ForwardBatch, with_head: bool) -> None:
        repeats = len(batch) <= _MOST_REPLAYED_ROWS and all(segment.decoding for segment in batch.segments)
        replays = self.replays if repeats else None
        on_device = self._uploader.upload(layers, batch, self.tuning.slot_bucket if replays else None)
        run = partial(self._call_layers, layers, on_device, with_head)
        if replays:
            replays(layers, (with_head, on_device.shapes_and_addresses()), run)
        else:
            run()

    def _call_layers(self, layers: range, batch: DeviceBatch, with_head: bool) -> None:
        calls = self._layer_calls(batch.token_ids, batch.positions, layers.stop)
        biases = [self._biases(segment, batch.positions[segment.rows]) for segment in batch.segments]
        hidden = self._states.index_select(0, batch.sources) if batch.token_ids is None else calls[0][0][0][0]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float) -> Tensor:
            if layer == layers[-1]:
                self._queries.index_copy_(0, batch.sources, query[0].transpose(0, 1).to(self._dtype))
            contexts = []
            for segment, by_window in zip(batch.segments, biases, strict=True):
                rows, filled = segment.rows, len(segment.key_positions)
                keys, values = (
                    cache.index_copy_(2, batch.slots[rows], new[:, :, rows])[:, :, :filled]
                    for cache, new in zip(segment.caches[layer], (key, value), strict=True)
                )
                if (bias := by_window.get(self.manifest.attention[layer].sliding_window)) is None:
                    context = causal_attention(query[:, :, rows], keys, values, scale)
                else:
                    context = masked_attention(query[:, :, rows], keys, values, bias, scale, softcap)
                contexts.append(context.transpose(1, 2))
            return torch.cat(contexts, 1) if len(contexts) > 1 else contexts[0]

        for layer in layers:
            hidden = self._skeleton.run_layer(layer, hidden, calls[layer], partial(attend, layer))
        if with_head:
            self._logits.index_copy_(0, batch.sources, self._skeleton.logits(hidden).view(len(hidden), -1))
        else:
            self._states.index_copy_(0, batch.sources, hidden.to(self._dtype))

    def _biases(self, segment: DeviceSegment, positions: Tensor) -> dict[int, Tensor]:
        """By sliding window, [rows, filled]. Absent where attention is plain causal."""
        plain, kinds = not segment.masked and len(positions) > 1, self.manifest.attention
        windows = {kind.sliding_window for kind in kinds if kind.sliding_window or kind.softcap or not plain}
        visible = {window: visible_slots(positions, segment.key_positions, window) for window in windows}
        return {
            window: torch.zeros_like(seen, dtype=self._dtype).masked_fill_(~seen, -torch.inf)
            for window, seen in visible.items()
        }


def gpu_tuning(manifest: Manifest, free_bytes: int) -> Tuning:
    """Only a prompt in one chunk can use cuDNN, so chunks are as long as memory allows, unless they need masks."""
    if any(kind.sliding_window or kind.softcap for kind in manifest.attention):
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
