"""The streams' forward pass over a whole text, with gradients, on the checkpoint's own frozen layers."""

from functools import partial

import torch
from torch import Tensor

from lazyllm_runtime.backends.slot_index import visible_slots
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.backends.torch.attention import causal_attention, masked_attention
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.training.frozen_model import FrozenModel

TOP_LAYERS = 4


class StreamModel(FrozenModel):
    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        super().__init__(bundle, device)
        count = bundle.manifest.shape.layers
        self.top = range(max(1, count - TOP_LAYERS), count)

    @torch.no_grad()
    def frozen_states(self, token_ids: list[int]) -> Tensor:
        """[tokens, hidden] As they enter the top layers, on the host."""
        return self._run_main(range(self.top.start), None, token_ids)[0].cpu()

    def logits(self, streams: Streams, states: Tensor, tokens: range, count: int) -> Tensor:
        """[tokens, count, vocab]"""
        states = states.to(self._device)
        with torch.no_grad():
            caches = self._run_main(self.top, states, [0] * len(states))[1]
        owners = torch.arange(tokens.start, tokens.stop, device=self._device).repeat_interleave(count)
        positions = (owners + 1 + torch.arange(count, device=self._device).repeat(len(tokens))).float()
        main = torch.arange(len(states), device=self._device)
        allowed = torch.cat([main <= owners[:, None], owners == owners[:, None]], 1)
        key_positions = torch.cat([main, positions])

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float, *sinks: Tensor
        ) -> Tensor:
            keys, values = (torch.cat(pair, 2) for pair in zip(caches[layer], (key, value), strict=True))
            bias = self._bias(allowed & visible_slots(positions, key_positions, self._windows[layer]))
            return masked_attention(query, keys, values, bias, scale, softcap, *sinks).transpose(1, 2)

        calls = self._skeleton.layer_calls(torch.zeros_like(owners), positions)
        rows = streams.adapted(0, streams.started(states[tokens.start : tokens.stop].float(), count))
        for place, layer in enumerate(self.top, 1):
            rows = self._skeleton.run_layer(layer, rows.to(self._dtype), calls[layer], partial(attend, layer))
            rows = streams.adapted(place, rows.float())
        return self._skeleton.logits(rows.to(self._dtype)).view(len(tokens), count, -1)

    def _run_main(
        self, layers: range, states: Tensor | None, token_ids: list[int]
    ) -> tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]:
        """With the keys and values of the top layers."""
        positions, caches = torch.arange(len(token_ids), dtype=torch.float32, device=self._device), {}
        calls = self._skeleton.layer_calls(torch.tensor(token_ids, device=self._device), positions)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float, *sinks: Tensor
        ) -> Tensor:
            if layer in self.top:
                caches[layer] = key, value
            if not self._windows[layer] and not softcap and not sinks:
                return causal_attention(query, key, value, scale).transpose(1, 2)
            bias = self._bias(visible_slots(positions, positions, self._windows[layer]))
            return masked_attention(query, key, value, bias, scale, softcap, *sinks).transpose(1, 2)

        hidden = calls[0][0][0][0] if states is None else states
        for layer in layers:
            hidden = self._skeleton.run_layer(layer, hidden, calls[layer], partial(attend, layer))
        return hidden, caches
