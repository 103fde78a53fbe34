"""Keys and values in float16 or int8, which only our own attention reads."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.cache_rows import RowCodec
from lazyllm_plugins.cpu_operators import operator_library
from lazyllm_runtime.backends.batch import QueryWindow
from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.kv_cache import recut
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.backends.onnxruntime.native_attention import domains
from lazyllm_runtime.bundle.manifest import Manifest


class NarrowRows(CacheRows):
    def __init__(self, manifest: Manifest, dtype: str) -> None:
        super().__init__(manifest)
        self.dtype = dtype
        libraries = {size: operator_library(size, domain) for size, domain in domains(manifest).items()}
        self._codecs = {size: RowCodec(library, size, dtype) for size, library in libraries.items() if library}

    def width(self, layer: int) -> int:
        return self._codec(layer).words

    @cached_property
    def widest(self) -> int:
        manifest = self.manifest
        layers = manifest.attending(range(manifest.shape.layers))
        return -(
            -max(manifest.heads_of(each).kv_heads * self.width(each) for each in layers) // manifest.shape.kv_heads
        )

    def widened(self, layer: int, rows: Array) -> Array:
        return self._codec(layer).widened(rows)

    def as_computed(self, held: Array) -> Array:
        return self._converted(held, RowCodec.widened, self.width, self.manifest.shape.head_size)

    def as_held(self, computed: Array) -> Array:
        return self._converted(computed, RowCodec.narrowed, super().width, self.widest)

    def importance(self, layer: int, window: QueryWindow) -> NDArray[np.float32]:
        """As `Backend.importance`."""
        kind, segment = self.manifest.attention[layer], window.segment
        keys, queries = segment.kv_cache.pair(layer)[0][0], window.queries[-window.window :]
        return self._codec(layer).importance(
            queries, window.positions, keys, segment.metadata.key_positions, kind.scale, kind.sliding_window, kind.sinks
        )

    def _converted(
        self, pairs: Array, convert: Callable[[RowCodec, Array], Array], width_in: Callable[[int], int], width: int
    ) -> Array:
        result = np.empty((*pairs.shape[:-1], width), np.float32)
        for layer, half in np.ndindex(pairs.shape[:2]):
            own = recut(pairs[layer, half], self.manifest.heads_of(layer).kv_heads, width_in(layer))
            result[layer, half] = recut(convert(self._codec(layer), own), pairs.shape[2], width)
        return result

    def _codec(self, layer: int) -> RowCodec:
        return self._codecs[self.manifest.heads_of(layer).head_size]
