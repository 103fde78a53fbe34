"""What a prefill does for its images. From then on, visual tokens are prompt tokens like any others."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.cache.aux_cache import AuxCache
from lazyllm_runtime.engine.forward import ForwardPass
from lazyllm_runtime.engine.work import Computation, SoloWork
from lazyllm_runtime.vision.registers import VisualLayout, starting_states


def embed_images(visual: VisualLayout, aux_cache: AuxCache, reused_tokens: int, backend: Backend) -> Computation[None]:
    """Replace the placeholders' states. The encoder skips a tile that the prefix cache had."""
    for tile in visual.tiles:
        if (registers := visual.registers_of(tile)).stop <= reused_tokens:
            continue
        if (features := tile.features) is None:
            features = yield SoloWork(partial(backend.encode_tile, tile.pixels))
        parts = {tile.tokens: features}
        if visual.registers:
            parts[registers] = starting_states(visual.registers, features, backend.memory)
        for tokens, states in parts.items():
            start = max(tokens.start, reused_tokens)
            aux_cache.states[start : tokens.stop] = states[start - tokens.start :]


class PrefillWithRegisters(ForwardPass):
    """Before each layer, an adapter changes the registers and the visual tokens.

    It needs finished states. So the rows up to the last register go a whole layer at a time, in every stage.
    """

    def __init__(self, backend: Backend, token_ids: Indices, visual: VisualLayout) -> None:
        super().__init__(backend, token_ids)
        self._visual = visual

    def chunks(self, tokens: Indices, filled: int) -> Iterator[Indices]:
        for part in np.split(tokens, [np.count_nonzero(tokens < self._visual.adapted_stop)]):
            yield from super().chunks(part, filled)

    def run(self, layers: range, segment: Segment) -> Computation[Array]:
        visual, tokens = self._visual, segment.metadata.tokens
        if tokens[0] >= visual.adapted_stop:
            return (yield from super().run(layers, segment))
        rows = self.backend.memory.array(np.flatnonzero(visual.is_visual[tokens] | visual.is_register[tokens]))
        for layer in layers:
            queries = yield SoloWork(partial(self._run_adapted, layer, segment, rows), len(segment))
        return queries

    def _run_adapted(self, layer: int, segment: Segment, rows: Array) -> Array:
        backend, states = self.backend, self.backend.working_states(len(segment))
        assert self._visual.registers
        backend.gather(segment.states, states)
        wide = backend.memory.zeros((len(rows), states.shape[1]), "float32")
        narrow = backend.memory.zeros(tuple(wide.shape), backend.manifest.dtype)
        wide[:] = states[rows]
        narrow[:] = self._visual.registers.adapted(layer, wide)
        states[rows] = narrow
        hidden, queries = backend.run_layer(layer, ForwardBatch([segment]), finish=True)
        backend.scatter(hidden, segment.states)
        return queries
