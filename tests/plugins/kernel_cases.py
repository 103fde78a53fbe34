"""The operations against numpy. `run(operation, inputs, outputs)` takes numpy arrays and fills the outputs.

The same cases check the kernels on the CPU and on a GPU, the plugins, the ONNX function bodies and the torch forms.
"""

import ml_dtypes  # noqa: F401 - gives numpy its "bfloat16"
import numpy as np

from lazyllm_plugins.operations import Importance, Merge, TopK

HIDDEN = np.finfo(np.float32).max


def check_importance(run, dtype):
    """Of the graph. The kernel is paged, and has its cases in attention_cases.py."""
    random = np.random.default_rng(0)
    for heads, kv_heads, head_size, filled, count, window, spread, softcap, reach in [
        (1, 1, 16, 1, 1, 1, 1, 0, 0),
        (9, 3, 64, 127, 5, 1, 1, 0, 0),
        (4, 4, 80, 129, 7, 3, 1, 0, 0),
        (4, 2, 16, 60, 7, 5, 2, 1.5, 9),
        (2, 1, 128, 1031, 40, 32 if dtype == "float32" else 2, 1, 0, 0),
        (4, 2, 32, 256, 1, 1, 150, 0, 0),  # Products far past float16's range.
    ]:
        queries = random.normal(0, spread, (count, heads, head_size)).astype(dtype)
        keys = random.normal(0, spread, (1, kv_heads, filled + 3, head_size)).astype(dtype)
        keys[:, :, filled:] = np.nan
        key_positions = random.permutation(filled).astype(np.float32)
        key_positions[(random.random(filled) < 0.3) & (key_positions < filled - window)] = HIDDEN
        positions = np.arange(filled - window, filled, dtype=np.float32)
        scores = np.full((heads, filled), np.nan, np.float32)
        run(Importance(0.25, softcap, reach), [queries, positions, keys, key_positions], [scores])

        wide_keys = keys[0, :, :filled].astype(np.float64).repeat(heads // kv_heads, 0)
        logits = 0.25 * np.einsum("whd,hsd->hws", queries[-window:].astype(np.float64), wide_keys)
        logits = softcap * np.tanh(logits / softcap) if softcap else logits
        logits[:, key_positions > positions[:, None]] = -np.inf
        logits[:, key_positions <= positions[:, None] - (reach or np.inf)] = -np.inf
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        np.testing.assert_allclose(scores, (weights / weights.sum(-1, keepdims=True)).mean(1), rtol=1e-4, atol=1e-9)


def check_top_k(run, dtype):
    random = np.random.default_rng(0)
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e-30, 1, -1])
    for values in [
        np.ones(1),
        np.ones(33),
        np.full(5, np.nan),
        random.normal(size=31),
        random.choice(special, 200),
        random.integers(3, size=1023),
        1 + random.integers(600, size=1025) * 2.0**-23,  # They differ only in their last bytes.
        random.random(131072).round(4),
    ]:
        values, count = values.astype(np.float32), len(values)
        ranking = np.argsort(-np.where(np.isnan(values), -np.inf, values), kind="stable")
        for k in {1, count, *random.integers(1, count + 1, 8 if count == 200 else 1).tolist()}:
            chosen = np.full(k, -1)
            run(TopK(), [values, np.zeros(k, np.int64)], [chosen])
            np.testing.assert_array_equal(chosen, np.sort(ranking[:k]))


def check_merge(run, dtype):
    random = np.random.default_rng(0)
    for width, count, leaving, returning in [
        (1, 1, 1, 0),
        (33, 0, 0, 4),
        (576, 9, 4, 7),
        (1025, 6, 6, 3),
        (8, 2, 0, 0),
    ]:
        aux, hidden = random.normal(size=(20, width)).astype(dtype), random.normal(size=(count, width)).astype(dtype)
        rows, dropped = random.permutation(20), random.permutation(count)[:leaving].copy()
        dropped_rows, revived_rows = rows[:leaving].copy(), rows[20 - returning :].copy()
        expected, revived = aux.copy(), np.zeros((returning, width), dtype)
        expected[dropped_rows] = hidden[dropped]
        run(Merge(), [aux, hidden, dropped, dropped_rows, revived_rows], [aux, revived])
        assert aux.tobytes() == expected.tobytes()
        assert revived.tobytes() == expected[revived_rows].tobytes()


CHECKS = {"top_k": check_top_k, "merge": check_merge}
DTYPES = ["float32", "float16", "bfloat16"]
CASES = [(check, dtype) for check in CHECKS for dtype in DTYPES if check != "top_k" or dtype == "float32"]
