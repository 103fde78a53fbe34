"""The weights of Speculative Streaming, which engine/streams.py runs."""

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.memory import Array


class Streams(Adapters):
    """A vector for each stream. There is an adapter before each top layer, and one before the head."""

    @property
    def layer_count(self) -> int:
        return len(self.down) - 1

    def started(self, states: Array, count: int) -> Array:
        """[tokens, hidden] -> [tokens x count, hidden]"""
        return (states[:, None] + self.vectors[:count]).reshape(-1, states.shape[1])
