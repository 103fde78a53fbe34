"""What recurrent layers carry from one token to the next, for all sequences."""

from itertools import count

from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.bundle.manifest import Manifest

COPIES = 2
"""Of a sequence's states. A call reads one and writes the other, so it can be made again, or taken back."""


def other_copy(row: Array) -> Array:
    return row ^ 1


class StatePool:
    def __init__(self, memory: Memory, manifest: Manifest) -> None:
        self._memory, self._taken = memory, set[int]()
        self._edges = [manifest.state_size(layers) for layers in range(manifest.shape.layers + 1)]
        self.states: Array = self._room_for(1)
        """[COPIES x sequences, every layer's state] Ask again after a sequence has come or gone."""

    def columns(self, layers: range) -> slice:
        return slice(self._edges[layers.start], self._edges[layers.stop])

    def take(self) -> int:
        """The first of a sequence's rows, which holds zeros."""
        row = next(row for row in count(0, COPIES) if row not in self._taken)
        if row == len(self.states):
            grown = self._room_for(2 * len(self._taken))
            grown[:row] = self.states
            self.states = grown
        self.states[row] = 0
        self._taken.add(row)
        return row

    def leave(self, row: int) -> None:
        self._taken.discard(row)
        if not self._taken and len(self.states) > COPIES:
            self.states = self._room_for(1)

    def _room_for(self, sequences: int) -> Array:
        return self._memory.empty((COPIES * sequences, self._edges[-1]), "float32")


class RecurrentStates:
    """One sequence's. The methods take a stage's layers, which go through their tokens together."""

    def __init__(self, pool: StatePool) -> None:
        self._pool, self._first_row = pool, pool.take()
        self._rows: dict[int, int] = {}
        """By a stage's first layer, the copy that is up to date."""

    def current(self, layers: range) -> Array:
        """A view."""
        return self._pool.states[self._rows.get(layers.start, self._first_row), self._pool.columns(layers)]

    def swap(self, layers: range) -> int:
        """Before a chunk of tokens, which is to read the row that this returns. Once more takes that chunk back."""
        row = self._rows.get(layers.start, self._first_row)
        self._rows[layers.start] = other_copy(row)
        return row

    def release(self) -> None:
        self._pool.leave(self._first_row)
