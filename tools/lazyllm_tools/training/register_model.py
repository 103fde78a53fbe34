"""The forward pass with registers, with gradients. The questions on one picture share the rows of its tiles."""

from functools import partial
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.slot_index import visible_slots
from lazyllm_runtime.backends.torch.attention import masked_attention
from lazyllm_runtime.backends.torch.memory import TorchMemory
from lazyllm_runtime.vision.registers import VisualLayout, starting_states, visual_layers
from lazyllm_runtime.vision.visual_prompt import Tile
from lazyllm_tools.training.frozen_model import FrozenModel


class Example(TypedDict):
    """One picture. It is a dictionary, so that a run can be saved."""

    opening: list[int]
    """The tokens up to the end of its last tile."""
    tile_starts: list[int]
    features: Tensor
    """[tiles, tokens, hidden]"""
    branches: list[tuple[list[int], list[int]]]
    """For each question, the rest of the prompt, and the dense model's answer."""
    likeliest: Tensor
    chances: Tensor
    """[answers' tokens, top] both: the dense model's predictions."""


class RegisterModel(FrozenModel):
    def logits(self, registers: Adapters, example: Example) -> Tensor:
        """[answers' tokens, vocab]"""
        device, features = self._device, example["features"]
        tiles = [
            Tile(range(start, start + features.shape[1]), np.empty(0, np.uint8)) for start in example["tile_starts"]
        ]
        layout = VisualLayout(tiles, len(example["opening"]), registers)
        # A row is a token, its position, its branch, and whether it predicts. Branch 0 is seen by all.
        rows = [(token, place, 0, 0) for place, token in enumerate(layout.with_registers(np.array(example["opening"])))]
        for branch, (question, answer) in enumerate(example["branches"], 1):
            own = enumerate(question + answer[:-1])
            rows += [(token, len(layout) + place, branch, place >= len(question) - 1) for place, token in own]
        token_ids, positions, branches, predicts = torch.tensor(np.array(rows), device=device).T
        is_visual, is_register = (
            torch.tensor(np.pad(mask, (0, len(rows) - len(mask))), device=device)
            for mask in (layout.is_visual, layout.is_register)
        )
        hidden = self._skeleton.embed(token_ids, positions.float()).float()
        hidden[is_visual] = features.flatten(0, 1).to(hidden)
        hidden[is_register] = torch.cat([starting_states(registers, each, TorchMemory(device)) for each in features])
        cut, layer_count = visual_layers(len(self._windows)), len(self._windows)
        for layers in range(cut), range(cut, layer_count):
            if layers.start:
                columns = hidden, token_ids, positions, branches, predicts, is_register, is_visual
                hidden, token_ids, positions, branches, predicts, is_register, is_visual = (
                    each[~is_visual] for each in columns
                )
            allowed, adapted = (branches == 0) | (branches == branches[:, None]), is_visual | is_register
            calls = self._skeleton.layer_calls(token_ids, positions.float())
            for layer in layers:
                bias = self._bias(allowed & visible_slots(positions, positions, self._windows[layer]))
                hidden = hidden.index_put((adapted,), registers.adapted(layer, hidden[adapted]))
                hidden = self._skeleton.run_layer(
                    layer, hidden.to(self._dtype), calls[layer], partial(_attend, bias)
                ).float()
        return self._skeleton.logits(hidden[predicts == 1].to(self._dtype)).view(int(predicts.sum()), -1)


def _attend(
    bias: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float, *sinks: Tensor
) -> Tensor:
    return masked_attention(query, key, value, bias, scale, softcap, *sinks).transpose(1, 2)
