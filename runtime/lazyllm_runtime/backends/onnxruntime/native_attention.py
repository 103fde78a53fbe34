"""Replace a stored layer's attention by our own operator, which takes flat rows and masks by their positions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from lazyllm_plugins.cpu_operators import DOMAIN
from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.onnxruntime.nodes import branches
from lazyllm_runtime.bundle.manifest import Attention, Manifest

_CACHES = "key_cache", "value_cache"


class NativeAttention:
    def __init__(self, manifest: Manifest) -> None:
        self._in_integers = manifest.quantisation is not None
        """Their error is far below that of quantised weights, but above float32's."""

    @staticmethod
    def supports(manifest: Manifest) -> bool:
        return manifest.dtype == "float32" and not any(kind.softcap for kind in manifest.attention)

    def replace_stored(self, layer: GraphProto, kind: Attention) -> None:
        (stored,) = (node for node in layer.node if "key_cache_out" in node.output)
        place, rows = list(layer.node).index(stored), branches(stored)[0].node[-1].input[:3]
        inputs = [*rows, *_CACHES, "positions", "key_positions", "settings", "segments"]
        stored.CopyFrom(helper.make_node("Attend", inputs, stored.output[:1], domain=DOMAIN))
        settings = [kind.scale, float(kind.sliding_window), float(self._in_integers)]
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
