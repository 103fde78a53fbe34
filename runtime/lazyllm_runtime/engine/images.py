"""What a prefill does for its images. From then on, visual tokens are prompt tokens like any others."""

import numpy as np

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.memory import Indices, Memory
from lazyllm_runtime.cache.aux_cache import AuxCache
from lazyllm_runtime.engine.work import Computation, TileWork
from lazyllm_runtime.vision.registers import VisualLayout, starting_states


def embed_images(visual: VisualLayout, aux_cache: AuxCache, reused_tokens: int, memory: Memory) -> Computation[None]:
    """Replace the placeholders' states. The encoder skips a tile that the prefix cache had."""
    for tile in visual.tiles:
        if (registers := visual.registers_of(tile)).stop <= reused_tokens:
            continue
        features = (yield TileWork(tile.pixels)) if tile.features is None else tile.features
        parts = {tile.tokens: features}
        if visual.registers:
            parts[registers] = starting_states(visual.registers, features, memory)
        for tokens, states in parts.items():
            start = max(tokens.start, reused_tokens)
            aux_cache.states[start : tokens.stop] = states[start - tokens.start :]


def adapting(visual: VisualLayout | None, chunk: Indices) -> tuple[Adapters, Indices] | None:
    """For LayerWork."""
    if not (visual and visual.registers and chunk[0] < visual.adapted_stop):
        return None
    return visual.registers, np.flatnonzero(visual.is_visual[chunk] | visual.is_register[chunk])
