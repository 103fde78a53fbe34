"""A back end that runs each layer as two graphs on flat rows, with paged attention or a recurrence between them."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Graph, Tuning
from lazyllm_runtime.backends.memory import Array, Memory, shaped
from lazyllm_runtime.backends.paged.backend import AttendInLayer, Call, PagedBackend
from lazyllm_runtime.backends.paged.decode import DecodeAttention
from lazyllm_runtime.backends.paged.prefill import PrefillAttention
from lazyllm_runtime.backends.paged.recurrence import BatchRecurrence
from lazyllm_runtime.bundle.manifest import Manifest, Recurrence, half_names


class HalvesBackend(PagedBackend):
    """A graph's buffers depend only on its layer and its number of rows, so TensorRT can bind a context once."""

    def __init__(
        self, manifest: Manifest, memory: Memory, tuning: Tuning, decode: DecodeAttention, prefill: PrefillAttention
    ) -> None:
        super().__init__(manifest, memory, tuning, decode, prefill)
        halves, rows = [half_names(layer) for layer in range(manifest.shape.layers)], self.tuning.chunk_rows
        with memory.active():
            self._graphs |= {name: self._open(name) for names in (["head"], *halves) for name in names}
            self._keys, self._values = (memory.zeros((rows, self.slot_pool.width), manifest.dtype) for _ in range(2))
            self._context = memory.zeros((rows, manifest.query_width), manifest.dtype)
            kinds = set(filter(None, manifest.recurrences))
            self._recurrent = {kind: _recurrent_buffers(memory, kind, rows) for kind in kinds}
            # Even layers read the first and write the second, and odd ones the reverse.
            self._sides = self._states, memory.zeros(tuple(self._states.shape), manifest.dtype)

    def queries_for(self, layer: int, positions: NDArray[np.float32]) -> Array:
        self.memory.upload(self._positions, positions)
        return self._project(self._graphs[half_names(layer)[0]], layer, self._states, len(positions))[0]

    def _graph_for(self, call: Call, name: str) -> Graph:
        return self._graphs[name]

    def _compute(self, call: Call, attend: AttendInLayer, recur: BatchRecurrence | None) -> None:
        count, sides, graph = call.rows, self._sides, partial(self._graph_for, call)
        rows, positions = self._every_row[:count], self._positions[:count]
        if call.embeds:
            graph("embedding")(token_ids=self._token_ids[:count], positions=positions, hidden=sides[0][:count])
        elif call.layers.start % 2:
            sides[1][:count] = sides[0][:count]
        for layer in call.layers:
            (qkv, mlp), states, hidden = map(graph, half_names(layer)), sides[layer % 2], sides[1 - layer % 2][:count]
            if recur and (kind := self.manifest.recurrence_of(layer)):
                taps, *by_row = self._recurrent[kind]
                inputs, gates, context = (buffer[:count] for buffer in by_row)
                qkv(states=states, rows=rows, positions=positions, inputs=inputs, taps=taps, gates=gates)
                recur(layer, inputs, taps, gates if kind.rule else None, context)
            else:
                queries, keys, values = self._project(qkv, layer, states, count)
                attend(layer, queries, keys, values, context := shaped(self._context, *queries.shape))
            mlp(states=states, rows=rows, positions=positions, context=context, hidden=hidden)
        if call.layers.stop % 2:
            sides[0][:count] = sides[1][:count]
        if call.with_head:
            self._predict(graph("head"), count)

    def _run_head(self, count: int) -> None:
        self._predict(self._graphs["head"], count)

    def _project(self, qkv: Graph, layer: int, states: Array, count: int) -> tuple[Array, Array, Array]:
        _, kv_heads, head_size = self.manifest.heads_of(layer)
        keys, values = (shaped(buffer, count, kv_heads, head_size) for buffer in (self._keys, self._values))
        queries, rows, positions = self._queries_of(layer, count), self._every_row[:count], self._positions[:count]
        qkv(states=states, rows=rows, positions=positions, queries=queries, keys=keys, values=values)
        return queries, keys, values

    def _predict(self, head: Graph, count: int) -> None:
        logits = self._logits[: count * self.manifest.shape.vocab_size]
        head(states=self._states, rows=self._every_row[:count], logits=logits)


def _recurrent_buffers(memory: Memory, kind: Recurrence, rows: int) -> list[Array]:
    """For the taps, the inputs, the gates and the context."""
    shapes = (kind.taps + 1, kind.channels), (rows, kind.channels), (rows, 3, kind.heads), (rows, kind.width)
    return [memory.zeros(shape, "float32") for shape in shapes]
