"""What `lazyllm-train` learns: vectors that start extra rows, and low-rank adapters for rows between layers."""

from dataclasses import dataclass
from typing import Self

from lazyllm_runtime.backends.memory import Array, Memory


@dataclass(frozen=True)
class Adapters:
    """In float32, as NumPy arrays or torch tensors."""

    vectors: Array
    """[count, hidden]"""
    down: Array
    """[places, hidden, rank]"""
    up: Array
    """[places, rank, hidden]"""

    def on(self, memory: Memory) -> Self:
        return type(self)(*map(memory.array, (self.vectors, self.down, self.up)))

    def adapted(self, place: int, rows: Array) -> Array:
        normal = rows * ((rows * rows).mean(-1)[:, None] + 1e-6) ** -0.5
        return rows + normal @ self.down[place] @ self.up[place]
