"""How a back end's KV caches hold one head's key or value for one token."""

from functools import cached_property

from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.bundle.manifest import Manifest


class CacheRows:
    """These hold it as it was computed. Narrower rows are arrays of the same dtype, with fewer numbers."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.dtype = manifest, manifest.dtype

    def width(self, layer: int) -> int:
        return self.manifest.heads_of(layer).head_size

    @cached_property
    def widest(self) -> int:
        """With the model's number of KV heads, rows this wide have room for any layer's."""
        return self.manifest.shape.head_size

    def widened(self, layer: int, rows: Array) -> Array:
        """[..., width] -> [..., head_size]"""
        return rows

    def as_computed(self, held: Array) -> Array:
        """[layers, 2, kv_heads, tokens, widest] -> [..., head_size], as a document's cache is stored."""
        return held

    def as_held(self, computed: Array) -> Array:
        """The other way."""
        return computed
