"""What one call of a back end computes."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.backends.slot_index import AttentionMetadata


@dataclass(frozen=True)
class States:
    """Hidden states in one sequence's Aux Cache."""

    buffer: Array
    """[tokens, hidden]"""
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Segment:
    """One sequence's part of a batch."""

    states: States
    kv_cache: KVCache
    metadata: AttentionMetadata
    decoding: bool = False
    """Whether it comes after the prefill, and so has few rows."""
    token_ids: Indices | None = None
    """If given, the rows have no states yet, and the call that runs layer 0 embeds them."""
    state_row: int = 0
    """In the state pool. Recurrent layers read this copy, and write the other."""

    def __len__(self) -> int:
        return len(self.states)


@dataclass(frozen=True)
class QueryWindow:
    """Rows whose mean attention is wanted: the last `window` of `queries`, which are the segment's first rows."""

    segment: Segment
    queries: Array
    window: int

    @property
    def positions(self) -> NDArray[np.float32]:
        return self.segment.metadata.positions[: len(self.queries)][-self.window :]


class ForwardBatch:
    """The rows of several sequences, one after another. Only attention and recurrences treat the sequences apart."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.rows = row_slices(segments)
        """By segment."""
        self.positions = np.concatenate([segment.metadata.positions for segment in segments])

    def __len__(self) -> int:
        return len(self.positions)

    def ids_to_embed(self, layers: range) -> Indices | None:
        """None unless every segment has them."""
        found = [segment.token_ids for segment in self.segments if segment.token_ids is not None]
        return np.concatenate(found) if len(found) == len(self.segments) and layers.start == 0 else None


def row_slices(parts: Sequence[Sized]) -> list[slice]:
    return [slice(*edges) for edges in pairwise(accumulate(map(len, parts), initial=0))]
