"""CritiPrefill (Lv et al., 2024): which blocks of earlier keys a segment of queries attends to."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.memory import Array, Indices, Memory
from lazyllm_runtime.pruning.policy import CritiPrefill

Floats = NDArray[np.float64]


class CriticalBlocks:
    """For the prefill of one stage. A segment passes all of its layers before the next one starts."""

    def __init__(self, settings: CritiPrefill, memory: Memory, protected_first: int) -> None:
        self._settings, self._memory = settings, memory
        self._protected_blocks = math.ceil(protected_first / settings.block)
        self._key_extremes: dict[int, Floats] = {}
        """By layer, [2, kv_heads, blocks, head_size]."""
        self._blended: Floats | None = None
        """[kv_heads, blocks] In logarithms: the softmax is so sharp that most blocks would tie at 0."""

    def choose(self, layer: int, first_slot: int, queries: Array, keys: Callable[[range], Array]) -> Indices:
        """queries [rows, heads, head_size], keys(slots) [kv_heads, slots, head_size] -> [kv_heads, budget], rising"""
        extremes = self._extremes_before(layer, first_slot, keys)
        block, blend, kv_heads = self._settings.block, self._settings.blend, extremes.shape[1]
        # Both of a segment's extremes meet the same key, so their mean stands for the two.
        middles = self._memory.extremes(queries, 0).mean(0).reshape(kv_heads, -1, queries.shape[-1])
        by_head = (extremes @ middles.mT).max(0)
        criticality = by_head.mean(-1)
        criticality -= np.logaddexp.reduce(criticality, -1, keepdims=True)
        # Each segment has more blocks than the one before, so another shape means that this is its first layer.
        if self._blended is not None and self._blended.shape == criticality.shape and blend < 1:
            criticality = np.logaddexp(math.log(blend) + criticality, math.log(1 - blend) + self._blended)
        self._blended = criticality

        order = -criticality
        order[:, : self._protected_blocks] = -np.inf
        best = np.sort(order.argsort(kind="stable")[:, : self._settings.budget // block])
        slots: Indices = block * best[..., None] + np.arange(block)
        return slots.reshape(kv_heads, -1)

    def _extremes_before(self, layer: int, first_slot: int, keys: Callable[[range], Array]) -> Floats:
        block, known = self._settings.block, self._key_extremes.get(layer)
        new = keys(range(0 if known is None else known.shape[2] * block, first_slot))
        extremes = self._memory.extremes(new.reshape(len(new), -1, block, new.shape[2]), 2)
        self._key_extremes[layer] = extremes if known is None else np.concatenate([known, extremes], 2)
        return self._key_extremes[layer]
