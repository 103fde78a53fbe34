"""Replace a stored layer's attention by our own operator, which takes flat rows and masks by their positions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from lazyllm_plugins.cpu_operators import DOMAIN
from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.onnxruntime.nodes import branches
from lazyllm_runtime.bundle.manifest import Manifest

_CACHES = "key_cache", "value_cache"


def domains(manifest: Manifest) -> dict[int, str]:
    """By head size, since the operator is compiled for one."""
    sizes = (manifest.heads_of(layer).head_size for layer in range(manifest.shape.layers))
    return {size: f"{DOMAIN}.{size}" for size in sizes} | {manifest.shape.head_size: DOMAIN}


class NativeAttention:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._domains = manifest, domains(manifest)
        self._in_integers = manifest.quantisation is not None
        """Their error is far below that of quantised weights, but above float32's."""

    @staticmethod
    def supports(manifest: Manifest) -> bool:
        return manifest.dtype == "float32" and not any(kind.softcap for kind in manifest.attention)

    def replace_stored(self, layer: GraphProto, index: int) -> None:
        kind, domain = self._manifest.attention[index], self._domains[self._manifest.heads_of(index).head_size]
        (stored,) = (node for node in layer.node if "key_cache_out" in node.output)
        place, rows = list(layer.node).index(stored), branches(stored)[0].node[-1].input[:3]
        inputs = [*rows, *_CACHES, "positions", "key_positions", "settings", "segments"]
        stored.CopyFrom(helper.make_node("Attend", inputs, stored.output[:1], domain=domain))
        settings = [kind.scale, float(kind.sliding_window), float(self._in_integers), *kind.sinks]
        layer.node.insert(place, helper.make_node("Constant", [], ["settings"], value_floats=settings))
        # It writes to its inputs, to which the outputs are bound.
        layer.node.extend(helper.make_node("Identity", [name], [f"{name}_out"]) for name in _CACHES)

    def inputs(self) -> list[ValueInfoProto]:
        return [
            helper.make_tensor_value_info("key_positions", TensorProto.FLOAT, [None]),
            helper.make_tensor_value_info("segments", TensorProto.INT64, [None, 5]),
        ]

    def takes(self, segments: Sequence[Segment], lanes: Sequence[int]) -> bool:
        return True

    def feeds(self, batch: ForwardBatch, lanes: Sequence[int]) -> dict[str, NDArray[np.generic]]:
        table, start = [], 0
        for lane, segment, rows in zip(lanes, batch.segments, batch.rows, strict=True):
            table.append((lane, rows.start, len(segment), segment.metadata.first_slot, start))
            start += len(segment.metadata.key_positions)
        key_positions = np.concatenate([segment.metadata.key_positions for segment in batch.segments])
        return {"segments": np.array(table, np.int64), "key_positions": key_positions}
