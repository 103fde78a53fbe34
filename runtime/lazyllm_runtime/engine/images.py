"""What a prefill does for its images. From then on, visual tokens are prompt tokens like any others."""

import numpy as np

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.cache.aux_cache import AuxCache
from lazyllm_runtime.engine.work import Computation, TileWork
from lazyllm_runtime.vision.registers import VisualLayout


def embed_images(visual: VisualLayout, aux_cache: AuxCache, reused_tokens: int) -> Computation[None]:
    """Replace the placeholders' states. The encoder skips a tile that the prefix cache had."""
    for tile in visual.tiles:
        if (start := max(tile.tokens.start, reused_tokens)) < tile.tokens.stop:
            features = (yield TileWork(tile.pixels)) if tile.features is None else tile.features
            aux_cache.states[start : tile.tokens.stop] = features[start - tile.tokens.start :]
        own = visual.registers_of(tile)
        if visual.registers and (start := max(own.start, reused_tokens)) < own.stop:
            aux_cache.states[start : own.stop] = visual.registers.vectors[start - own.start :]


def adapting(visual: VisualLayout | None, chunk: Indices) -> tuple[Adapters, Indices] | None:
    """For LayerWork."""
    if not (visual and visual.registers and chunk[0] < visual.adapted_stop):
        return None
    return visual.registers, np.flatnonzero(visual.is_visual[chunk] | visual.is_register[chunk])
