"""How a step's rows go through the model. A sequence decides which rows, and a forward pass makes the work for them."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import Segment, States
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.engine.work import Computation, HeadWork, LayerWork


class ForwardPass:
    """The plain one, which is a prefill's. Each serves one step."""

    drafted = 0
    """How many of the last tokens are guesses."""
    spare_slots = 0
    """It may write this many past those that its tokens fill."""

    def __init__(self, backend: Backend, token_ids: Indices) -> None:
        self.backend, self.token_ids = backend, token_ids
        self.chunk_rows: Callable[[], int] = lambda: backend.tuning.chunk_rows
        """Asked before each chunk."""

    def embed(self, token_ids: Indices, positions: NDArray[np.float32], into: States) -> None:
        self.backend.embed(token_ids, positions, into)

    def chunks(self, tokens: Indices, filled: int) -> Iterator[Indices]:
        """Of a stage that has `filled` slots so far. Each passes all of the stage's layers before the next starts."""
        while len(tokens):
            yield (chunk := next(in_chunks(tokens, self.chunk_rows())))
            tokens = tokens[len(chunk) :]

    def run(self, layers: range, segment: Segment) -> Computation[Array]:
        """Returns the last layer's queries [rows, heads, head_size], which hold until the next layer runs."""
        return (yield LayerWork(layers, segment))

    def logits(self, states: States) -> Computation[NDArray[np.float32]]:
        logits: NDArray[np.float32] = yield HeadWork(states)
        return logits


def in_chunks(tokens: Indices, size: int) -> Iterator[Indices]:
    """The short chunk comes first, so that the last rows, whose queries give the scores, are in one chunk."""
    for stop in range((len(tokens) - 1) % size + 1, len(tokens) + 1, size):
        yield tokens[max(0, stop - size) : stop]
