"""A decode step has few rows, so calls are what cost. Its embedding and its head join the calls of its layers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.batch import Segment, States
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.engine.forward import ForwardPass, in_chunks
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import Computation, LayerWork


class Decode(ForwardPass):
    def __init__(self, sequence: Sequence, token_ids: Indices, drafted: int = 0) -> None:
        super().__init__(sequence.backend, token_ids)
        self.drafted, self._first = drafted, sequence.length
        self._keeps_states = sequence.observer.every_layer
        """A joined call leaves none in the Aux Cache for an observer to read."""

    def embed(self, token_ids: Indices, positions: NDArray[np.float32], into: States) -> None:
        if self._keeps_states:
            super().embed(token_ids, positions, into)

    def chunks(self, tokens: Indices, filled: int) -> Iterator[Indices]:
        """Revived tokens need a mask, whose size is bounded."""
        tuning = self.backend.tuning
        rows = min(tuning.chunk_rows, tuning.mask_size // (filled + len(tokens)))
        return in_chunks(tokens, max(1 + self.drafted, rows))

    def run(self, layers: range, segment: Segment) -> Computation[Array]:
        embeds = layers.start == 0 and not self._keeps_states
        token_ids = self.token_ids[segment.metadata.tokens - self._first] if embeds else None
        head_follows = self._is_last_call(layers, segment) and len(segment) == 1 + self.drafted
        return (yield LayerWork(layers, replace(segment, decoding=True, token_ids=token_ids), head_follows))

    def _is_last_call(self, layers: range, segment: Segment) -> bool:
        """Whether nothing but the head will want its states."""
        has_newest = int(segment.metadata.tokens[-1]) == self._first + len(self.token_ids) - 1
        return has_newest and layers.stop == self.backend.manifest.shape.layers and not self._keeps_states
