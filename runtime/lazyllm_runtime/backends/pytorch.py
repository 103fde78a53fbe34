"""The checkpoint's own layer modules, the ones that the exporter traces, on any torch device."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from lazyllm_runtime.backends.base import Backend, Graph
from lazyllm_runtime.backends.selection import open_selection, selection_graphs, soft_capped, visible_slots
from lazyllm_runtime.backends.torch_memory import GRAPH_SLOT_BUCKET, Replays, TorchMemory
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.skeleton import LayerCall, Skeleton
from lazyllm_runtime.stored_model import stored_config, stored_weights
from lazyllm_runtime.weightless_model import set_parameter, stored_names

# Not cuDNN, which builds a plan for each new shape: nearly every revival has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _AttentionReached(Exception):
    pass


@dataclass(frozen=True)
class _SharedByLayers:
    positions: Tensor
    calls: list[LayerCall]
    slots: Tensor
    biases: dict[int, Tensor]
    """By sliding window, [rows, filled]. Absent where attention is plain causal."""


class TorchBackend(Backend):
    memory: TorchMemory

    def __init__(self, bundle: Bundle, device: torch.device, threads: int | None) -> None:
        bundle.verify_files(".safetensors")
        if threads:
            torch.set_num_threads(threads)
        on_gpu = device.type == "cuda"
        self.memory = TorchMemory(device)
        self.chunk_rows = 4096 if on_gpu else 1024
        self.slot_bucket = GRAPH_SLOT_BUCKET if on_gpu else 1
        self._replays = Replays() if on_gpu else None
        self._selection = selection_graphs(bundle.manifest, open_selection(bundle.manifest, self.memory))
        self._dtype = getattr(torch, bundle.manifest.dtype)
        self._kinds = bundle.manifest.attention
        self._shared: _SharedByLayers | None = None
        with self.memory.active():
            self._skeleton = _load(bundle, self._dtype, device)

    def graph(self, name: str) -> Graph:
        if name in self._selection:
            return self._selection[name]
        if name.startswith("layer_"):
            return partial(self._layer, int(name.removeprefix("layer_")))
        if name.startswith("queries_"):
            return partial(self._queries, int(name.removeprefix("queries_")))
        return self._embedding if name == "embedding" else self._head

    def _embedding(self, token_ids: Tensor, positions: Tensor, hidden: Tensor) -> None:
        hidden.copy_(self._skeleton.embed(token_ids, positions))

    def _head(self, states: Tensor, rows: Tensor, logits: Tensor) -> None:
        logits.copy_(self._skeleton.logits(states.index_select(0, rows)))

    def _queries(self, index: int, states: Tensor, rows: Tensor, positions: Tensor, queries: Tensor) -> None:
        def attend(query: Tensor, *_: object) -> Tensor:
            queries.copy_(query[0].transpose(0, 1))
            raise _AttentionReached

        call = self._skeleton.layer_calls(torch.zeros_like(rows), positions, index + 1)[index]
        with suppress(_AttentionReached):
            self._skeleton.run_layer(index, states.index_select(0, rows), call, attend)

    def _layer(self, index: int, *, masked: NDArray[Any], **arrays: Tensor) -> None:
        positions, key_positions = arrays["positions"], arrays["key_positions"]
        # The executor makes one `positions` view for each pass over a stretch, so this runs once a pass.
        if self._shared is None or self._shared.positions is not positions:
            plain = not masked[0] and len(positions) > 1
            windows = {kind.sliding_window for kind in self._kinds if kind.sliding_window or kind.softcap or not plain}
            biases = {
                window: torch.where(visible_slots(positions, key_positions, window), 0.0, -torch.inf).to(self._dtype)
                for window in windows
            }
            slots = arrays["first_slot"] + torch.arange(len(positions), device=positions.device)
            calls = self._skeleton.layer_calls(torch.zeros_like(slots), positions)
            self._shared = _SharedByLayers(positions, calls, slots, biases)
        shared, bias = self._shared, self._shared.biases.get(self._kinds[index].sliding_window)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float) -> Tensor:
            arrays["queries"].copy_(query[0].transpose(0, 1))
            keys = arrays["key_cache"].index_copy_(2, shared.slots, key)[:, :, : len(key_positions)]
            values = arrays["value_cache"].index_copy_(2, shared.slots, value)[:, :, : len(key_positions)]
            with sdpa_kernel(_ATTENTION_KERNELS):
                return _attention(query, keys, values, bias, scale, softcap).transpose(1, 2)

        states = arrays["states"].index_select(0, arrays["rows"])
        arrays["hidden"].copy_(self._skeleton.run_layer(index, states, shared.calls[index], attend))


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
    stored = {name: nn.Parameter(tensor.to(device), requires_grad=False) for name, tensor in stored_weights(bundle)}
    for name, stored_name in stored_names(skeleton.model, stored).items():
        if stored_name not in stored or stored[stored_name].shape != skeleton.model.get_parameter(name).shape:
            raise bundle.damaged(f"config.json does not match the stored {name}")
        set_parameter(skeleton.model, name, stored[stored_name])
    skeleton.model.to(device)
    return skeleton
