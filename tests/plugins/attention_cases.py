"""Paged decode attention and its scores, against attention written a row and a head at a time.

The same cases check the kernels on the CPU and on a GPU, and the form in NumPy or torch.
"""

import ml_dtypes  # noqa: F401 - gives numpy its "bfloat16"
import numpy as np

from lazyllm_plugins.paging import PAGE_SLOTS, LayerSettings, Span
from lazyllm_runtime.backends.paged.slot_pool import SlotPool
from lazyllm_runtime.backends.slot_index import HIDDEN

SHAPES = [
    # heads, kv_heads, head_size, scale, softcap, window, sinks; then each sequence's (rows, filled)
    ((1, 1, 16, 0.25, 0, 0, False), [(1, 1)]),
    ((4, 2, 16, 0.25, 1.5, 9, False), [(5, 60), (1, 16), (1, 17)]),
    ((7, 1, 80, 0.1, 0, 0, True), [(1, 150), (2, 3)]),
    ((2, 2, 128, 0.1, 0, 70, True), [(1, 400), (1, 33)]),
    ((3, 1, 512, 0.05, 0, 0, False), [(2, 21)]),
    ((1, 1, 384, 0.05, 0, 0, False), [(1, 9)]),
    ((4, 2, 32, 4000, 0, 0, False), [(1, 140)]),  # Logits far past float16's range.
]
_ROUNDING = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
LAYERS, LAYER = 3, 1


def plain_attention(layer, sinks, queries, positions, keys, values, key_positions):
    """In float64: the context [rows, heads, head_size], and probabilities [rows, heads, filled]."""
    context, probabilities = np.zeros(queries.shape), np.zeros((*queries.shape[:2], len(keys)))
    for row, head in np.ndindex(queries.shape[:2]):
        distance, kv_head = positions[row] - key_positions, head // (layer.heads // layer.kv_heads)
        seen = (distance >= 0) & (distance < (layer.sliding_window or np.inf))
        logits = layer.scale * (keys[seen, kv_head] @ queries[row, head])
        if layer.softcap:
            logits = layer.softcap * np.tanh(logits / layer.softcap)
        weights = np.exp(logits - np.logaddexp.reduce([*logits, sinks[head]]))
        context[row, head], probabilities[row, head, seen] = weights @ values[seen, kv_head], weights
    return context, probabilities


def check_attention(memory, attention, dtype):
    for seed, (settings, sizes) in enumerate(SHAPES):
        with memory.active():
            _check(memory, attention, dtype, np.random.default_rng(seed), settings, sizes)


def _check(memory, attention, dtype, random, settings, sizes):
    def normal(*shape):
        return random.normal(size=shape).astype(dtype).astype(np.float64)

    def on_device(array):
        return memory.upload(memory.empty(array.shape, dtype), array.astype(np.float32))

    (heads, kv_heads, head_size, *_, has_sinks), count = settings, sum(rows for rows, _ in sizes)
    sinks = normal(heads) + 2 if has_sinks else np.full(heads, -np.inf)
    layer = LayerSettings(*settings[:-1], memory.array(sinks.astype(np.float32)) if has_sinks else None)
    # Whatever no row may read is NaN: other pages, unfilled slots, and the room of a wider layer.
    pool, used = SlotPool(memory, kv_heads * head_size + 16, dtype), kv_heads * head_size
    free = iter(1 + random.permutation(sum(LAYERS * (1 + filled // PAGE_SLOTS) for _, filled in sizes)))
    before = np.full((PAGE_SLOTS * (1 + free.__length_hint__()), 2, pool.width), np.nan)
    after, spans, rows_in, expected = before.copy(), [], [], []
    for rows, filled in sizes:
        pages = np.fromiter(free, np.int32, LAYERS * -(-filled // PAGE_SLOTS)).reshape(-1, LAYERS)
        places = (PAGE_SLOTS * pages[:, LAYER, None] + np.arange(PAGE_SLOTS)).ravel()[:filled]
        queries, both = normal(rows, heads, head_size), normal(filled, 2, kv_heads, head_size)
        after[places, :, :used] = both.reshape(filled, 2, used)
        before[places[:-rows]] = after[places[:-rows]]
        # Out of order, as after a revival, and partly hidden, as after a cut.
        positions, past = np.arange(filled - rows, filled, dtype=np.float32), random.permutation(filled - rows)
        key_positions = np.append(np.where(random.random(len(past)) < 0.3, HIDDEN, past), positions).astype(np.float32)
        spans.append(Span(pages, positions, key_positions))
        rows_in.append((queries, both[-rows:, 0], both[-rows:, 1]))
        expected.append(plain_attention(layer, sinks, queries, positions, both[:, 0], both[:, 1], key_positions))

    padding, pool.slots = 2 * attention.is_replayable, on_device(before)
    queries, keys, values = (
        on_device(np.concatenate([*parts, np.ones((padding, *parts[0].shape[1:]))]))
        for parts in zip(*rows_in, strict=True)
    )
    context = on_device(np.full(tuple(queries.shape), np.nan))
    attention.prepare(pool, spans, count + padding)(LAYER, layer, queries, keys, values, context)
    found, wanted = memory.download(context)[:count].astype(np.float64), np.concatenate([each for each, _ in expected])
    np.testing.assert_allclose(found, wanted, rtol=_ROUNDING[dtype], atol=1e-5)
    np.testing.assert_array_equal(memory.download(pool.slots)[PAGE_SLOTS:].astype(np.float64), after[PAGE_SLOTS:])

    of_layer = [span._replace(pages=span.pages[:, LAYER : LAYER + 1]) for span in spans]
    for scores, (_, probabilities) in zip(attention.scores(pool, layer, of_layer, queries), expected, strict=True):
        np.testing.assert_allclose(memory.download(scores), probabilities.mean(0), rtol=1e-4, atol=1e-9)
