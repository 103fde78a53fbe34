"""What a decode step must read, and how fast this machine reads."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.onnxruntime.nodes import external_span
from lazyllm_runtime.backends.onnxruntime.private_weights import experts_weights
from lazyllm_runtime.backends.onnxruntime.sessions import read_graph
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import DTYPES, layer_name

_MATRIX_BYTES = 2**29
"""Far more than a processor's caches hold."""


def machine_bytes_per_s(threads: int) -> float:
    """The best of a float32 matrix by a vector, with short rows, and with long ones that are read side by side."""
    numbers, best = np.ones(_MATRIX_BYTES // 4, np.float32), 0.0
    for columns in 4096, len(numbers) // (16 * threads):
        matrix, vector = numbers[: len(numbers) // columns * columns].reshape(-1, columns), np.ones(columns, np.float32)
        for _ in range(5):
            started = perf_counter()
            matrix @ vector
            best = max(best, matrix.nbytes / (perf_counter() - started))
    return best


def weight_bytes(bundle: Bundle) -> int:
    """That one token reads: the layers, with only its own experts, and the head."""
    manifest, total = bundle.manifest, 0.0
    share = manifest.experts.a_token / manifest.experts.count if manifest.experts else 1
    for name in [*map(layer_name, range(manifest.shape.layers)), "head"]:
        graph = read_graph(bundle, name).graph
        routed, stored = experts_weights(graph), (tensor for tensor in graph.initializer if tensor.external_data)
        total += sum(len(external_span(tensor)) * (share if tensor.name in routed else 1) for tensor in stored)
    return round(total)


def cache_bytes(rows: CacheRows, tokens_per_layer: Sequence[int]) -> int:
    """Of keys, values and recurrent states."""
    manifest = rows.manifest
    layers = manifest.attending(range(manifest.shape.layers))
    numbers = sum(2 * tokens_per_layer[each] * manifest.heads_of(each).kv_heads * rows.width(each) for each in layers)
    return numbers * DTYPES[manifest.dtype].itemsize + manifest.state_bytes
