"""A recurrent layer's convolution and scan, in what NumPy and torch share. docs/architecture.md defines them."""

from typing import Any

import numpy as np

from lazyllm_runtime.backends.batch import ForwardBatch
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.backends.state_pool import StatePool, other_copy
from lazyllm_runtime.bundle.manifest import GATED_DELTA, Manifest, Recurrence

_CHUNK = 64


class BatchRecurrence:
    """For one call. Sequences with as many rows go together, so a decode step's operations do not grow with them."""

    def __init__(self, memory: Memory, manifest: Manifest, pool: StatePool, batch: ForwardBatch) -> None:
        self._memory, self._manifest, self._pool = memory, manifest, pool
        by_length: dict[int, list[list[int]]] = {}
        for segment, rows in zip(batch.segments, batch.rows, strict=True):
            by_length.setdefault(len(segment), []).append([segment.state_row, *range(rows.start, rows.stop)])
        self._groups = [memory.array(np.array(each)) for each in by_length.values()]

    def __call__(self, layer: int, inputs: Array, taps: Array, gates: Array | None, context: Array) -> None:
        """In float32: inputs [rows, channels], taps [taps + 1, channels], gates [rows, 3, heads] -> [rows, width]"""
        kind, xp = self._manifest.recurrence_of(layer), self._memory.module
        assert kind
        states = self._pool.states[:, self._pool.columns(range(layer, layer + 1))]
        for group in self._groups:
            sources, rows = group[:, 0], group[:, 1:]
            history = states[sources, : kind.history_size].reshape(len(group), -1, kind.channels)
            result, history = _convolved(xp, kind, xp.concatenate([history, inputs[rows]], 1), taps)
            states[other_copy(sources), : kind.history_size] = history.reshape(len(group), -1)
            if gates is not None:
                result, state = _scanned(self._memory, kind, result, gates[rows], states[sources, kind.history_size :])
                states[other_copy(sources), kind.history_size :] = state
            context[rows] = result


def _convolved(xp: Any, kind: Recurrence, inputs: Array, taps: Array) -> tuple[Array, Array]:
    """inputs [sequences, taps - 1 + rows, channels] -> the result, and the next history"""
    count = inputs.shape[1] - kind.taps + 1
    result = sum((taps[tap] * inputs[:, tap : tap + count] for tap in range(kind.taps)), taps[-1])
    if kind.silu:
        result = result * (0.5 + 0.5 * xp.tanh(0.5 * result))  # A sigmoid that cannot overflow.
    return result, inputs[:, count:]


def _scanned(memory: Memory, kind: Recurrence, channels: Array, gates: Array, state: Array) -> tuple[Array, Array]:
    """channels [sequences, rows, channels], gates [sequences, rows, 3, heads] -> the result, and the next state"""
    xp, (sequences, count, _), group = memory.module, channels.shape, kind.heads // kind.key_heads

    def by_head(numbers: Array, group: int) -> Array:
        """[sequences, key_heads, group, rows, size]"""
        return xp.moveaxis(numbers.reshape(sequences, count, kind.key_heads, group, -1), 1, 3)

    *first_keys, first_value = kind.first_channels
    queries, keys = (by_head(channels[..., at : at + kind.key_heads * kind.key_size], 1) for at in first_keys)
    values = by_head(channels[..., first_value : first_value + kind.width], group)
    log_decays, rates, skips = (by_head(gates[:, :, place], group) for place in range(3))
    if is_delta := kind.rule == GATED_DELTA:
        queries, keys = (each * ((each * each).sum(-1)[..., None] + 1e-6) ** -0.5 for each in (queries, keys))
        queries = queries * kind.key_size**-0.5
    state, results = state.reshape(sequences, kind.key_heads, group, kind.key_size, kind.value_size), []
    steps = memory.array(np.arange(min(count, _CHUNK)))
    for start in range(0, count, _CHUNK):
        parts = (each[..., start : start + _CHUNK, :] for each in (queries, keys, values, log_decays, rates))
        result, state = _chunk(xp, is_delta, steps[: count - start], state, *parts)
        results.append(result)
    result = xp.moveaxis(xp.concatenate(results, -2) + skips * values, 3, 1)
    return result.reshape(sequences, count, -1), state.reshape(sequences, -1)


def _chunk(xp: Any, is_delta: bool, steps: Array, state: Array, *parts: Array) -> tuple[Array, Array]:
    """All its rows at once, as in Gated Delta Networks (Yang et al., 2025). `writes` is what each adds to the state."""
    queries, keys, values, log_decays, rates = parts
    lags, totals = steps[:, None] - steps, log_decays.cumsum(-2)
    since_start, between = xp.exp(totals), xp.exp(xp.where(lags >= 0, totals - totals.mT, -np.inf))
    writes = rates * (values - since_start * (keys @ state) if is_delta else values)
    if is_delta and len(steps) > 1:  # Each row also corrects what the earlier ones of the chunk wrote.
        writes = xp.linalg.solve(xp.where(lags == 0, 1, rates * between * (keys @ keys.mT)), writes)
    result = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ writes
    return result, since_start[..., -1:, :] * state + (keys * between[..., -1:, :].mT).mT @ writes
