"""Victor (Wen et al., 2024): learned registers follow each tile's tokens, which are dropped after the third layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.memory import Array, Indices, Memory
from lazyllm_runtime.vision.visual_prompt import Tile

_VISUAL_LAYERS = 3


def visual_layers(layer_count: int) -> int:
    """How many the visual tokens pass."""
    return min(_VISUAL_LAYERS, layer_count - 1)


def starting_states(registers: Adapters, features: Array, memory: Memory) -> Array:
    """[registers, hidden] Each is its vector plus the mean of its share of a tile's features.

    The paper has only the vectors, but three frozen layers learn to gather little into those.
    """
    count, wide = len(registers.vectors), memory.zeros(tuple(features.shape), "float32")
    wide[:] = features
    shares = np.arange(len(features)) * count // len(features) == np.arange(count)[:, None]
    means = shares / shares.sum(1, keepdims=True).clip(1)
    return registers.vectors + memory.array(means.astype(np.float32)) @ wide


@dataclass(frozen=True)
class VisualLayout:
    """Where the tiles and their registers lie among the tokens that the model is given."""

    sent_tiles: Sequence[Tile]
    sent_tokens: int
    registers: Adapters | None = None
    """A vector for each of a tile's registers, and before each layer an adapter for those and the visual tokens."""

    @property
    def a_tile(self) -> int:
        return len(self.registers.vectors) if self.registers else 0

    def __len__(self) -> int:
        return self.sent_tokens + self.a_tile * len(self.sent_tiles)

    @cached_property
    def tiles(self) -> list[Tile]:
        shifts = (self.a_tile * index for index in range(len(self.sent_tiles)))
        return [
            replace(tile, tokens=range(tile.tokens.start + shift, tile.tokens.stop + shift)) if shift else tile
            for tile, shift in zip(self.sent_tiles, shifts, strict=True)
        ]

    @cached_property
    def is_visual(self) -> NDArray[np.bool_]:
        return self._mask([tile.tokens for tile in self.tiles])

    @cached_property
    def is_register(self) -> NDArray[np.bool_]:
        return self._mask([self.registers_of(tile) for tile in self.tiles])

    @property
    def adapted_stop(self) -> int:
        """The tokens before this run together with those that the adapters change."""
        return self.registers_of(self.tiles[-1]).stop if self.registers else 0

    def registers_of(self, tile: Tile) -> range:
        return range(tile.tokens.stop, tile.tokens.stop + self.a_tile)

    def with_registers(self, sent_ids: Indices) -> Indices:
        """Each has the placeholder's id."""
        token_ids = np.full(len(self), sent_ids[self.sent_tiles[0].tokens.start])
        token_ids[~self.is_register] = sent_ids
        return token_ids

    def keyed(self, salted_ids: Indices) -> Indices:
        """For the prefix cache. Every picture has the same placeholders, and adapted states are no plain ones."""
        keys = salted_ids.copy()
        for tile in self.tiles:
            keys[tile.tokens.start : tile.tokens.stop] ^= np.frombuffer(tile.digest, np.int64) & (2**62 - 1)
        keys[: self.adapted_stop] = ~keys[: self.adapted_stop]
        return keys

    def _mask(self, spans: Sequence[range]) -> NDArray[np.bool_]:
        mask = np.zeros(len(self), np.bool_)
        for span in spans:
            mask[span.start : span.stop] = True
        return mask
