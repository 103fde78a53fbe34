"""The checkpoint's own layer modules, the ones that the exporter traces, on any torch device."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from lazyllm_runtime.backends.base import GPU_TUNING, Graph, Tuning
from lazyllm_runtime.backends.stepwise import DeviceSegment, StepwiseBackend
from lazyllm_runtime.backends.torch.memory import Replays, TorchMemory
from lazyllm_runtime.backends.torch.selection import open_selection, selection_graphs, soft_capped
from lazyllm_runtime.backends.torch.skeleton import LayerCall, Skeleton
from lazyllm_runtime.backends.torch.weightless_model import set_parameter, stored_names
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.weights import stored_config, stored_weights
from lazyllm_runtime.cache.slot_index import visible_slots

# Not cuDNN, which builds a plan for each new shape: nearly every revival has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _AttentionReached(Exception):
    pass


@dataclass(frozen=True)
class _Attending:
    """A segment, with what all of a call's layers share."""

    segment: DeviceSegment
    slots: Tensor
    biases: dict[int, Tensor]
    """By sliding window, [rows, filled]. Absent where attention is plain causal."""


class TorchBackend(StepwiseBackend):
    memory: TorchMemory
    batches = True

    def __init__(self, bundle: Bundle, device: torch.device, threads: int | None) -> None:
        bundle.verify_files(".safetensors")
        if threads:
            torch.set_num_threads(threads)
        on_gpu, memory = device.type == "cuda", TorchMemory(device)
        self.replays = Replays() if on_gpu else None
        self._selection = selection_graphs(bundle.manifest, open_selection(bundle.manifest, memory))
        self._dtype = getattr(torch, bundle.manifest.dtype)
        with memory.active():
            self._skeleton = _load(bundle, self._dtype, device)
        super().__init__(bundle.manifest, memory, GPU_TUNING if on_gpu else Tuning())

    def _open(self, name: str) -> Graph:
        return partial(_embed, self._skeleton) if name == "embedding" else self._selection[name]

    def _head(self, count: int, logits: Tensor) -> None:
        logits.copy_(self._skeleton.logits(self._states[:count]))

    def _compute_queries(self, layer: int, positions: NDArray[np.float32]) -> None:
        def attend(query: Tensor, *_: object) -> Tensor:
            self._queries[: len(positions)].copy_(query[0].transpose(0, 1))
            raise _AttentionReached

        call = self._layer_calls(self.memory.array(positions), layer + 1)[layer]
        with suppress(_AttentionReached):
            self._skeleton.run_layer(layer, self._states[: len(positions)], call, attend)

    def _layer_calls(self, positions: Tensor, count: int) -> list[LayerCall]:
        return self._skeleton.layer_calls(torch.zeros_like(positions, dtype=torch.int64), positions, count)

    def _call_layers(self, layers: range, positions: Tensor, segments: Sequence[DeviceSegment]) -> None:
        calls = self._layer_calls(positions, layers.stop)
        attending = [self._attending(segment, positions[segment.rows]) for segment in segments]
        hidden = states = self._states[: len(positions)]
        for layer in layers:
            hidden = self._skeleton.run_layer(layer, hidden, calls[layer], partial(self._attend, layer, attending))
        states.copy_(hidden)

    def _attending(self, segment: DeviceSegment, positions: Tensor) -> _Attending:
        plain = not segment.masked and len(positions) > 1
        kinds = self.manifest.attention
        biases = {
            window: torch.where(visible_slots(positions, segment.key_positions, window), 0.0, -torch.inf).to(
                self._dtype
            )
            for window in {kind.sliding_window for kind in kinds if kind.sliding_window or kind.softcap or not plain}
        }
        return _Attending(segment, segment.first_slot + self._every_row[: len(positions)], biases)

    def _attend(
        self,
        layer: int,
        attending: Sequence[_Attending],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float,
    ) -> Tensor:
        self._queries[: query.shape[2]].copy_(query[0].transpose(0, 1))
        window, contexts = self.manifest.attention[layer].sliding_window, []
        with sdpa_kernel(_ATTENTION_KERNELS):
            for each in attending:
                rows, filled = each.segment.rows, len(each.segment.key_positions)
                keys, values = (
                    cache.index_copy_(2, each.slots, new[:, :, rows])[:, :, :filled]
                    for cache, new in zip(each.segment.caches[layer], (key, value), strict=True)
                )
                context = _attention(query[:, :, rows], keys, values, each.biases.get(window), scale, softcap)
                contexts.append(context.transpose(1, 2))
        return torch.cat(contexts, 1) if len(contexts) > 1 else contexts[0]


def _embed(skeleton: Skeleton, token_ids: Tensor, positions: Tensor, hidden: Tensor) -> None:
    hidden.copy_(skeleton.embed(token_ids, positions))


def _attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """query [1, heads, rows, head_size], keys and values [1, kv_heads, filled, head_size] -> the shape of query"""
    (_, heads, rows, head_size), (_, kv_heads, filled, _) = query.shape, keys.shape
    if bias is None:
        causal = causal_lower_right(rows, filled)
        return scaled_dot_product_attention(query, keys, values, causal, scale=scale, enable_gqa=heads != kv_heads)
    # A group's heads become more rows of one head, because the fused kernels that take a mask do not take groups.
    folded = query.reshape(1, kv_heads, -1, head_size)
    bias = bias.repeat(heads // kv_heads, 1) if rows > 1 else bias
    # Those kernels have no soft cap. They divide work by query rows, so one row would leave most of a GPU idle.
    if rows == 1 or softcap:
        context = (soft_capped(folded * scale @ keys.mT, softcap) + bias).softmax(-1) @ values
    else:
        context = scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
    return context.reshape(query.shape)


def _load(bundle: Bundle, dtype: torch.dtype, device: torch.device) -> Skeleton:
    skeleton = Skeleton(stored_config(bundle), dtype)
    # Copies, because safetensors maps its files, and those may be overwritten.
    stored = {name: nn.Parameter(tensor.to(device, copy=True), False) for name, tensor in stored_weights(bundle)}
    for name, stored_name in stored_names(skeleton.model, stored).items():
        if stored_name not in stored or stored[stored_name].shape != skeleton.model.get_parameter(name).shape:
            raise bundle.damaged(f"config.json does not match the stored {name}")
        set_parameter(skeleton.model, name, stored[stored_name])
    skeleton.model.to(device)
    return skeleton
