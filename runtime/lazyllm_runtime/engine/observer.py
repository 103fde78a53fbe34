"""The one way in which tools and tests watch the engine."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.backends.slot_index import AttentionMetadata
from lazyllm_runtime.pruning.attention_view import AttentionView

if TYPE_CHECKING:
    from lazyllm_runtime.engine.sequence import Sequence


class Observer:
    """Called on the engine's thread. A sequence that was preempted is replayed as a new one, and is seen again."""

    every_layer = False
    """Whether `computed` is called for each layer alone, which is slower."""
    allows_drafts = False
    """If so, `embedded` and `computed` also see guesses that turn out wrong, and a step may give several tokens."""

    def embedded(self, sequence: "Sequence", tokens: Indices, token_ids: Indices) -> None:
        pass

    def computed(
        self, sequence: "Sequence", layers: range, metadata: AttentionMetadata, attention: AttentionView
    ) -> None:
        """`attention` is that of the last of the layers."""

    def selected(self, sequence: "Sequence", layer: int, candidates: Indices, chosen: Indices) -> None:
        pass

    def stepped(self, sequence: "Sequence", logits: NDArray[np.float32]) -> None:
        """Once for each token."""

    def selecting(self) -> AbstractContextManager[object]:
        """Wraps scoring and ranking."""
        return nullcontext()


class _Nobody(Observer):
    allows_drafts = True


UNOBSERVED: Observer = _Nobody()
