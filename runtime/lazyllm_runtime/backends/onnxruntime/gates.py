"""The names of a joined graph's inputs and outputs. Each half of a layer is behind a gate."""

from lazyllm_runtime.bundle.manifest import Manifest

CACHES = "key_cache", "value_cache"


def gate_name(gate: int) -> str:
    """A bool input. Gate 2n is layer n to the end of attention, 2n + 1 is the rest of it, and the last is the head."""
    return f"runs/{gate}"


def input_name(layer: int, name: str) -> str:
    """Each layer has its own caches."""
    return f"{layer}/{name}"


def queries_key(manifest: Manifest, layer: int) -> str:
    """The input for a layer's queries, and the name of their outputs. Layers with the same heads share it."""
    heads, _, head_size = manifest.heads_of(layer)
    return f"queries/{heads}x{head_size}"


def output_name(gate: int, name: str) -> str:
    """Each half writes `hidden [1, count, hidden_size]`, and the first also the layer's caches and queries.

    Bind the caches to their inputs, and the others to the same memory in every gate: then skipping one copies nothing.
    """
    return f"result/{gate}/{name}"
