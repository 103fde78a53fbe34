"""Attention's softmax, in what NumPy and torch share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyllm_runtime.backends.memory import Array


def _same(by_row: Array) -> Array:
    return by_row


def attention_probabilities(
    xp: Any,
    logits: Array,
    visible: Array,
    softcap: float,
    sinks: Array | None,
    peak_of_parts: Callable[[Array], Array] = _same,
    sum_of_parts: Callable[[Array], Array] = _same,
) -> Array:
    """Over the last axis. If a row's slots come in several parts, the two functions give each part its whole row's."""
    logits = xp.where(visible, softcap * xp.tanh(logits / softcap) if softcap else logits, -np.inf)
    peaks = peak_of_parts(xp.amax(logits, -1))
    if sinks is not None:
        peaks = xp.maximum(peaks, sinks)
    weights = xp.exp(logits - peaks[..., None])
    totals = sum_of_parts(weights.sum(-1)) + (0 if sinks is None else xp.exp(sinks - peaks))
    return weights / totals[..., None]
